"""Saying which install has a missing package."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class MissingPackageError(ModuleNotFoundError, ValueError):
    """Also a ValueError, which commands report in one line."""


@contextmanager
def needing(remedy: str, purpose: str) -> Iterator[None]:
    """Around the imports that a purpose needs."""
    try:
        yield
    except MissingPackageError:
        raise
    except ModuleNotFoundError as error:
        raise MissingPackageError(
            f"{purpose}: {error.name} is not installed. {remedy}", name=error.name
        ) from error


def needing_extra(extra: str, purpose: str) -> AbstractContextManager[None]:
    return needing(
        f'Install the "{extra}" extra: pip install ".[{extra}]" in the project\'s folder.', purpose
    )


def needing_full_install(purpose: str) -> AbstractContextManager[None]:
    return needing("yoloe-cache-slim leaves it out. Install yoloe-cache itself, with pip install .", purpose)
