"""The torch runtime, on a CPU or a GPU."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cache_core import make_key
from yoloe_cache.network.backbone import Array, Backbone, Features, Masks, Projection, to_numpy
from yoloe_cache.runtimes.precision import lowered_precision
from yoloe_cache.upstream import Network
from yoloe_cache.upstream.networks import fingerprint_of

GPU_BATCH = 16


class TorchBackbone(Backbone):
    """Takes a network that nothing else changes, with its two halves. On a GPU, features stay there."""

    runtime = "torch"

    def __init__(self, network: Network, pyramid: torch.nn.Module, branches: Any) -> None:
        self._network, self.pyramid, self.branches = network, pyramid, branches
        self.device, self._dtype = next(network.parameters()).device, next(network.parameters()).dtype
        self.on_device, self._process = self.device.type != "cpu", os.getpid()
        self.batch_size = GPU_BATCH if self.on_device else 1
        levels = [
            Projection(*(t.detach().cpu().numpy() for t in projection))
            for projection in self.branches.projections()
        ]
        super().__init__(levels, self.branches.has_masks, self.branches.without_nms)

    @cached_property
    def identity(self) -> str:
        """It is hashed from the very copy that runs, so that no edit of the model can go unnoticed."""
        kinds = " ".join(type(module).__name__ for module in self._network.modules())
        settings = repr((self._dtype == torch.float16, self.without_nms))
        return make_key(fingerprint_of(self._network).weights, kinds, settings)

    @property
    def lowered_precision(self) -> str:
        return lowered_precision(self.device.type)

    def check_process(self) -> None:
        if self.on_device and os.getpid() != self._process:
            raise RuntimeError(
                "A forked process can't use its parent's GPU. Start it with 'spawn', or give device='cpu'."
            )

    @torch.inference_mode()
    def features(self, images: Array) -> list[Features]:
        """Take images, or the tensor that Ultralytics' predictors prepare."""
        self.check_process()
        if isinstance(images, Tensor):
            return self._of_batch(images)
        found: dict[int, Features] = {}
        for shape in {image.shape for image in images}:  # Padding to one shape would change the results.
            places = [place for place, image in enumerate(images) if image.shape == shape]
            batch = self.tensor(np.stack([images[place] for place in places]))
            batch = batch.permute(0, 3, 1, 2).flip(1).to(self._dtype) / 255
            found.update(zip(places, self._of_batch(batch), strict=True))
        return [found[place] for place in range(len(images))]

    def _of_batch(self, images: Tensor) -> list[Features]:
        pyramid = self.pyramid(images)
        levels = [self._array(level) for level in self.branches.levels(pyramid)]
        boxes = to_numpy(self.branches.boxes(pyramid))  # NMS is on the CPU, and one copy serves the batch.
        size = images.shape[2], images.shape[3]
        return [
            Features(
                size, boxes[n], tuple(level[n] for level in levels), None, [x[n : n + 1] for x in pyramid]
            )
            for n in range(len(images))
        ]

    @torch.inference_mode()
    def masks(self, pyramid: Sequence[Any]) -> Masks:
        return Masks(*(self._array(part[0]) for part in self.branches.masks(pyramid)))

    def linear(self, rows: Array, weight: Array, bias: Array | None = None) -> Array:
        return self._array(linear(self.tensor(rows), weight, bias))

    def tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def _array(self, array: Array) -> Array:
        return self.tensor(array) if self.on_device else to_numpy(array)


@torch.inference_mode()
def linear(rows: Array, weight: Array, bias: Array | None = None) -> Array:
    """Compute rows @ weight.T + bias on the device of `rows`."""
    rows = torch.as_tensor(rows)
    weight = torch.as_tensor(weight, device=rows.device)
    bias = None if bias is None else torch.as_tensor(bias, device=rows.device)
    with torch.autocast(rows.device.type, enabled=False):
        if not rows.is_cpu:
            return F.linear(rows, weight, bias)
        # As a convolution, which on some processors is twice as fast as the same matrix product.
        maps = torch.conv2d(rows[None, None].permute(0, 3, 1, 2), weight[:, :, None, None], bias)
        return maps[0, :, 0].T.numpy()
