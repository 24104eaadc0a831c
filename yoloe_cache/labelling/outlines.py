"""A mask as one polygon, which is all that a YOLO label can hold."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloe_cache.masks import Mask

TOLERANCE = 0.7  # In pixels: enough to straighten the steps of a slanted edge.
MAX_BRIDGE_POINTS = 256


def outline(mask: Mask) -> NDArray[Any]:
    """(points, 2), in pixels of the image. Separate parts are joined by lines of no width."""
    if mask.is_empty:
        return np.empty((0, 2))
    contours, _ = cv2.findContours(mask.pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    parts = [cv2.approxPolyDP(contour, TOLERANCE, closed=True)[:, 0] for contour in contours]
    points, *others = sorted(parts, key=len, reverse=True)
    for part in others:
        step = len(points) // MAX_BRIDGE_POINTS + 1
        distances = np.linalg.norm(points[::step, None] - part[None], axis=2)
        near, entry = np.unravel_index(distances.argmin(), distances.shape)
        loop = np.roll(part, -entry, axis=0)
        points = np.concatenate([points[: near * step + 1], loop, loop[:1], points[near * step :]])
    return np.asarray(points + np.array([mask.left, mask.top]), np.float32)
