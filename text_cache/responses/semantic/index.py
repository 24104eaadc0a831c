"""Finding the stored questions nearest to a vector.

The vectors stay in their entries, so the two come and go together and the index holds mere hints. It follows
what any process stores, and leaves a snapshot in the store so that the next process needn't read every entry.
"""

import threading
from typing import Any, Self

from cache_core import BytesCodec, Cache, Namespace
from cache_core.budget import MB
from cache_core.forks import ForkAware
from text_cache.responses.entries import Question, ResponseEntry
from text_cache.responses.semantic.signs import SignTable

SNAPSHOTS = Namespace("question-index", default_hot_bytes=0, default_disk_bytes=256 * MB)
MAX_CANDIDATES = 16
ENTRIES_AT_ONCE = 500
SHARE_BETWEEN_SNAPSHOTS = 0.05  # A new process reads at most about this share of the entries.


def delete_snapshots(location: str) -> None:
    """Delete the index's snapshots, which hold a trace of each question, even an erased one."""
    snapshots = Cache(SNAPSHOTS, BytesCodec(), location)
    if keys := snapshots.keys():
        snapshots.delete_many(keys)


class QuestionIndex(ForkAware):
    def __init__(self, cache: Cache[ResponseEntry], location: str, dimensions: int) -> None:
        self._cache, self._location, self._dimensions = cache, location, dimensions
        self._snapshots = Cache(SNAPSHOTS, BytesCodec(), location)
        self._reset()
        self._catch_up()  # Now, so that no request waits for it.
        self.watch_forks()

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self._cache, self._location, self._dimensions)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._table = SignTable(self._dimensions)
        self._cursor: str | None = None
        self._changes = 0  # Since the last snapshot.

    def after_fork(self, in_child: bool) -> None:
        if in_child and not self._lock.acquire(blocking=False):  # A vanished thread was changing the table.
            self._reset()
        elif in_child:
            self._lock.release()

    def add(self, key: str, question: Question) -> None:
        with self._lock:
            self._table.add({key: question})
            self._changes += 1
            if self._is_snapshot_due():  # A process that only writes must leave one too.
                self._catch_up()

    def nearest(self, asked: Question) -> dict[str, ResponseEntry]:
        with self._lock:
            self._catch_up()
            keys = self._table.nearest(asked, MAX_CANDIDATES)
        entries = self._cache.peek_many(keys)[0]
        if len(entries) < len(keys) / 2:  # Entries that are gone may be crowding out live ones.
            with self._lock:
                self._changes += ENTRIES_AT_ONCE
        return entries

    def _catch_up(self) -> None:
        if self._cursor is None and (snapshot := self._snapshots.get(str(self._dimensions))):
            self._table, self._cursor = SignTable.unpacked(snapshot)
            self._drop_gone()
        keys, cursor = self._cache.added(self._cursor)
        if keys and not self._read(keys):
            return  # The cursor stays, or a snapshot would pass the gap on to other processes.
        self._cursor = cursor
        if self._is_snapshot_due():
            self._drop_gone()
            self._changes = 0
            if cursor and len(self._table) >= ENTRIES_AT_ONCE:
                self._snapshots.put(str(self._dimensions), self._table.packed(cursor))
            else:
                self._snapshots.delete(str(self._dimensions))

    def _is_snapshot_due(self) -> bool:
        return self._changes >= max(ENTRIES_AT_ONCE, SHARE_BETWEEN_SNAPSHOTS * len(self._table))

    def _read(self, keys: list[str]) -> bool:
        """Add these entries' questions, and say whether the store gave them without a failure."""
        errors, size = self._cache.stats.errors, len(self._table)
        for start in range(0, len(keys), ENTRIES_AT_ONCE):
            entries = self._cache.peek_many(keys[start : start + ENTRIES_AT_ONCE])[0]
            self._table.add({key: entry.question for key, entry in entries.items() if entry.question})
        self._changes += len(self._table) - size
        return self._cache.stats.errors == errors

    def _drop_gone(self) -> None:
        errors, live, size = self._cache.stats.errors, set(self._cache.keys()), len(self._table)
        if self._cache.stats.errors == errors:  # A failing store lists nothing.
            self._table.keep(live.__contains__)
        self._changes += size - len(self._table)
