"""Looking into the stored responses, and choosing some of them."""

import json
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from cache_core import Cache
from text_cache.responses.entries import Details, ResponseEntry
from text_cache.responses.excerpts import digest, without_checkpoints

ENTRIES_AT_ONCE = 500
SALT_PARTS = ("salt", "header x-cache-salt")


@dataclass(frozen=True)
class StoredResponse:
    """An entry of the first release has only its key, its tokens and its response."""

    key: str
    tokens: int
    model: str | None = None
    tags: tuple[str, ...] = ()
    stored_at: float | None = None  # Seconds since the epoch.
    expires_at: float | None = None
    request: Any = None  # With long texts cut short, and without credentials.
    response: Any = None  # Only `show` fills this in. A stream is a list of its events.

    @classmethod
    def of(cls, key: str, entry: ResponseEntry, with_response: bool = False) -> Self:
        response = json.loads(entry.body) if with_response else None
        if (details := entry.details) is None:
            return cls(key, entry.tokens, response=response)
        request = json.loads(without_checkpoints(details.request))
        times = details.stored_at, details.expires_at
        return cls(key, entry.tokens, details.model, tuple(details.tags), *times, request, response)


@dataclass(frozen=True)
class Selection:
    """Entries that meet all of the given conditions."""

    salt: str | None = None
    tag: str | None = None
    model: str | None = None
    older_than: float | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(one, str | None) for one in (self.salt, self.tag, self.model)):
            raise TypeError("A salt, a tag and a model are strings.")
        if self.older_than is not None and not (
            isinstance(self.older_than, int | float) and self.older_than >= 0
        ):
            raise ValueError(f"older_than is a number of seconds, not {self.older_than!r}.")

    def of(self, cache: Cache[ResponseEntry]) -> Iterator[tuple[str, ResponseEntry]]:
        now, salt = time.time(), None if self.salt is None else digest(self.salt)
        needs_details, passed_over = (self.salt, self.tag, self.model) != (None, None, None), 0
        for key, entry in every_entry(cache):
            if (details := entry.details) is None:  # Its age is unknown, so it counts as old.
                passed_over += needs_details
                is_chosen = not needs_details
            else:
                is_chosen = (
                    (salt is None or salt in map(details.context.get, SALT_PARTS))
                    and self.tag in (None, *details.tags)
                    and self.model in (None, details.model)
                    and (self.older_than is None or now - details.stored_at >= self.older_than)
                )
            if is_chosen:
                yield key, entry
        if passed_over:
            warnings.warn(
                f"{passed_over:,} entries were passed over: an earlier release stored them, with no salt, "
                "tag or model on record. Choosing by age alone includes them.",
                stacklevel=2,
            )


def every_entry(cache: Cache[ResponseEntry]) -> Iterator[tuple[str, ResponseEntry]]:
    keys = cache.keys()
    for start in range(0, len(keys), ENTRIES_AT_ONCE):
        yield from cache.peek_many(keys[start : start + ENTRIES_AT_ONCE])[0].items()


def entry_at(cache: Cache[ResponseEntry], start_of_key: str) -> tuple[str, ResponseEntry]:
    keys = [key for key in cache.keys() if key.startswith(start_of_key)]  # noqa: SIM118
    if len(keys) > 1:
        raise ValueError(f"{len(keys):,} keys start with {start_of_key!r}. Give more of the key.")
    for found in cache.peek_many(keys)[0].items():
        return found
    raise ValueError(f"No stored response has the key {start_of_key!r}. It may have expired.")


def missed_request(
    cache: Cache[ResponseEntry], unanswered: ResponseEntry | None, key: str | None
) -> tuple[str | None, Details]:
    """Find the request with that key, or else the latest one that missed. Give its entry's key, if any."""
    failed = unanswered.details if unanswered else None
    if key is not None:
        if unanswered and failed and json.loads(unanswered.body).startswith(key):
            return None, failed
        key, entry = entry_at(cache, key)
        if entry.details is None:
            raise ValueError("An earlier release stored that entry, without its request.")
        return key, entry.details
    stored = ((key, entry.details) for key, entry in every_entry(cache) if entry.details)
    answered = (one for one in stored if one[0] != one[1].recording_key)  # An import was no miss.
    latest = max(
        chain(answered, [(None, failed)] if failed else []), key=lambda one: one[1].stored_at, default=None
    )
    if latest is None:
        raise ValueError("No response is stored yet.")
    return latest


@contextmanager
def failing_with_the_store(
    cache: Cache[ResponseEntry], remedy: str = "Try again when it works."
) -> Iterator[None]:
    """Raise if the store fails meanwhile, where it would otherwise look empty."""
    errors = cache.stats.errors
    try:
        yield
    finally:
        if cache.stats.errors > errors:
            raise OSError(f"The store failed. {remedy}")
