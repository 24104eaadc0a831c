"""Example boxes for OWL, whose patches' vectors share one space with its texts. Needs no torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.families import Family
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.media.pictures import Pixels
from yoloe_cache.network.backbone import Backbone, to_numpy
from yoloe_cache.network.resizing import RESIZINGS
from yoloe_cache.vocabulary.examples import BoxEmbedder
from yoloe_cache.vocabulary.vocabulary import unit_rows

NEARLY_BEST = 0.8  # Of the best overlap with an example's box, as in the OWL-ViT paper.


def patch_embedder(backbone: Backbone, family: Family, size: list[int]) -> BoxEmbedder:
    resizing = RESIZINGS[family.resizing]

    def embed(pixels: Pixels, boxes: NDArray[np.float32]) -> NDArray[Any]:
        (features,) = backbone.features(resizing.fit(pixels, size, 1)[None])
        found = resizing.boxes_in_image(to_numpy(features.boxes), features.size, pixels.shape[:2])
        vectors = unit_rows(to_numpy(features.levels[0])[:, :-1])
        background, shared = vectors.mean(0), overlaps(boxes, found)
        # Of the patches that find the box, the one least like the background is the object's own.
        is_near = shared >= NEARLY_BEST * shared.max(1, keepdims=True)
        chosen = np.where(is_near, vectors @ background, np.inf).argmin(1)
        # Patches are far more alike than a patch and a text are, so what they all share has to go.
        return np.asarray(unit_rows(vectors[chosen].mean(0, keepdims=True) - background)[0])

    return embed
