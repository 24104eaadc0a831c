"""Images' features in the cache, under the content of the pixels."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor

from cache_core import Budget, Cache, Codec, Namespace, packing
from cache_core.budget import GB, MB
from yoloe_cache.predict.network import Features, Masks

IMAGES = Namespace("images", default_hot_bytes=512 * MB, default_disk_bytes=8 * GB)


def pixel_digest(image: NDArray[Any] | Tensor) -> str:
    """BLAKE3, because SHA-256 would be a large part of a hit."""
    pixels = np.ascontiguousarray(image.float().cpu() if isinstance(image, Tensor) else image)
    digest = blake3(f"{pixels.shape} {pixels.dtype.str}\0".encode())
    digest.update(pixels.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _tensors(features: Features) -> list[Tensor]:
    return [features.boxes, *features.levels, *(features.masks or ())]


def _features(size: tuple[int, int], levels: int, tensors: list[Tensor]) -> Features:
    masks = tensors[1 + levels :]
    return Features(size, tensors[0], tuple(tensors[1 : 1 + levels]), Masks(*masks) if masks else None)


def on_device(features: Features, device: torch.device) -> Features:
    if features.boxes.device == device:
        return features
    return _features(features.size, len(features.levels), [t.to(device) for t in _tensors(features)])


class FeaturesCodec(Codec[Features]):
    """In float32: float16 would move logits by 0.03."""

    latest_size = 0

    def encode(self, value: Features) -> bytes:
        notes = {"size": value.size, "levels": len(value.levels)}
        return packing.pack([tensor.cpu().numpy() for tensor in _tensors(value)], notes)

    def decode(self, data: memoryview) -> Features:
        arrays, notes = packing.unpack(data)
        return _features(tuple(notes["size"]), notes["levels"], [torch.from_numpy(a) for a in arrays])

    def size(self, value: Features) -> int:
        self.latest_size = size = sum(tensor.nbytes for tensor in _tensors(value))
        return size

    def snapshot(self, value: Features) -> Features:
        # A view would keep its whole batch alive.
        own = [t if t.nbytes == t.untyped_storage().nbytes() else t.clone() for t in _tensors(value)]
        return _features(value.size, len(value.levels), own)


class ImageCache(Cache[Features]):
    def __init__(self, location: str, budget: Budget | None) -> None:
        self._features_codec = FeaturesCodec()
        super().__init__(IMAGES, self._features_codec, location, budget=budget, write_behind=True)
        self._arguments = location, budget

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def warn_unless_it_holds(self, count: int) -> None:
        """Judging by the latest image."""
        if (needed := count * self._features_codec.latest_size) > (capacity := self.capacity):
            warnings.warn(
                f"These images need about {needed / MB:,.0f} MB, and the image cache's budget is "
                f"{capacity / MB:,.0f} MB, so a second pass will get no hits. Raise the budget.",
                stacklevel=2,
            )
