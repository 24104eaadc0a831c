"""Stored values that a failed write or deletion has left behind, and that must not be served."""

import atexit
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from weakref import WeakValueDictionary

from cache_core.forks import ForkAware, ForkSafeLock
from cache_core.keys import Namespace
from cache_core.stores.base import NewerFormatError, Store, StoreError

MAX_KEYS = 100_000  # Any failed write may have been an overwrite, so a long outage would fill the memory.
KEYS_AT_ONCE = 1000
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 2.0

# A key, or None for the whole namespace, with a token that tells one marking of it from the next.
Marks = dict[str | None, object]

_shared: WeakValueDictionary[tuple[str, str], "Outdated"] = WeakValueDictionary()


def outdated_in(store: Store, namespace: Namespace) -> "Outdated":
    """Return the record that all of a process's caches over the same entries share."""
    return _shared.setdefault((store.location, str(namespace)), Outdated(store, namespace))


class Outdated(ForkAware):
    """Hides marked keys from this process, and deletes them for all others as soon as the store allows."""

    def __init__(self, store: Store, namespace: Namespace) -> None:
        self._store, self._namespace = store, namespace
        self._lock = ForkSafeLock()
        self._marks: Marks = {}
        self._deleting = ForkSafeLock()
        self._is_overdue = self._has_thread = False
        self.watch_forks()

    def after_fork(self, in_child: bool) -> None:
        if in_child:  # Whichever thread was deleting is gone.
            self._is_overdue, self._has_thread = bool(self._marks), False

    def without(self, keys: Sequence[str]) -> list[str]:
        marks = self._marks
        return [] if None in marks else [key for key in keys if key not in marks]

    def mark(self, keys: Iterable[str] | None) -> Marks:
        marks: Marks = dict.fromkeys([None] if keys is None else keys, object())
        with self._lock:
            self._marks.update(marks)
        return marks

    def marks_of(self, keys: Iterable[str]) -> Marks:
        with self._lock:
            return {key: self._marks[key] for key in keys if key in self._marks}

    def unmark(self, marks: Marks) -> None:
        """Forget these keys, except those that were marked again meanwhile."""
        with self._lock:
            for key, token in marks.items():
                if self._marks.get(key) is token:
                    del self._marks[key]

    def give_up(self, keys: Iterable[str]) -> None:
        """Hide what the store holds under these keys, and delete it now if the store allows, or later."""
        self.mark(keys)
        if not self._try_deleting():
            self.delete_later()

    def delete_later(self) -> None:
        with self._lock:
            oldest = (key for key in self._marks if key is not None)
            for key in list(islice(oldest, max(len(self._marks) - MAX_KEYS, 0))):
                del self._marks[key]
            had_thread, self._has_thread, self._is_overdue = self._has_thread, True, True
        if not had_thread:
            with suppress(RuntimeError):  # No thread can start while the interpreter exits.
                threading.Thread(target=self._keep_trying, daemon=True).start()

    def retry(self) -> None:
        """Repeat the failed deletions. Call it before a write, which a late deletion would undo."""
        if self._is_overdue:
            self._try_deleting()

    def _try_deleting(self) -> bool:
        with self._deleting:
            while True:
                with self._lock:
                    is_whole = None in self._marks
                    marks = dict(islice(self._marks.items(), None if is_whole else KEYS_AT_ONCE))
                if not marks:
                    return True
                keys = None if is_whole else [key for key in marks if key is not None]
                try:
                    self._store.delete(self._namespace, keys, wait=False)
                except (StoreError, NewerFormatError):  # The first failure was reported.
                    return False
                self.unmark(marks)

    def _keep_trying(self) -> None:
        pause = MIN_PAUSE_SECONDS
        while True:
            time.sleep(pause)
            self._try_deleting()
            with self._lock:
                if not self._marks:
                    self._is_overdue = self._has_thread = False
                    return
            pause = min(2 * pause, MAX_PAUSE_SECONDS)


@atexit.register
def _retry_all() -> None:
    for outdated in list(_shared.values()):
        outdated.retry()
