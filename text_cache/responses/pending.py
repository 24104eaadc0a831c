"""Where equal requests that are under way in one process find each other."""

import os
from collections.abc import Callable
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from cache_core.forks import ForkSafeLock

T = TypeVar("T")


class Pending:
    def __init__(self) -> None:
        self._shared: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._lock = ForkSafeLock()

    def one_for(self, key: object, make: Callable[[], T]) -> T:
        """The same object for all who ask with this key, while any of them holds it."""
        with self._lock:
            # By process, or a forked child would wait for a call that only its parent is making.
            shared: T = self._shared.setdefault((os.getpid(), key), make())
        return shared

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Copies share a cache, so their equal requests make one call too.
