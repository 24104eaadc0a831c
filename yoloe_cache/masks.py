"""Masks from prototypes.

Ultralytics scales each to the whole image and then crops; this scales only the box.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloe_cache.letterbox import Size, Span, placement
from yoloe_cache.network.backbone import Backbone, Masks, to_numpy

MASKS_AT_ONCE = 64
CELL = 4  # Pixels of the input to a side of a prototype's cell.


class Mask(NamedTuple):
    """The part of an object's mask inside its box, at a bit a pixel."""

    left: int
    top: int
    width: int
    rows: NDArray[np.uint8]

    @classmethod
    def of(cls, left: int, top: int, pixels: NDArray[np.bool_]) -> Self:
        return cls(left, top, pixels.shape[1], np.packbits(pixels, 1))

    @classmethod
    def within(cls, whole: NDArray[np.bool_]) -> Self:
        """The part of an image's mask that has pixels."""
        left, top, width, height = cv2.boundingRect(whole.view(np.uint8))
        return cls.of(left, top, whole[top : top + height, left : left + width])

    @property
    def pixels(self) -> NDArray[np.bool_]:
        return np.unpackbits(self.rows, 1, self.width).view(bool)

    @property
    def region(self) -> tuple[slice, slice]:
        """Where `pixels` lie in the image."""
        return slice(self.top, self.top + len(self.rows)), slice(self.left, self.left + self.width)

    @property
    def is_empty(self) -> bool:
        return not self.rows.any()


def masks_in_boxes(
    backbone: Backbone, masks: Masks, anchors: NDArray[np.intp], boxes: NDArray[np.float32], shape: Size
) -> Iterator[Mask]:
    """For an image of that shape, in whose pixels the boxes are. They equal stock's `retina_masks`."""
    height, width, _ = masks.prototypes.shape
    down, across = _interpolation((height, width), shape)
    corners = np.ceil(boxes).clip(0, shape[::-1] * 2).astype(int).tolist()
    for start in range(0, len(anchors), MASKS_AT_ONCE):
        batch = slice(start, start + MASKS_AT_ONCE)
        logits = backbone.linear(
            masks.prototypes.reshape(height * width, -1), masks.coefficients[anchors[batch]]
        )
        planes = to_numpy(logits).reshape(height, width, -1)
        for number, (left, top, right, bottom) in enumerate(corners[batch]):
            rows, cell_rows = down.part(top, bottom)
            columns, cell_columns = across.part(left, right)
            coarse = np.ascontiguousarray(planes[cell_rows, cell_columns, number])
            yield Mask.of(left, top, rows @ (coarse @ columns.T) > 0)


class _Axis(NamedTuple):
    """Bilinear scaling along one axis, as a matrix."""

    weights: NDArray[np.float32]  # (pixels, cells)
    first_cells: list[int]
    last_cells: list[int]

    def part(self, start: int, stop: int) -> tuple[NDArray[np.float32], slice]:
        """The weights of some pixels, and the cells that they draw on."""
        cells = slice(self.first_cells[start], self.last_cells[stop - 1] + 1) if start < stop else slice(0)
        return self.weights[start:stop, cells], cells


@lru_cache(8)
def _interpolation(cells: Size, shape: Size) -> list[_Axis]:
    # Stock first refines the grid until the padding is whole cells, then cuts that off and scales the rest.
    size = [CELL * side for side in cells]
    paddings = [side - span.length for side, span in zip(size, placement(size, shape), strict=True)]
    factor = CELL // math.gcd(CELL, *paddings, *(padding // 2 for padding in paddings))
    spans = placement([factor * side for side in cells], shape)
    return [_axis(*one, factor) for one in zip(cells, spans, shape, strict=True)]


def _axis(cells: int, span: Span, pixels: int, factor: int) -> _Axis:
    refined = _scaled(np.eye(cells, dtype=np.float32), factor * cells)
    weights = _scaled(refined[span.start : span.start + span.length], pixels)
    is_used = weights > 0
    return _Axis(weights, is_used.argmax(1).tolist(), (cells - 1 - is_used[:, ::-1].argmax(1)).tolist())


def _scaled(rows: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    places = ((np.arange(count) + 0.5) * len(rows) / count - 0.5).clip(0, len(rows) - 1)
    before, share = places.astype(int), (places % 1).astype(np.float32)[:, None]
    scaled: NDArray[np.float32] = (
        rows[before] * (1 - share) + rows[np.minimum(before + 1, len(rows) - 1)] * share
    )
    return scaled
