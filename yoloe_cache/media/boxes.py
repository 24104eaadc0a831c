"""How far boxes overlap. A box is its left, top, right and bottom."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def as_boxes(boxes: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(boxes, np.float64).reshape(-1, 4)


def overlaps(boxes: ArrayLike, others: ArrayLike, are_crowds: bool = False) -> NDArray[np.float64]:
    """Return each pair's IoU. Against crowds, it is the share of the box that lies inside the crowd."""
    first, second = as_boxes(boxes)[:, None], as_boxes(others)[None]
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    own, theirs = ((box[..., 2:] - box[..., :2]).prod(-1) for box in (first, second))
    union = own if are_crowds else own + theirs - shared
    return np.asarray(np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0))
