"""An opened model of either family, on one runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_core import make_key
from yoloe_cache.media.letterbox import Size
from yoloe_cache.media.pictures import Pixels
from yoloe_cache.network.backbone import Array, Backbone, Features, to_numpy
from yoloe_cache.network.package import Package
from yoloe_cache.network.resizing import RESIZINGS
from yoloe_cache.vocabulary.embedder import PromptHead
from yoloe_cache.vocabulary.vocabulary import Vocabulary

BATCH_SIZE_PIXELS = 640 * 640  # The input that a backbone's `batch_size` is meant for.


@dataclass(frozen=True)
class Model:
    path: Path  # A checkpoint, or an exported folder.
    backbone: Backbone
    head: PromptHead
    classes: Vocabulary | None  # Those that were saved with it.
    package: Package | None = None

    @property
    def features_key(self) -> str:
        """Models whose image features are alike have the same key, whatever their files or masks."""
        return make_key(self.head.fingerprint.detector, str(self.backbone.without_nms))

    def batch_size(self, size: Sequence[int]) -> int:
        """Return how many inputs of that size go together. Larger ones take no more memory in all."""
        return max(
            self.backbone.batch_size * BATCH_SIZE_PIXELS // max(size[0] * size[1], BATCH_SIZE_PIXELS), 1
        )

    def resized(self, pixels: Pixels, size: Sequence[int]) -> NDArray[Any]:
        return RESIZINGS[self.head.family.resizing].fit(pixels, size, self.head.stride)

    def boxes(self, features: Features, shape: Size, anchors: Array = slice(None)) -> NDArray[np.float32]:
        """Return those anchors' boxes, in pixels of the image of that shape."""
        boxes = to_numpy(features.boxes[anchors])
        return RESIZINGS[self.head.family.resizing].boxes_in_image(boxes, features.size, shape)
