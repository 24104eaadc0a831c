"""A mask as one polygon, which is all that a YOLO label can hold."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detection.masks import Mask

TOLERANCE = 0.6  # In pixels: enough to straighten the steps of a slanted edge.
MAX_EXACT_CORNERS = 64
MAX_EXACT_THICKNESS = 10  # In pixels. A thinner shape would lose too much to straightening.
MAX_BRIDGE_POINTS = 256

# A pixel's corners, in the direction in which OpenCV walks around a shape.
_CORNERS = np.array([(0, 0), (0, 1), (1, 1), (1, 0)])
# By a step's [down + 1, right + 1]: the corner at which the edge leaves one pixel, and enters the next.
_EXITS = np.array([(0, 3, 3), (0, 0, 2), (1, 1, 2)])
_ENTRIES = np.array([(2, 2, 1), (3, 0, 1), (3, 0, 0)])


def outline(mask: Mask) -> list[float] | None:
    """Return x and y in turn, around the pixels' outer edges. Parts are joined by lines of no width."""
    if mask.is_empty:
        return None
    contours, _ = cv2.findContours(mask.pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    parts = [_simplified(_outer_edge(contour[:, 0])) for contour in contours]
    points, *others = sorted(parts, key=len, reverse=True)
    for part in others:
        step = len(points) // MAX_BRIDGE_POINTS + 1
        distances = np.linalg.norm(points[::step, None] - part[None], axis=2)
        near, entry = np.unravel_index(distances.argmin(), distances.shape)
        loop = np.roll(part, -entry, axis=0)
        points = np.concatenate([points[: near * step + 1], loop, loop[:1], points[near * step :]])
    flat: list[float] = (points + np.array([mask.left, mask.top], float)).ravel().tolist()
    return flat


def filled(polygon: Sequence[float]) -> Mask:
    """Return a polygon's pixels, closely enough to draw them."""
    points = np.reshape(polygon, (-1, 2)).round().astype(np.int32)
    left, top, width, height = cv2.boundingRect(points)
    pixels = np.zeros((height - 1, width - 1), np.uint8)  # The last corners lie after the last pixels.
    if pixels.size:
        cv2.fillPoly(pixels, [points], (1,), offset=(-left, -top))
    return Mask.of(left, top, pixels.view(bool))


def _outer_edge(border: NDArray[Any]) -> NDArray[Any]:
    """Turn a walk through a shape's border pixels into one along their corners, a unit at a time."""
    right, down = (np.roll(border, -1, axis=0) - border + 1).T
    entries = np.roll(_ENTRIES[down, right], 1)
    counts = (_EXITS[down, right] - entries - 1) % 4 + 1
    turns = np.arange(counts.sum()) + np.repeat(entries - counts.cumsum() + counts, counts)
    edge: NDArray[Any] = np.repeat(border, counts, axis=0) + _CORNERS[turns % 4]
    return edge.astype(np.float32)


def _simplified(edge: NDArray[Any]) -> NDArray[Any]:
    """Keep every corner of a plain or thin shape. Others would have too many points for a person to edit."""
    steps = np.roll(edge, -1, axis=0) - edge
    corners: NDArray[Any] = edge[(steps != np.roll(steps, 1, axis=0)).any(1)]
    if len(corners) <= MAX_EXACT_CORNERS or 2 * cv2.contourArea(corners) / len(edge) <= MAX_EXACT_THICKNESS:
        return corners
    return np.asarray(cv2.approxPolyDP(edge + steps / 2, TOLERANCE, closed=True)[:, 0])
