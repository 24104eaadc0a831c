"""Masks on the CPU. Ultralytics scales each to the whole image and then crops; this scales only the box."""

import cv2
import numpy as np
import torch
from torch import Tensor

MASKS_AT_ONCE = 64


def masks_in_boxes(
    prototypes: Tensor, coefficients: Tensor, boxes: Tensor, size: tuple[int, int]
) -> tuple[Tensor, list[bool]]:
    """uint8 masks of `size`, a whole multiple of the prototypes', and whether each has any pixel."""
    height, width, _ = prototypes.shape
    scale = size[0] // height
    masks = np.zeros((len(boxes), *size), np.uint8)
    has_pixels = [False] * len(boxes)
    corners = np.ceil(boxes.numpy()).clip(0, size[::-1] * 2).astype(int).tolist()
    parts = ((part @ prototypes.flatten(0, 1).T).float() for part in coefficients.split(MASKS_AT_ONCE))
    coarse_masks = (mask for part in parts for mask in part.view(-1, height, width).numpy())
    for index, (coarse, (left, top, right, bottom)) in enumerate(zip(coarse_masks, corners, strict=True)):
        if left >= right or top >= bottom:
            continue
        # With a margin of one cell, interpolation sees the same neighbours as in the whole mask.
        x, y = max(left // scale - 1, 0), max(top // scale - 1, 0)
        fine = cv2.resize(coarse[y : bottom // scale + 2, x : right // scale + 2], None, fx=scale, fy=scale)
        inside = fine[top - y * scale : bottom - y * scale, left - x * scale : right - x * scale]
        mask = np.greater(inside, 0, out=masks[index, top:bottom, left:right].view(bool))
        has_pixels[index] = bool(mask.any())
    return torch.from_numpy(masks), has_pixels
