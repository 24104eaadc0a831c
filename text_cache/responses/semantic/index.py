"""Finding the stored questions nearest to a vector.

The vectors stay in their entries, so the two come and go together and the index holds mere hints. It follows
what any process stores, and leaves a snapshot in the store so that the next process needn't read every entry.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from cache_core import BytesCodec, Cache, Namespace, packing
from cache_core.budget import MB
from cache_core.forks import ForkAware
from text_cache.responses.store import Question, ResponseEntry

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


class SignTable:
    """Vectors reduced to their signs, 48 bytes for MiniLM. The share of signs that differs gives the angle.

    The table has a column for each key: its scope's hash, then its signs. Callers must lock it.
    """

    _keys: list[str]
    _columns: dict[str, int]
    _table: NDArray[np.uint64]

    def __init__(self, dimensions: int) -> None:
        self._dimensions = dimensions
        self._set([], np.empty((1 + (dimensions + 63) // 64, 0), np.uint64))

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, questions: Mapping[str, Question]) -> None:
        # Another length is another model's.
        fitting = {
            key: question for key, question in questions.items() if len(question.vector) == self._dimensions
        }
        for key in fitting:
            if self._columns.setdefault(key, len(self)) == len(self):
                self._keys.append(key)
        if len(self) > self._table.shape[1]:
            self._table = np.pad(self._table, ((0, 0), (0, len(self))))
        if fitting:
            self._table[:, [self._columns[key] for key in fitting]] = _columns_of(list(fitting.values()))

    def keep(self, is_wanted: Callable[[str], bool]) -> None:
        keys = list(filter(is_wanted, self._keys))
        if len(keys) < len(self):
            self._set(keys, np.ascontiguousarray(self._table[:, [self._columns[key] for key in keys]]))

    def nearest(self, question: Question, count: int) -> list[str]:
        """Return the keys of the nearest questions in the same scope."""
        (scopes, *rows), (scope, *words) = self._table[:, : len(self)], _columns_of([question])[:, 0]
        distances = np.zeros(len(self), np.uint16)
        for row, word in zip(rows, words, strict=True):
            distances += np.bitwise_count(row ^ word)
        columns = np.flatnonzero(scopes == scope)
        return [self._keys[column] for column in columns[distances[columns].argsort(kind="stable")[:count]]]

    def packed(self, cursor: str) -> bytes:
        notes = {"dimensions": self._dimensions, "keys": self._keys, "cursor": cursor}
        return packing.pack([self._table[:, : len(self)]], notes)

    @classmethod
    def unpacked(cls, data: bytes) -> tuple[Self, str]:
        (columns,), notes = packing.unpack(memoryview(data))
        table = cls(notes["dimensions"])
        table._set(notes["keys"], columns)
        return table, notes["cursor"]

    def _set(self, keys: list[str], table: NDArray[np.uint64]) -> None:
        self._keys, self._table = keys, table
        self._columns = {key: column for column, key in enumerate(keys)}


def _columns_of(questions: list[Question]) -> NDArray[np.uint64]:
    scopes = np.array([xxhash.xxh3_64_intdigest(question.scope.encode()) for question in questions], "<u8")
    bits = np.array([question.vector for question in questions]) > 0
    signs = np.packbits(np.pad(bits, ((0, 0), (0, -bits.shape[1] % 64))), axis=1).view("<u8")
    return np.vstack([scopes, signs.T])
