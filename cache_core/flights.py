"""Single flight: of the threads that miss a key, one computes it and the others wait."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic

from cache_core.codecs import V
from cache_core.forks import ResetOnFork


@dataclass
class Flight(Generic[V]):
    """One thread's claim on some keys. A key that is missing from `values` after landing has failed."""

    keys: list[str]
    values: dict[str, V] = field(default_factory=dict)
    landed: threading.Event = field(default_factory=threading.Event)
    thread: int = field(default_factory=threading.get_ident)


class Flights(ResetOnFork, Generic[V]):
    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._by_key: dict[str, Flight[V]] = {}

    @contextmanager
    def claim(self, keys: list[str]) -> Iterator[tuple[Flight[V], dict[str, Flight[V]]]]:
        """Yield a flight for the keys that nobody is computing, and the flights of the others.

        Wait for the others only after the block, or two threads could wait for each other.
        """
        with self._lock:
            others = {key: self._by_key[key] for key in keys if key in self._by_key}
            own = Flight[V]([key for key in keys if key not in others])
            if any(flight.thread == own.thread for flight in others.values()):
                raise RuntimeError("A computation asked the cache for the key that it is computing.")
            self._by_key.update(dict.fromkeys(own.keys, own))
        try:
            yield own, others
        finally:
            with self._lock:
                for key in own.keys:
                    self._by_key.pop(key, None)
            own.landed.set()
