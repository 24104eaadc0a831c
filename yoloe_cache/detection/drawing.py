"""Drawing detections on their picture."""

import colorsys
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from yoloe_cache.detection.lettering import lettering
from yoloe_cache.detection.masks import Mask
from yoloe_cache.media.pictures import Pixels

MASK_OPACITY = 0.4
MAX_LABEL_LENGTH = 40
MIN_FONT_SIZE = 13
ROWS_AT_ONCE = 256  # A mask may be as large as its photo.
SMALL_OBJECT_SIDE = 3  # In font sizes. A tag would hide most of an object with less area than this square.
LIGHTNESSES = 0.5, 0.38, 0.62, 0.72  # Classes whose hues are close, such as 2 and 23, differ in this.
FREE, SMALL_OBJECT, TAG = range(3)  # What a part of the picture holds.

Colour = tuple[int, ...]


class Mark(NamedTuple):
    name: str
    id: int
    confidence: float | None  # None for a person's label.
    box: list[float]
    track: int | None


def drawn(pixels: Pixels, detections: Sequence[Mark], masks: Iterable[tuple[Mask, int]]) -> Pixels:
    """Draw boxes, and masks with their class ids, on a copy of the picture."""
    canvas = pixels.copy()
    for mask, class_id in masks:
        _tint(canvas, mask, class_colour(class_id))
    line = max(round(0.0012 * sum(canvas.shape[:2])), 2)
    size = max(round(0.011 * sum(canvas.shape[:2])), MIN_FONT_SIZE)
    layout = _Layout(canvas, line)
    for detection in reversed(detections):  # The best end up on top.
        left, top, right, bottom = map(round, detection.box)
        cv2.rectangle(canvas, (left, top), (right, bottom), class_colour(detection.id), line)
        if (right - left) * (bottom - top) < (SMALL_OBJECT_SIDE * max(size // 3, MIN_FONT_SIZE)) ** 2:
            layout.cells(left, top, right, bottom).fill(SMALL_OBJECT)
    # Each class's best chooses its place first, and may hide a small object: its tag explains the colour.
    best = {detection.id: detection for detection in reversed(detections)}
    for detection in sorted(detections, key=lambda other: other is not best[other.id]):
        ink = _text(detection, size)[: canvas.shape[0], : canvas.shape[1]]
        may_cover = SMALL_OBJECT if detection is best[detection.id] else FREE
        if place := layout.place_tag(ink, detection.box, may_cover):
            canvas[place] = _shades(class_colour(detection.id)).take(ink, 0)
    return canvas


def _tint(canvas: Pixels, mask: Mask, colour: Colour) -> None:
    blend = np.hstack([np.eye(3) * (1 - MASK_OPACITY), np.array(colour)[:, None] * MASK_OPACITY])
    for start in range(0, len(mask.rows), ROWS_AT_ONCE):
        band = mask._replace(top=mask.top + start, rows=mask.rows[start : start + ROWS_AT_ONCE])
        if not band.is_empty:
            region = canvas[band.region]
            cv2.copyTo(cv2.transform(region, blend), band.pixels.view(np.uint8), region)


def _text(detection: Mark, size: int) -> Pixels:
    left, _, right, _ = detection.box
    # In a large photo, a small object's tag would hide its neighbours.
    size = min(max(round(right - left) // 6, size // 3, MIN_FONT_SIZE), size)
    track = "" if detection.track is None else f"#{detection.track} "
    confidence = detection.confidence
    score = "" if confidence is None else f" {confidence:.{2 if confidence >= 0.1 else 3}f}"
    name = _name(detection.name, detection.id, size)
    parts = lettering(f" {track}", size), name, lettering(f"{score} ", size)
    return np.hstack([part for part in parts if part is not None])


def _name(name: str, class_id: int, size: int) -> Pixels | None:
    text = unicodedata.normalize("NFC", " ".join(name.split()))
    text = text if len(text) <= MAX_LABEL_LENGTH else f"{text[:MAX_LABEL_LENGTH]}..."
    if (ink := lettering(text, size)) is not None:
        return ink
    warnings.warn(
        f"No font here has the letters of {name!r}, so pictures show it as class {class_id}. "
        "Install one that does, such as Noto Sans.",
        stacklevel=1,
    )
    return lettering(f"class {class_id}", size)


class _Layout:
    """Remembers where the tags and the small objects are, on a grid as fine as half a box's line."""

    def __init__(self, canvas: Pixels, line: int) -> None:
        self._height, self._width = canvas.shape[:2]
        self._step = line // 2
        self._grid = np.zeros((self._height // self._step + 1, self._width // self._step + 1), np.uint8)

    def cells(self, *box: int) -> Pixels:
        left, top, right, bottom = (max(side, 0) // self._step for side in box)
        return self._grid[top:bottom, left:right]

    def place_tag(self, ink: Pixels, box: list[float], may_cover: int) -> tuple[slice, slice] | None:
        """Take the clearest place above, inside or below a box. In a crowd there may be none."""
        left, top, right, bottom = map(round, box)
        height, width = ink.shape
        rows, columns = (top - height, top, bottom), (left - self._step, right + self._step - width)
        for allowed, row, column in product(range(may_cover + 1), rows, columns):
            y, x = max(min(row, self._height - height), 0), max(min(column, self._width - width), 0)
            cells = self.cells(x, y, x + width, y + height)
            if cells.max(initial=FREE) <= allowed:
                cells.fill(TAG)
                return np.s_[y : y + height, x : x + width]
        return None


@lru_cache(256)
def _shades(colour: Colour) -> Pixels:
    return np.linspace(colour, text_colour(colour), 256).astype(np.uint8)


def class_colour(class_id: int) -> Colour:
    """Return a class's colour as BGR. The golden angle keeps neighbours apart."""
    lightness = LIGHTNESSES[class_id % len(LIGHTNESSES)]
    red, green, blue = colorsys.hls_to_rgb(class_id * 137.5 / 360 % 1, lightness, 0.9)
    return round(255 * blue), round(255 * green), round(255 * red)


def text_colour(background: Colour) -> Colour:
    """Return black or white, whichever is easier to read."""
    blue, green, red = ((channel / 255) ** 2.2 for channel in background)
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return (0, 0, 0) if luminance > 0.22 else (255, 255, 255)
