"""Fitting an image into the network's input and back, rounded exactly as Ultralytics does."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloe_cache.media.pictures import Pixels

MAX_SIDE = 16_384
PADDING = 114

Size = tuple[int, int]  # Height and width.


class Span(NamedTuple):
    """Where an image lies along one axis of the input."""

    start: int
    length: int


def input_size(imgsz: int | Sequence[int], stride: int) -> list[int]:
    """Return the height and width, rounded up to the stride."""
    sides: list[Any] = list(imgsz) if isinstance(imgsz, list | tuple) else [imgsz]
    if len(sides) not in (1, 2) or not all(isinstance(n, Integral) and 0 < int(n) <= MAX_SIDE for n in sides):
        raise ValueError(
            f"imgsz is a whole number from 1 to {MAX_SIDE:,}, or a height and a width, not {imgsz!r}."
        )
    return [int(side) + -int(side) % stride for side in (sides[0], sides[-1])]


def placement(size: Sequence[int], shape: Size) -> tuple[Span, Span]:
    """Work out where an image of that shape lies once it is scaled to fit and centred."""
    gain = min(size[0] / shape[0], size[1] / shape[1])
    height, width = (max(round(side * gain), 1) for side in shape)
    return Span((size[0] - height) // 2, height), Span((size[1] - width) // 2, width)


def letterbox(pixels: Pixels, size: Sequence[int], stride: int) -> Pixels:
    """Scale an image to fit the size, and pad it only up to the stride."""
    (_, height), (_, width) = placement(size, (pixels.shape[0], pixels.shape[1]))
    scaled = pixels if (height, width) == pixels.shape[:2] else cv2.resize(pixels, (width, height))
    rows, columns = -height % stride, -width % stride
    margins = rows // 2, rows - rows // 2, columns // 2, columns - columns // 2
    return np.asarray(
        cv2.copyMakeBorder(scaled, *margins, cv2.BORDER_CONSTANT, value=(PADDING,) * 3), np.uint8
    )


def boxes_in_image(boxes: NDArray[np.float32], size: Size, shape: Size) -> NDArray[np.float32]:
    """Convert boxes from pixels of the input to pixels of the image."""
    (top, height), (left, width) = placement(size, shape)
    origin = np.array([left, top] * 2, np.float32)
    gains = np.array([width / shape[1], height / shape[0]] * 2, np.float32)
    moved: NDArray[np.float32] = ((boxes - origin) / gains).clip(0, np.array(shape[::-1] * 2, np.float32))
    return moved
