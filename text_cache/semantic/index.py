"""Finding the stored questions nearest to a vector.

Only each vector's signs are kept, 48 bytes for MiniLM; the share that differs estimates the angle.
The vectors stay in their entries, so the two come and go together and the index holds mere hints.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

MAX_CANDIDATES = 16
SIGN_MARGIN = 0.12  # Over five standard deviations of the estimate, at 384 dimensions.


def _signs(vector: NDArray[np.float32]) -> NDArray[np.uint64]:
    return np.packbits(np.pad(vector > 0, (0, -len(vector) % 64))).view(np.uint64)


class SignIndex:
    """The questions of one scope. The caller holds a lock."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}
        self._keys: list[str] = []
        self._signs = np.empty((0, 0), np.uint64)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: str, vector: NDArray[np.float32]) -> None:
        if key in self._columns:  # The same request, so the same question.
            return
        signs, column = _signs(vector), len(self._keys)
        if column == self._signs.shape[1]:
            self._signs = np.pad(self._signs, ((0, len(signs) - len(self._signs)), (0, column + 1)))
        self._signs[:, column] = signs
        self._columns[key] = column
        self._keys.append(key)

    def keep(self, is_wanted: Callable[[str], bool]) -> None:
        self._keys = list(filter(is_wanted, self._keys))
        self._signs = np.ascontiguousarray(self._signs[:, [self._columns[key] for key in self._keys]])
        self._columns = {key: column for column, key in enumerate(self._keys)}

    def nearest(self, vector: NDArray[np.float32], least_score: float) -> list[str]:
        if not self._keys:
            return []
        distances = np.zeros(len(self), np.uint16)
        for row, word in zip(self._signs, _signs(vector), strict=True):
            distances += np.bitwise_count(row[: len(self)] ^ word)
        near = np.flatnonzero(distances <= len(vector) * (math.acos(least_score) / math.pi + SIGN_MARGIN))
        return [self._keys[column] for column in near[np.argsort(distances[near])[:MAX_CANDIDATES]]]
