"""How each family fits a picture into its input, and maps boxes back.

OWL's filters are those of transformers' default processors, down to their rounding. Pillow's and OpenCV's
round otherwise, which moves scores by 0.002 and weak boxes by many pixels.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.media import letterbox
from yoloe_cache.media.letterbox import Size
from yoloe_cache.media.pictures import Pixels
from yoloe_cache.network.linear import Matrix, linear

BAND = 64  # The pixels of the result that one matrix product gives, along an axis.

Bands = list[tuple[slice, Matrix]]  # The pixels that each band reads, and their weights.


class Resizing(NamedTuple):
    fit: Callable[[Pixels, Sequence[int], int], NDArray[Any]]  # Takes the input's size and the stride.
    boxes_in_image: Callable[[Matrix, Size, Size], Matrix]  # Takes the input's size and the image's shape.


def _stretch(pixels: Pixels, size: Sequence[int], stride: int) -> Pixels:
    planes = pixels.transpose(2, 0, 1)
    for axis in (1, 0):
        sums = _filtered(planes, _bicubic(pixels.shape[axis], size[axis]))
        planes = (sums + 0.5).clip(0, 255).astype(np.uint8)
    return planes


def _pad(pixels: Pixels, size: Sequence[int], stride: int) -> Matrix:
    """Scale the picture as the top left part of a black square. The result stays in floats."""
    side, planes = max(pixels.shape[:2]), pixels.transpose(2, 0, 1)
    blurs = [(side / count - 1) / 2 for count in size]
    if min(blurs) <= 0:
        blurs = [0, 0]
    # transformers gives the height's blur to the width, and the other way round.
    across = _filtered(planes, _blurred_bilinear(pixels.shape[1], side, size[1], blurs[0]))
    return _filtered(across, _blurred_bilinear(pixels.shape[0], side, size[0], blurs[1]))


def _filtered(planes: NDArray[Any], bands: Bands) -> Matrix:
    """Resize the last axis, which becomes the first."""
    parts = [
        linear(planes[..., read].astype(np.float32, order="C").reshape(-1, weights.shape[1]), weights).T
        for read, weights in bands
    ]
    return np.concatenate(parts).reshape(-1, *planes.shape[:-1])


@lru_cache(16)
def _bicubic(length: int, count: int) -> Bands:
    """Return torch's antialiased filter for 8-bit images, whose weights are 16-bit fixed-point numbers."""
    width, centres = max(length / count, 1), (np.arange(count)[:, None] + 0.5) * length / count
    places = (centres - 2 * width + 0.5).astype(int).clip(0) + np.arange(math.ceil(4 * width) + 1)
    x = np.abs(places + 0.5 - centres) / width
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((5 - x) * x - 8) * x + 4) / 2)
    weights *= (x < 2) & (places < length)
    weights /= weights.sum(1, keepdims=True)
    unit = 2 ** max(bits for bits in range(23) if weights.max() * 2**bits + 0.5 < 2**15)
    return _bands(places, np.trunc(weights * unit + np.copysign(0.5, weights)) / unit, length)


@lru_cache(16)
def _blurred_bilinear(length: int, side: int, count: int, blur: float) -> Bands:
    """Return a Gaussian blur and a bilinear scaling as one filter, for an axis that is padded to `side`."""
    offsets = np.arange(-math.ceil(3 * blur), math.ceil(3 * blur) + 1)
    kernel = np.exp(-0.5 * (offsets / (blur or 1)) ** 2)
    centres = ((np.arange(count)[:, None] + 0.5) * side / count - 0.5).clip(0, side - 1)
    neighbours = np.minimum(centres.astype(int) + np.arange(2), side - 1)
    places = side - 1 - np.abs(side - 1 - np.abs(neighbours[..., None] + offsets))  # Mirrored at both ends.
    weights = np.hstack([1 - centres % 1, centres % 1])[..., None] * kernel / kernel.sum()
    return _bands(places.reshape(count, -1), (weights * (places < length)).reshape(count, -1), length)


def _bands(places: NDArray[np.intp], weights: NDArray[Any], length: int) -> Bands:
    bands = []
    for start in range(0, len(places), BAND):
        read = np.minimum(places[start : start + BAND], length - 1)
        dense = np.zeros((len(read), read.max() + 1 - read.min()), np.float32)
        np.add.at(dense, (np.arange(len(read))[:, None], read - read.min()), weights[start : start + BAND])
        bands.append((slice(read.min(), read.max() + 1), dense))
    return bands


def _scaled_back(boxes: Matrix, size: Size, covered: Size, shape: Size) -> Matrix:
    gains = np.array([covered[1] / size[1], covered[0] / size[0]] * 2, np.float32)
    return np.asarray((boxes * gains).clip(0, np.array(shape[::-1] * 2, np.float32)))


RESIZINGS = {
    "letterbox": Resizing(letterbox.letterbox, letterbox.boxes_in_image),
    "stretch": Resizing(_stretch, lambda boxes, size, shape: _scaled_back(boxes, size, shape, shape)),
    "pad": Resizing(_pad, lambda boxes, size, shape: _scaled_back(boxes, size, (max(shape),) * 2, shape)),
}
