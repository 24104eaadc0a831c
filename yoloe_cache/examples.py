"""Embeddings of example boxes: from the cache, and from the network only for unseen ones."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_core import Cache, make_key
from cache_core.files import user_path
from yoloe_cache import upstream
from yoloe_cache.checkpoints import fingerprint_of
from yoloe_cache.predict.image_cache import pixel_digest
from yoloe_cache.prompts import Example, shown

GRID = 8  # The network sees a box on a grid of this many of its input pixels.
OVERHANG = 1  # Labelling tools round outwards.


def embed_examples(
    network: upstream.Network, cache: Cache[NDArray[Any]], examples: Sequence[Example], imgsz: Any
) -> Tensor:
    """One row for each example."""
    # As they are now, or an edited or cast model would leave its vectors to the checkpoint it came from.
    weights = fingerprint_of(network).weights
    size = upstream.input_size(network, imgsz)
    keys, by_key = [], {}
    for example in examples:  # Images are read one at a time, and again on a miss, to bound memory.
        image = _read(example)
        _check_boxes(example, image.shape, size)
        digest = pixel_digest(image)
        keys.append(make_key("example", weights, digest, example.boxes.tobytes(), repr(size)))
        by_key[keys[-1]] = example, digest

    def compute(missing: list[str]) -> list[NDArray[Any]]:
        embed, vectors = upstream.box_embedder(network, size), []
        for example, digest in map(by_key.__getitem__, missing):
            image = _read(example)
            if pixel_digest(image) != digest:
                raise example.refuse("changed while it was read.")
            vectors.append(embed(image, example.boxes))
        return vectors

    return torch.from_numpy(np.stack(cache.get_or_compute_many(keys, compute)))


def _read(example: Example) -> NDArray[Any]:
    if not isinstance(example.image, str | os.PathLike):
        return upstream.as_pixels(example.image)
    path = user_path(example.image)
    if not path.is_file():
        raise FileNotFoundError(f"The example image of {example.label!r}, {path}, does not exist.")
    image: NDArray[Any] | None = upstream.imread(path)
    if image is None:
        raise example.refuse("can't be used: the file is damaged or is not an image.")
    return image


def _check_boxes(example: Example, shape: tuple[int, ...], size: list[int]) -> None:
    height, width = shape[:2]
    least = GRID / min(size[0] / height, size[1] / width)
    for box in example.boxes:
        if box.min() < -OVERHANG or box[2] > width + OVERHANG or box[3] > height + OVERHANG:
            raise example.refuse(f"has the box {shown(box)}, outside the image of {width} x {height} pixels.")
        if min(box[2:] - box[:2]) < least:
            raise example.refuse(
                f"has the box {shown(box)}, which is too small: at imgsz {max(size)}, each side needs "
                f"{np.ceil(least):g} pixels. Crop the image, or raise imgsz."
            )
