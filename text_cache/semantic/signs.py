"""Vectors reduced to their signs, 48 bytes for MiniLM. The share of signs that differs gives the angle."""

from collections.abc import Callable
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from cache_core import packing
from text_cache.responses.entries import Question


def _signs(vector: NDArray[np.float32]) -> NDArray[np.uint64]:
    return np.packbits(np.pad(vector > 0, (0, -len(vector) % 64))).view(np.uint64)


def _scope(question: Question) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(question.scope.encode()))


class SignTable:
    """A column for each key: a hash of its scope, and then its signs. The caller holds a lock."""

    def __init__(self, dimensions: int) -> None:
        self._dimensions = dimensions
        self._set([], np.empty((1 + (dimensions + 63) // 64, 0), np.uint64))

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: str, question: Question) -> None:
        if len(question.vector) != self._dimensions:  # Another model's.
            return
        column = self._columns.setdefault(key, len(self))
        if column == len(self):
            self._keys.append(key)
        if column == self._table.shape[1]:
            self._table = np.pad(self._table, ((0, 0), (0, column + 1)))
        self._table[0, column], self._table[1:, column] = _scope(question), _signs(question.vector)

    def hide(self, key: str) -> None:
        """Take a key out of its scope, which is much cheaper than `keep`."""
        if key in self._columns:
            self._table[0, self._columns[key]] = 0

    def keep(self, is_wanted: Callable[[str], bool]) -> None:
        keys = list(filter(is_wanted, self._keys))
        self._set(keys, np.ascontiguousarray(self._table[:, [self._columns[key] for key in keys]]))

    def nearest(self, question: Question, count: int) -> list[str]:
        scopes, *rows = self._table[:, : len(self)]
        distances = np.zeros(len(self), np.uint16)
        for row, word in zip(rows, _signs(question.vector), strict=True):
            distances += np.bitwise_count(row ^ word)
        columns = np.flatnonzero(scopes == _scope(question))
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
