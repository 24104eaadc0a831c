"""Saying which install has a missing package."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

SLIM = "yoloe-cache-slim"


class MissingPackageError(ModuleNotFoundError, ValueError):
    """This is a ValueError too, so that commands report it in one line."""


@contextmanager
def needing_extra(extra: str | None, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that names the extra to install."""
    try:
        yield
    except MissingPackageError:
        raise
    except ModuleNotFoundError as error:
        raise MissingPackageError(
            f"{purpose}: {error.name} is not installed. {_remedy(extra)}", name=error.name
        ) from error


def needing_full_install(purpose: str) -> AbstractContextManager[None]:
    return needing_extra(None, purpose)


def _remedy(extra: str | None) -> str:
    from importlib import metadata

    try:
        slim_extras = metadata.metadata(SLIM).get_all("Provides-Extra", [])
    except metadata.PackageNotFoundError:
        slim_extras = None
    if extra and (slim_extras is None or extra in slim_extras):
        project = "." if slim_extras is None else "./slim"  # Or pip would add torch to a slim install.
        return f'Install the "{extra}" extra: pip install "{project}[{extra}]" in the project\'s folder.'
    full = f'".[{extra}]"' if extra else "."
    return (
        f"{SLIM} leaves it out. Install yoloe-cache itself: "
        f"pip uninstall {SLIM}, then pip install {full} in the project's folder."
    )
