"""Quicker float32 linear layers on the CPU, for the models that we load ourselves.

torch gives these products to MKL. On AMD's processors it leaves AVX-512 unused, and multiplies a single row
on one thread; on Intel's it shares a few rows badly between threads. The weights stay as they are, so
nothing here can go stale, and outside our own calls a layer computes as stock does.
"""

import platform
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.attention import is_reusing_prefixes


def _is_intel() -> bool:
    try:
        return "GenuineIntel" in Path("/proc/cpuinfo").read_text()
    except OSError:  # Not Linux.
        return "AuthenticAMD" not in platform.processor()


# With AVX2 alone, oneDNN's cost for each call outweighs its gain.
IS_QUICKER = upstream.has_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512"
IS_INTEL = _is_intel()
FEW_ROWS = range(4, 49)  # As in a question behind a cached prefix.

_KINDS = (nn.Linear, Conv1D)


def speed_up_linear_layers(model: nn.Module) -> None:
    # The replicas that `DataParallel` makes for several GPUs would all call the original layer.
    if IS_QUICKER and torch.cuda.device_count() < 2:
        for layer in model.modules():
            if type(layer) in _KINDS and "forward" not in vars(layer):
                layer.forward = _Forward(layer)


def is_quicker_forward(layer: nn.Module, forward: object) -> bool:
    return isinstance(forward, _Forward) and forward._layer() is layer


class _Forward:
    """Replaces one layer's method rather than its class, because quantisers find layers by exact type."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)  # A cycle would keep a dropped model's weights in memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self._layer(),)

    def __call__(self, input: Tensor) -> Any:
        layer: Any = self._layer()
        kind = type(layer)
        if is_reusing_prefixes() and IS_QUICKER and kind in _KINDS and not torch.is_grad_enabled():
            weight, bias = layer.weight, layer.bias
            if _is_plain(input) and _is_plain(weight) and (bias is None or _is_plain(bias)):
                return _product(input, weight.T if kind is Conv1D else weight, bias)
        return kind.forward(layer, input)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (outputs, inputs), threads = weight.shape, torch.get_num_threads()
    count = rows.numel() // inputs
    if outputs % threads or not weight.is_contiguous() or not (count in FEW_ROWS if IS_INTEL else count == 1):
        return (F.linear if IS_INTEL else upstream.onednn_linear)(rows, weight, bias)
    # So few rows are bound by memory, so each thread streams its own part of the weights.
    parts, flat = weight.view(threads, -1, inputs), rows.view(count, inputs).expand(threads, -1, -1)
    product = torch.bmm(flat, parts.mT).transpose(0, 1) if IS_INTEL else torch.bmm(parts, flat.mT)
    product = product.reshape(*rows.shape[:-1], outputs)
    return product if bias is None else product.add_(bias)
