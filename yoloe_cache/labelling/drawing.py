"""Drawing detections on their picture."""

import colorsys
import unicodedata
import warnings
from collections.abc import Iterable

import cv2
import numpy as np

from yoloe_cache.detection.masks import Mask
from yoloe_cache.labelling.labelled import Labelled, rows_of
from yoloe_cache.labelling.lettering import lettering
from yoloe_cache.labelling.outlines import filled
from yoloe_cache.media.pictures import Pixels

MASK_OPACITY = 0.4
MAX_LABEL_LENGTH = 40
MIN_FONT_SIZE = 13
ROWS_AT_ONCE = 256  # A mask may be as large as its photo.

Colour = tuple[int, ...]


def annotated(labelled: Labelled) -> Pixels:
    """Draw the labels on a copy of the picture. A person's labels are shown without a score."""
    canvas = labelled.frame.picture.pixels.copy()
    for mask, class_id in _masks(labelled):
        _tint(canvas, mask, _colour(class_id))
    line = max(round(0.0012 * sum(labelled.size)), 2)
    size = max(round(0.011 * sum(labelled.size)), MIN_FONT_SIZE)
    corrected = labelled.correction
    detections = corrected.detections if corrected else rows_of(labelled.found)
    for one in detections:
        left, top, right, bottom = map(round, one.box)
        cv2.rectangle(canvas, (left, top), (right, bottom), _colour(one.id), line)
    # After all boxes, so that no line crosses a text. The best end up on top.
    for one in reversed(detections):
        left, top, right, _ = map(round, one.box)
        # In a large photo, a small object's tag would hide its neighbours.
        own_size = min(max((right - left) // 6, size // 3, MIN_FONT_SIZE), size)
        track = "" if one.track is None else f"#{one.track} "
        score = "" if corrected and corrected.is_persons(one) else f" {one.confidence:.2f}"
        parts = lettering(track, own_size), _name(one.name, one.id, own_size), lettering(score, own_size)
        ink = np.hstack([part for part in parts if part is not None])
        _tag(canvas, ink, left - (line + 1) // 2, top, _colour(one.id))
    return canvas


def _masks(labelled: Labelled) -> Iterable[tuple[Mask, int]]:
    """Return each mask with its class id."""
    if labelled.correction is None:
        return zip(labelled.found.mask_crops or (), labelled.found.class_ids.tolist(), strict=False)
    return ((filled(one.polygon), one.id) for one in labelled.correction.detections if one.polygon)


def _tint(canvas: Pixels, mask: Mask, colour: Colour) -> None:
    blend = np.hstack([np.eye(3) * (1 - MASK_OPACITY), np.array(colour)[:, None] * MASK_OPACITY])
    for start in range(0, len(mask.rows), ROWS_AT_ONCE):
        band = mask._replace(top=mask.top + start, rows=mask.rows[start : start + ROWS_AT_ONCE])
        if not band.is_empty:
            region = canvas[band.region]
            cv2.copyTo(cv2.transform(region, blend), band.pixels.view(np.uint8), region)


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


def _tag(canvas: Pixels, ink: Pixels, left: int, bottom: int, colour: Colour) -> None:
    """Draw white text on the colour, and move it into the picture if it would stick out."""
    margin = len(ink) // 5
    ink = np.pad(ink, [(0, 0), (margin, margin)])[: canvas.shape[0], : canvas.shape[1]]
    height, width = ink.shape
    x, y = max(min(left, canvas.shape[1] - width), 0), max(min(bottom, len(canvas)) - height, 0)
    shades = np.linspace(colour, 255, 256).astype(np.uint8)
    canvas[y : y + height, x : x + width] = shades.take(ink, 0)


def _colour(class_id: int) -> Colour:
    """Return the review page's colour for an id, as BGR. The golden angle keeps neighbours apart."""
    red, green, blue = colorsys.hls_to_rgb(class_id * 137.5 / 360 % 1, 0.32, 0.85)
    return round(255 * blue), round(255 * green), round(255 * red)
