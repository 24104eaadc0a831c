"""A mask as one polygon, which is all that a YOLO label can hold."""

import cv2
import numpy as np

from yoloe_cache.masks import Mask

TOLERANCE = 0.7  # In pixels: enough to straighten the steps of a slanted edge.
MAX_BRIDGE_POINTS = 256


def outline(mask: Mask) -> list[float] | None:
    """x and y in turn, or None for a mask of a pixel or two. Its parts are joined by lines of no width."""
    if mask.is_empty:
        return None
    contours, _ = cv2.findContours(mask.pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    parts = [cv2.approxPolyDP(contour, TOLERANCE, closed=True)[:, 0] for contour in contours]
    points, *others = sorted(parts, key=len, reverse=True)
    for part in others:
        step = len(points) // MAX_BRIDGE_POINTS + 1
        distances = np.linalg.norm(points[::step, None] - part[None], axis=2)
        near, entry = np.unravel_index(distances.argmin(), distances.shape)
        loop = np.roll(part, -entry, axis=0)
        points = np.concatenate([points[: near * step + 1], loop, loop[:1], points[near * step :]])
    flat: list[float] = (points + np.array([mask.left, mask.top], float)).ravel().tolist()
    return flat if len(points) >= 3 else None
