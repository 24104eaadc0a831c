"""Runs of torch tensors as bytes. A run has a tensor for each group of a `Layout`."""

import torch

from cache_core import packing
from text_cache.local.runs import Run
from text_cache.local.storage import RunCodec


class TensorCodec(RunCodec):
    engine = ""  # Stored KV of transformers has no name in its namespace.

    def __init__(self, device: torch.device) -> None:
        self.device = device  # Where runs from a store are kept. A run serves a model on any device.

    def encode(self, value: Run) -> bytes:
        # As bytes, because numpy has no bfloat16.
        arrays = [tensor.cpu().view(torch.uint8).numpy() for tensor in value.tensors]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in value.tensors]
        return packing.pack([value.tokens, *arrays], dtypes)

    def decode(self, data: memoryview) -> Run:
        (tokens, *arrays), dtypes = packing.unpack(data)
        tensors = (torch.from_numpy(a).view(getattr(torch, d)) for a, d in zip(arrays, dtypes, strict=True))
        if self.device.type == "cuda":  # Copies from other memory go through the driver's one buffer.
            tensors = (tensor.pin_memory() for tensor in tensors)
        return Run(tokens.copy(), tuple(tensor.to(self.device) for tensor in tensors))
