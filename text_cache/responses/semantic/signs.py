"""Vectors reduced to their signs, 48 bytes for MiniLM. The share of signs that differs gives the angle."""

from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from cache_core import packing
from text_cache.responses.entries import Question


class SignTable:
    """The table has a column for each key: its scope's hash, then its signs. Callers must lock it."""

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
        fitting = {key: one for key, one in questions.items() if len(one.vector) == self._dimensions}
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
