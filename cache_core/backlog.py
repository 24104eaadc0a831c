"""Changes on their way to a store."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Generic

from cache_core import forks
from cache_core.budget import MB
from cache_core.codecs import V
from cache_core.forks import ResetOnFork
from cache_core.hot import HotValue

MAX_BYTES = 256 * MB
LINGER_SECONDS = 0.05  # Gathers a burst of writes into one transaction.
USES_LINGER_SECONDS = 1.0  # Mere uses and counts wait longer, so that a loop of hits is rarely disturbed.
POLL_SECONDS = 0.01  # The longest that a lingering writer delays exit.

# A new value, or for a key that was only used: its new time of expiry, or None to leave that alone.
Change = HotValue[V] | float | None


class Backlog(ResetOnFork, Generic[V]):
    """Writes, uses and counts, kept in order of use so that the store evicts in that order too.

    A writer thread lives only while there is work. It is no daemon, so the interpreter waits for it at exit.
    """

    def __init__(self, write: Callable[[dict[str, Change[V]], Counter[str]], None]) -> None:
        self._write = write
        super().__init__()  # In a forked child it starts empty, because the parent writes what was pending.

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._draining = threading.RLock()
        self._waiting: dict[str, Change[V]] = {}
        self._writing: dict[str, Change[V]] = {}
        self._counts: Counter[str] = Counter()
        self._bytes = self._writing_bytes = 0
        self._scheduled = False

    def room(self, hot_bytes: float) -> float:
        """Return how many more bytes may wait. Those that the hot tier holds too take no further memory."""
        return max(MAX_BYTES, hot_bytes) - self._bytes - self._writing_bytes

    def must_drain(self, hot_bytes: float) -> bool:
        """Tell whether values can't be left to the thread."""
        return self.room(hot_bytes) < 0 or not self._scheduled or forks.may_end_abruptly()

    def add(self, changes: Iterable[tuple[str, Change[V]]], counts: Mapping[str, int]) -> None:
        with self._lock:
            for key, change in changes:
                earlier = self._waiting.pop(key, None)
                if isinstance(change, HotValue):
                    self._bytes += max(change.size, 1)
                elif isinstance(earlier, HotValue):
                    expires = earlier.expires and max(earlier.expires, change or 0)
                    change = HotValue(earlier.value, earlier.size, expires)
                self._waiting[key] = change or earlier
            self._counts.update(counts)
            if self._scheduled:
                return
            self._scheduled = True
        try:
            threading.Thread(target=self._drain_scheduled, daemon=False).start()
        except RuntimeError:  # No thread can start while the interpreter exits; `drain` still works.
            self._scheduled = False

    def pending(self, key: str) -> HotValue[V] | None:
        """Return the value that the store is about to get under this key."""
        with self._lock:
            changes = (self._waiting.get(key), self._writing.get(key))
        return next((change for change in changes if isinstance(change, HotValue)), None)

    def drain(self) -> None:
        """Return when all that was added before the call is in the store."""
        with self._draining:
            with self._lock:
                self._writing, self._waiting = self._waiting, {}
                counts, self._counts = +self._counts, Counter()
                self._writing_bytes, self._bytes = self._bytes, 0
            try:
                if self._writing or counts:
                    self._write(self._writing, counts)
            finally:
                self._writing, self._writing_bytes = {}, 0

    @contextmanager
    def cancelling(self, keys: Iterable[str] | None) -> Iterator[None]:
        """Forget these keys, or all, and write nothing until the block ends."""
        with self._draining:
            with self._lock:
                for key in list(self._waiting if keys is None else keys):
                    self._waiting.pop(key, None)
            yield

    def _drain_scheduled(self) -> None:
        start = time.monotonic()
        while time.monotonic() - start < (LINGER_SECONDS if self._bytes else USES_LINGER_SECONDS):
            time.sleep(POLL_SECONDS)
            if not threading.main_thread().is_alive():
                break
        with self._draining:
            self._scheduled = False
            self.drain()
