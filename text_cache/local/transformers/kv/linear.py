"""Quicker float32 linear layers on the CPU, for the models that we load ourselves.

torch gives these products to MKL. It shares a few rows badly between threads, and on AMD's processors it
leaves AVX-512 unused and multiplies a single row on one thread. The weights stay as they are, so nothing
here can go stale, and outside our own calls a layer computes as stock does.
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


_CAPABILITY = torch.backends.cpu.get_cpu_capability()
IS_INTEL = _is_intel()
HAS_AVX512 = _CAPABILITY == "AVX512" and upstream.has_onednn()
IS_QUICKER = HAS_AVX512 or (_CAPABILITY == "AVX2" and not IS_INTEL and torch.backends.mkl.is_available())
FEW_ROWS = range(4, 49)  # As in a question behind a cached prefix.
# With AVX2 alone, oneDNN's cost for each call outweighs its gain, but blocks of weights pay for more rows.
AVX2_ROWS, AVX2_BLOCK_OUTPUTS = range(1, 161), (96, 64)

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
    blocks, suits_onednn = _blocks(count, outputs, threads), HAS_AVX512 and not IS_INTEL
    if not blocks or not weight.is_contiguous():
        return (upstream.onednn_linear if suits_onednn else F.linear)(rows, weight, bias)
    # So few rows are bound by memory, so each thread streams its own part of the weights.
    parts, flat = weight.view(blocks, -1, inputs), rows.view(count, inputs).expand(blocks, -1, -1)
    product = torch.bmm(parts, flat.mT) if suits_onednn else torch.bmm(flat, parts.mT).transpose(0, 1)
    product = product.reshape(*rows.shape[:-1], outputs)
    return product if bias is None else product.add_(bias)


def _blocks(rows: int, outputs: int, threads: int) -> int:
    """Return how many equal blocks to cut the weights into, or 0 if one product is quicker."""
    if HAS_AVX512:
        are_few = rows in FEW_ROWS if IS_INTEL else rows == 1
        return threads if are_few and not outputs % threads else 0
    if threads == 1 or rows not in AVX2_ROWS:
        return 0
    return next((outputs // size for size in AVX2_BLOCK_OUTPUTS if not outputs % (size * threads)), 0)
