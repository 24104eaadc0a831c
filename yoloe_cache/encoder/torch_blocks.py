"""A text tower's blocks on a torch device."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from yoloe_cache.encoder.tower import NORM_EPSILON, Floats, TextTower
from yoloe_cache.runtimes.precision import full_precision

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class TorchBlocks:
    def __init__(self, tower: TextTower, device: str) -> None:
        self._device = torch.device(device)
        self._heads, self._activation = tower.heads, _ACTIVATIONS[tower.activation]
        self._blocks = [
            {name: torch.from_numpy(weight).to(self._device) for name, weight in block.items()}
            for block in tower.blocks()
        ]

    @torch.inference_mode()
    def __call__(self, nodes: Floats, ancestors: NDArray[np.bool_], ends: list[int]) -> Floats:
        x = torch.from_numpy(nodes).to(self._device)
        mask = torch.from_numpy(ancestors).to(self._device)
        with full_precision(self._device.type, ["matmul"]):
            for block in self._blocks:
                x = self._block(block, x, mask, ends if block is self._blocks[-1] else slice(None))
        return x.cpu().numpy()

    def _block(self, block: Mapping[str, Tensor], x: Tensor, mask: Tensor, rows: list[int] | slice) -> Tensor:
        def linear(x: Tensor, name: str) -> Tensor:
            return F.linear(x, block[name + "weight"], block[name + "bias"])

        def norm(x: Tensor, name: str) -> Tensor:
            return F.layer_norm(x, x.shape[-1:], block[name + "weight"], block[name + "bias"], NORM_EPSILON)

        qkv = linear(norm(x, "ln_1."), "attn.in_proj_")
        query, key, value = qkv.view(1, len(x), 3, self._heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query[:, :, rows], key, value, mask[rows])
        x = x[rows] + linear(attended[0].transpose(0, 1).flatten(1), "attn.out_proj.")
        return x + linear(self._activation(linear(norm(x, "ln_2."), "mlp.c_fc.")), "mlp.c_proj.")
