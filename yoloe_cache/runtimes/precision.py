"""Keeping a caller's trade of precision for speed out of results that serve other processes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from cache_core.forks import ForkSafeRLock

COARSE_MODES = ("tf32", "bf16")
ONEDNN_VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")

_backends: Any = torch.backends
# Each has an `fp32_precision`. Only that of cuDNN's convolutions is coarse by default.
_OPERATIONS = {
    "cpu": {"conv": _backends.mkldnn.conv, "matmul": _backends.mkldnn.matmul},
    "cuda": {"conv": _backends.cudnn.conv, "matmul": _backends.cuda.matmul},
}
_lock = ForkSafeRLock()  # The settings belong to the whole process.


def lowered_precision(device_type: str) -> str:
    """Describe how this thread rounds float32 work on that device. It is empty at full precision."""
    with _lock:  # Not while another thread has the settings raised for a moment.
        parts = [f"{name} {mode}" for name, mode in _coarse_modes(device_type).items()]
    if torch.is_autocast_enabled(device_type):
        parts.append(f"autocast {torch.get_autocast_dtype(device_type)}")
    if device_type == "cpu":
        modes = (os.environ.get(name, "").lower() for name in ONEDNN_VARIABLES)
        parts += [f"onednn {mode}" for mode in modes if mode not in ("", "strict")]
    is_exact = device_type in _OPERATIONS and not parts  # We don't know how other devices round.
    return "" if is_exact else ", ".join([device_type, *parts])


@contextmanager
def full_precision(
    device_type: str = "cpu", operations: Sequence[str] = ("conv", "matmul")
) -> Iterator[None]:
    """Compute in true float32 within the block, whatever autocast, TF32 or bfloat16 the caller has set."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device_type, enabled=False))
        with _lock:
            for name, mode in _coarse_modes(device_type).items():
                if name in operations:
                    stack.enter_context(_lock)  # Other threads wait only if a setting had to change.
                    stack.callback(setattr, _OPERATIONS[device_type][name], "fp32_precision", mode)
                    _OPERATIONS[device_type][name].fp32_precision = "ieee"
        yield


def _coarse_modes(device_type: str) -> dict[str, str]:
    modes = {name: operation.fp32_precision for name, operation in _OPERATIONS.get(device_type, {}).items()}
    return {name: mode for name, mode in modes.items() if mode in COARSE_MODES}
