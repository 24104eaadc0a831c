"""A YOLOE network, cut just before the classes come in. Nothing here changes it, so threads can share it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.autobackend import AutoBackend
from ultralytics.nn.modules.block import Proto26
from ultralytics.utils.tal import make_anchors
from ultralytics.utils.torch_utils import attempt_compile, select_device

from yoloe_cache.upstream import Network, keeping_thread_count
from yoloe_cache.upstream.networks import head_of


def chosen_device(device: str | int | None) -> torch.device:
    with keeping_thread_count():
        return torch.device(select_device(device, verbose=False))


def inference_copy(network: Network, device: str | int | None, without_nms: bool) -> Network:
    """Copy the network as a predictor does: fused, with one branch left, and on the device."""
    backend = AutoBackend(deepcopy(network), chosen_device(device), verbose=False, end2end=without_nms)
    return backend.model.eval()


class Pyramid(nn.Module):
    """Images to feature maps: the backbone and the neck."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.layers: Any = network.model[:-1]
        self._kept, self._results = set(network.save), head_of(network).f

    def forward(self, x: Any) -> list[Tensor]:
        outputs: list[Any] = []
        for layer in self.layers:
            if isinstance(layer.f, list):
                x = [x if i == -1 else outputs[i] for i in layer.f]
            elif layer.f != -1:
                x = outputs[layer.f]
            x = layer(x)
            outputs.append(x if layer.i in self._kept else None)
        return [x if i == -1 else outputs[i] for i in self._results]

    def compiled(self, mode: bool | str) -> nn.Module:
        module: nn.Module = attempt_compile(self, next(self.parameters()).device, mode=mode)
        return module


class Branches(nn.Module):
    """The head of a fused network. Outputs are float32, with an anchor a row."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.head: Any = head_of(network)
        self.without_nms = bool(self.head.end2end)
        self._branch = self.head.one2one if self.without_nms else self.head.one2many
        self.has_masks = self._branch.get("mask_head") is not None

    def boxes(self, pyramid: Sequence[Tensor]) -> Tensor:
        """Return (images, anchors, 4): left, top, right and bottom."""
        pairs = zip(self._branch["box_head"], pyramid, strict=True)
        sides = self.head.dfl(torch.cat([branch(x).flatten(2) for branch, x in pairs], 2))
        points, strides = (part.transpose(0, 1) for part in make_anchors(pyramid, self.head.stride, 0.5))
        boxes: Tensor = (self.head.decode_bboxes(sides, points[None]) * strides).transpose(1, 2).float()
        if self.without_nms:
            return boxes.contiguous()
        centres, sizes = boxes.split(2, 2)
        return torch.cat([centres - sizes / 2, centres + sizes / 2], 2)

    def levels(self, pyramid: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self._branch["cls_head"], pyramid, strict=True)
        return [_by_anchor(layers[1](layers[0](x))) for layers, x in pairs]

    def masks(self, pyramid: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the coefficients, and the prototypes with their channels last."""
        pairs = zip(self._branch["mask_head"], pyramid, strict=True)
        coefficients = torch.cat([_by_anchor(branch(x)) for branch, x in pairs], 1)
        prototypes = self.head.proto(list(pyramid) if isinstance(self.head.proto, Proto26) else pyramid[0])
        return coefficients, prototypes.permute(0, 2, 3, 1).float().contiguous()

    def projections(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Fold each level's last convolution, batch norm and contrastive head, as in `Projection`."""
        folded = []
        for (_, _, conv), contrast in zip(
            self._branch["cls_head"], self._branch["contrastive_head"], strict=True
        ):
            norm, scale = contrast.norm, contrast.logit_scale.float().exp()
            gain = scale * norm.weight.float() / (norm.running_var.float() + norm.eps).sqrt()
            bias = (conv.bias.float() - norm.running_mean) * gain + scale * norm.bias
            folded.append(
                ((conv.weight.flatten(1) * gain[:, None]).T.contiguous(), bias, contrast.bias.float())
            )
        return folded


def _by_anchor(maps: Tensor) -> Tensor:
    """Give each anchor a row. Maps that have their channels last, as on x86, aren't copied."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2).float().contiguous()
