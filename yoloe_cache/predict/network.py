"""A YOLOE network, cut just before the classes come in.

Class scores are linear in the embedding: the last convolution, the batch norm and the contrastive head fold
into one small matrix for each level. Nothing here changes the network, so threads can share it.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from yoloe_cache import upstream
from yoloe_cache.vocabulary import Vocabulary


class Masks(NamedTuple):
    coefficients: Tensor  # (anchors, prototypes)
    prototypes: Tensor  # (height / 4, width / 4, prototypes)


class Features(NamedTuple):
    """All that the network computes from one image alone, in float32."""

    size: tuple[int, int]  # The network's input: height and width.
    boxes: Tensor  # (anchors, 4): left, top, right and bottom.
    levels: tuple[Tensor, ...]  # (the level's anchors, channels)
    masks: Masks | None


class Classifier(NamedTuple):
    """Turns one level's features into logits."""

    weight: Tensor  # (prompts, channels)
    bias: Tensor


class SplitNetwork:
    def __init__(self, network: upstream.Network, compile_mode: bool | str) -> None:
        self._parts = upstream.Parts(network, compile_mode)
        self._anchors = lru_cache(16)(self._parts.anchors)
        self._projections = [(w.T.contiguous(), b, c) for w, b, c in self._parts.projections()]
        self._latest: tuple[Vocabulary, list[Classifier]] | None = None

    def pyramid(self, images: Tensor) -> list[Tensor]:
        """The backbone and the neck."""
        return list(self._parts.pyramid(images))

    def features(self, pyramid: list[Tensor], size: tuple[int, int]) -> list[Features]:
        """Without masks, which are not worth computing for an image in which nothing is found."""
        parts = self._parts
        sides = torch.cat(
            [branch(x).flatten(2) for branch, x in zip(parts.box_branches, pyramid, strict=True)], 2
        )
        boxes = parts.corners(sides, self._anchors(tuple(x.shape[2:] for x in pyramid)))
        levels = [_by_anchor(branch(x)) for branch, x in zip(parts.class_branches, pyramid, strict=True)]
        return [Features(size, one, tuple(rest), None) for one, *rest in zip(boxes, *levels, strict=True)]

    def with_masks(self, features: list[Features], pyramid: list[Tensor]) -> list[Features]:
        if self._parts.mask_branches is None:
            return features
        pairs = zip(self._parts.mask_branches, pyramid, strict=True)
        coefficients = torch.cat([_by_anchor(branch(x)) for branch, x in pairs], 1)
        prototypes = self._parts.prototypes(pyramid).permute(0, 2, 3, 1).float().contiguous()
        triples = zip(features, coefficients, prototypes, strict=True)
        return [one._replace(masks=Masks(*masks)) for one, *masks in triples]

    def classifiers(self, vocabulary: Vocabulary) -> list[Classifier]:
        if (latest := self._latest) and latest[0] is vocabulary:
            return latest[1]
        with torch.autocast(self._projections[0][0].device.type, enabled=False):
            embeddings = F.normalize(vocabulary.embeddings[0].to(self._projections[0][0]), dim=-1)
            folded = [
                Classifier(linear(embeddings, weight).contiguous(), embeddings @ bias + offset)
                for weight, bias, offset in self._projections
            ]
        self._latest = vocabulary, folded
        return folded


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. On the CPU as a convolution, which on some is twice as fast as the same matrix product."""
    if not rows.is_cpu:
        return F.linear(rows, weight, bias)
    return torch.conv2d(rows[None, None].permute(0, 3, 1, 2), weight[:, :, None, None], bias)[0, :, 0].T


def _by_anchor(maps: Tensor) -> Tensor:
    """(images, anchors, channels). With channels last, as on x86, nothing is copied."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2).float().contiguous()
