"""The contract that every store keeps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cache_core.keys import Namespace


class StoreError(OSError):
    """A store failed. A `Cache` counts this and goes on."""


class NewerFormatError(ValueError):
    """A later release wrote the store, so it is left untouched."""


class Record(NamedTuple):
    data: bytes | memoryview | None
    expires: float | None  # Seconds since the epoch.


@dataclass(frozen=True)
class Usage:
    """What a store holds of one kind, and the counters of all processes that have used it."""

    entries: int = 0
    bytes: int = 0
    budget: int | None = None
    counters: dict[str, int] = field(default_factory=dict)


class Store(ABC):
    """Bytes under a namespace and a key, shared by threads and processes.

    Expired entries are never returned. Every failure is a `StoreError`.
    """

    name: str
    location: str

    @abstractmethod
    def open(self, namespace: Namespace, budget: int | None) -> None:
        """Get ready to serve a namespace: delete what has expired, and set the kind's budget if given."""

    @abstractmethod
    def read(self, namespace: Namespace, keys: Sequence[str]) -> dict[str, Record]:
        """Return the records that exist. Their data may be damaged. Reading doesn't count as a use."""

    @abstractmethod
    def write(self, namespace: Namespace, records: Mapping[str, Record], counts: Mapping[str, int]) -> int:
        """Apply records, least recently used first, add to the counters, and return the number evicted.

        A record without data marks its key as used and, if it has an expiry, extends its life to that.
        """

    @abstractmethod
    def keys(self, namespace: Namespace) -> list[str]:
        """Return every key of the namespace."""

    @abstractmethod
    def added(self, namespace: Namespace, cursor: str | None) -> tuple[list[str], str | None]:
        """Return a followed namespace's keys written since the cursor (at first None), and the next cursor.

        Some of the keys may be gone again.
        """

    @abstractmethod
    def delete(self, namespace: Namespace, keys: Sequence[str] | None, *, wait: bool = True) -> None:
        """Delete some keys, or with None the whole namespace. Without `wait`, a busy store fails at once."""

    @abstractmethod
    def usage(self) -> dict[str, Usage]:
        """Return the usage of each kind."""

    def kinds(self) -> list[str]:
        """Return every kind that `prune` or `clear` may find something of."""
        return list(self.usage())

    @abstractmethod
    def prune(self, kind: str, max_bytes: int | None = None) -> int:
        """Delete what has expired or exceeds the budget or `max_bytes`, and return how many entries went."""

    @abstractmethod
    def clear(self, kind: str) -> int:
        """Delete a kind's entries and counters, and return how many entries went."""
