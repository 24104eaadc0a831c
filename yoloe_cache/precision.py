"""Keeping a caller's trade of precision for speed out of results that serve other processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cache_core.forks import ForkSafeRLock

COARSE_MODES = ("tf32", "bf16")
_lock = ForkSafeRLock()  # The setting belongs to the whole process.


@contextmanager
def full_cpu_precision() -> Iterator[None]:
    """With AMX, `set_float32_matmul_precision("medium")` rounds a product's factors to bfloat16."""
    backends: Any = torch.backends
    matmul = backends.mkldnn.matmul
    with _lock, torch.autocast("cpu", enabled=False):
        if (mode := matmul.fp32_precision) in COARSE_MODES:
            matmul.fp32_precision = "ieee"
        try:
            yield
        finally:
            if mode in COARSE_MODES:
                matmul.fp32_precision = mode
