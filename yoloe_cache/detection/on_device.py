"""The steps that a GPU takes in its own way. Each waits for the device once, to copy its result back."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yoloe_cache.network.backbone import to_numpy


def row_peaks(blocks: Iterable[Tensor]) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """Return each row's greatest value and its column. In float32, columns are exact up to 16 million."""
    values, columns = zip(*(block.max(1) for block in blocks), strict=True)
    peaks = to_numpy(torch.stack([torch.cat(values), torch.cat(columns).float()]))
    return peaks[0], peaks[1].astype(np.intp)


def scaled_crops(
    logits: Tensor, down: NDArray[np.float32], across: NDArray[np.float32], corners: list[list[int]]
) -> list[NDArray[np.bool_]]:
    """Scale masks' logits, (cells, masks), inside their boxes. The two scalings are (pixels, cells)."""
    rows, columns = (torch.as_tensor(scaling, device=logits.device) for scaling in (down, across))
    planes = logits.T.reshape(-1, down.shape[1], across.shape[1]).contiguous()
    with torch.autocast(logits.device.type, enabled=False):
        crops = [
            rows[top:bottom] @ plane @ columns[left:right].T > 0
            for plane, (left, top, right, bottom) in zip(planes, corners, strict=True)
        ]
    pixels = to_numpy(torch.cat([crop.flatten() for crop in crops]))
    parts = np.split(pixels, np.cumsum([crop.numel() for crop in crops[:-1]], dtype=np.intp))
    return [part.reshape(crop.shape) for part, crop in zip(parts, crops, strict=True)]
