"""A segment's objects, as arrays. See docs/formats.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.search.objects import Objects

BLOCK_OBJECTS = 256  # With 128 channels, a block fits the processor's first cache.
SHIFT = 64  # What `Screen` adds to its weights, which must be unsigned.
BOX_STEPS = 2**16 - 1
STILL = -1  # The frame number of an image.


class RowLevel(NamedTuple):
    """The objects that one of the network's levels found, in order of frame, as version 1 stored them."""

    codes: NDArray[np.int8]  # (objects, channels)
    scales: NDArray[np.float32]
    frames: NDArray[np.uint32]  # Places in the segment.
    boxes: NDArray[np.uint16]  # In steps of the image's sides.

    def features(self, rows: NDArray[np.intp]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        """Return these objects' codes, with a row for each, and their scales."""
        return self.codes.take(rows, 0), self.scales[rows]

    def in_blocks(self) -> "BlockLevel":
        lengths = np.sqrt(np.einsum("ij,ij->i", self.codes, self.codes, dtype=np.int32))
        sizes = _blocks((lengths * self.scales)[:, None]).max(2, keepdims=True).astype(np.float32)
        offsets = _blocks(SHIFT * self.codes.sum(1, np.int32, keepdims=True))
        codes, scales = _blocks(self.codes), _blocks(self.scales[:, None])
        return BlockLevel(codes, scales, offsets, sizes, self.frames, self.boxes)


class BlockLevel(NamedTuple):
    """The same objects in blocks, with a column for each, which an 8-bit product reads far faster."""

    codes: NDArray[np.int8]  # (blocks, channels, objects). Zeros fill the last block.
    scales: NDArray[np.float32]  # (blocks, 1, objects)
    offsets: NDArray[np.int32]  # (blocks, 1, objects): `SHIFT` times the sum of each object's codes.
    sizes: NDArray[np.float32]  # (blocks, 1, 1): the largest norm of the features in each.
    frames: NDArray[np.uint32]
    boxes: NDArray[np.uint16]

    def features(self, rows: NDArray[np.intp]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        blocks, columns = np.divmod(rows, self.codes.shape[2])
        return self.codes[blocks, :, columns], self.scales.take(rows)

    def in_blocks(self) -> Self:
        return self


Level = RowLevel | BlockLevel


class Table(NamedTuple):
    frames: NDArray[np.int64]  # (frames, 3): the number in its video, the height and the width.
    levels: Sequence[Level]

    @classmethod
    def of(cls, frames: Sequence[tuple[int | None, Objects]], levels: int) -> Self:
        facts = np.array(
            [(STILL if number is None else number, *objects.shape) for number, objects in frames], np.int64
        )
        joined = Objects.join([objects for _, objects in frames], (0, 0))
        places = np.repeat(
            np.arange(len(frames), dtype=np.uint32), [len(objects.boxes) for _, objects in frames]
        )
        boxes = np.rint(joined.boxes / facts[places][:, [2, 1, 2, 1]] * BOX_STEPS).astype(np.uint16)
        columns = joined.codes, joined.scales, places, boxes
        return cls(
            facts, [RowLevel(*(column[joined.levels == n] for column in columns)) for n in range(levels)]
        )

    @classmethod
    def from_arrays(cls, arrays: Sequence[NDArray[Any]]) -> Self:
        frames, *columns = arrays
        kind: type[Level] = RowLevel if columns[0].ndim == 2 else BlockLevel
        width = len(kind._fields)
        return cls(frames, [kind(*columns[start : start + width]) for start in range(0, len(columns), width)])

    def arrays(self) -> list[NDArray[Any]]:
        return [self.frames, *(array for level in self.levels for array in level)]

    @property
    def is_in_blocks(self) -> bool:
        return isinstance(self.levels[0], BlockLevel)

    def in_blocks(self) -> "Table":
        return Table(self.frames, [level.in_blocks() for level in self.levels])

    def frame(self, place: int) -> tuple[int | None, Objects]:
        number, height, width = self.frames[place].tolist()
        parts = []
        for n, level in enumerate(self.levels):
            rows = np.arange(*np.searchsorted(level.frames, np.array([place, place + 1], np.uint32)))
            pixels = (level.boxes[rows] / BOX_STEPS * [width, height, width, height]).astype(np.float32)
            levels = np.full(len(rows), n, np.uint8)
            parts.append(Objects((height, width), pixels, levels, *level.features(rows)))
        return None if number == STILL else number, Objects.join(parts, (height, width))


def _blocks(rows: NDArray[Any]) -> NDArray[Any]:
    width = min(BLOCK_OBJECTS, max(len(rows), 1))
    filled = np.pad(rows, [(0, -len(rows) % width), (0, 0)])
    return np.ascontiguousarray(filled.reshape(-1, width, rows.shape[1]).transpose(0, 2, 1))
