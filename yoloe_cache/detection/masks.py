"""Masks from prototypes.

Ultralytics scales each to the whole image and then crops; this scales only the box.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloe_cache.media.letterbox import Size, Span, placement
from yoloe_cache.network.backbone import Backbone, Masks

MASKS_AT_ONCE, PIXELS_AT_ONCE = 64, 2**28
ROWS_AT_ONCE = 64  # Few enough to stay in the processor's cache.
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
        """Cut a whole image's mask down to the part that has pixels."""
        left, top, width, height = cv2.boundingRect(whole.view(np.uint8))
        return cls.of(left, top, whole[top : top + height, left : left + width])

    @classmethod
    def union(cls, masks: Sequence[Self]) -> Self:
        left, top = min(mask.left for mask in masks), min(mask.top for mask in masks)
        moved = [mask._replace(left=mask.left - left, top=mask.top - top) for mask in masks]
        pixels = np.zeros([max(mask.region[axis].stop for mask in moved) for axis in (0, 1)], bool)
        for mask in moved:
            pixels[mask.region] |= mask.pixels
        return cls.of(left, top, pixels)

    @property
    def pixels(self) -> NDArray[np.bool_]:
        return np.unpackbits(self.rows, 1, self.width).view(bool)

    @property
    def region(self) -> tuple[slice, slice]:
        """Return the rows and columns of the image that `pixels` cover."""
        return slice(self.top, self.top + len(self.rows)), slice(self.left, self.left + self.width)

    @property
    def is_empty(self) -> bool:
        return not self.rows.any()


def masks_in_boxes(
    backbone: Backbone, masks: Masks, anchors: NDArray[np.intp], boxes: NDArray[np.float32], shape: Size
) -> Iterator[Mask]:
    """Yield each box's mask in an image of that shape. They equal Ultralytics' `retina_masks`."""
    height, width, _ = masks.prototypes.shape
    down, across = _interpolation((height, width), shape)
    corners = np.ceil(boxes).clip(0, shape[::-1] * 2).astype(int).tolist()
    at_once = min(PIXELS_AT_ONCE // math.prod(shape) + 1, MASKS_AT_ONCE)
    for start in range(0, len(anchors), at_once):
        batch = slice(start, start + at_once)
        prototypes = masks.prototypes.reshape(height * width, -1)
        logits = backbone.linear(prototypes, masks.coefficients[anchors[batch]])
        if backbone.on_device:
            from yoloe_cache.detection.on_device import scaled_crops

            crops = scaled_crops(logits, down.matrix(height), across.matrix(width), corners[batch])
            yield from (
                Mask.of(box[0], box[1], crop) for box, crop in zip(corners[batch], crops, strict=True)
            )
            continue
        for plane, (left, top, right, bottom) in zip(logits.T, corners[batch], strict=True):
            pixels = np.empty((max(bottom - top, 0), max(right - left, 0)), bool)
            if pixels.size:
                _fill(pixels, plane.reshape(height, width), down.part(top, bottom), across.part(left, right))
            yield Mask.of(left, top, pixels)


class _Taps(NamedTuple):
    """Scaling along one axis: each pixel is a weighted sum of three neighbouring cells."""

    cells: NDArray[np.intp]  # (3, pixels), rising along both axes.
    weights: NDArray[np.float32]

    def part(self, start: int, stop: int) -> "_Taps":
        return _Taps(self.cells[:, start:stop], self.weights[:, start:stop])

    def matrix(self, cells: int) -> NDArray[np.float32]:
        """Return the same scaling as (pixels, cells)."""
        dense = np.zeros((self.cells.shape[1], cells), np.float32)
        np.add.at(dense, (np.arange(len(dense)), self.cells), self.weights)
        return dense


def _fill(pixels: NDArray[np.bool_], plane: NDArray[np.float32], down: _Taps, across: _Taps) -> None:
    first, last = down.cells[0, 0], down.cells[-1, -1]
    wide = np.einsum("ytx,tx->yx", plane[first : last + 1].take(across.cells, 1), across.weights)
    for start in range(0, len(pixels), ROWS_AT_ONCE):
        cells, weights = down.part(start, start + ROWS_AT_ONCE)
        logits = np.einsum("tyx,ty->yx", wide.take(cells - first, 0), weights)
        np.greater(logits, 0, out=pixels[start : start + ROWS_AT_ONCE])


@lru_cache(16)
def _interpolation(cells: Size, shape: Size) -> list[_Taps]:
    # Stock first refines the grid until the padding is whole cells, then cuts that off and scales the rest.
    size = [CELL * side for side in cells]
    paddings = [side - span.length for side, span in zip(size, placement(size, shape), strict=True)]
    factor = CELL // math.gcd(CELL, *paddings, *(padding // 2 for padding in paddings))
    spans = placement([factor * side for side in cells], shape)
    return [_taps(*axis, factor) for axis in zip(cells, spans, shape, strict=True)]


def _taps(cells: int, span: Span, pixels: int, factor: int) -> _Taps:
    fine, fine_weights = _bilinear(span.length, pixels)
    coarse, coarse_weights = (table[:, span.start + fine] for table in _bilinear(cells, factor * cells))
    first, weights = coarse[0, 0], coarse_weights * fine_weights
    merged = [(weights * (coarse == first + tap)).sum((0, 1)) for tap in range(3)]
    return _Taps(np.minimum(first + np.arange(3)[:, None], cells - 1), np.array(merged, np.float32))


def _bilinear(count: int, new_count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the two neighbours of each new place, and their weights, both as (2, new_count)."""
    places = ((np.arange(new_count) + 0.5) * count / new_count - 0.5).clip(0, count - 1)
    before, share = places.astype(np.intp), places % 1
    return np.array([before, np.minimum(before + 1, count - 1)]), np.array([1 - share, share])
