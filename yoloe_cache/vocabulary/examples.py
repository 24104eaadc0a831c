"""Embeddings of example boxes: from the cache, and from the network only for unseen ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_core import Cache, make_key
from yoloe_cache.media.pictures import Picture, Pixels, UnreadableImageError
from yoloe_cache.vocabulary.prompts import Example, shown

GRID = 8  # The network sees a box on a grid of this many of its input pixels.
OVERHANG = 1  # Labelling tools round outwards.

BoxEmbedder = Callable[[Pixels, NDArray[np.float32]], NDArray[Any]]


def embed_examples(
    examples: Sequence[Example],
    cache: Cache[NDArray[Any]],
    weights: str,
    size: list[int],
    box_embedder: Callable[[list[int]], BoxEmbedder],
) -> NDArray[np.float32]:
    """Return a row for each example. `weights` is the network's digest, and `size` its input's."""
    keys, by_key = [], {}
    for example in examples:  # Images are read one at a time, and again on a miss, to bound memory.
        picture = _read(example)
        _check_boxes(example, picture.shape, size)
        keys.append(make_key("example", weights, picture.digest, example.boxes.tobytes(), repr(size)))
        by_key[keys[-1]] = example, picture.digest

    def compute(missing: list[str]) -> list[NDArray[Any]]:
        embed, vectors = box_embedder(size), []
        for example, digest in map(by_key.__getitem__, missing):
            picture = _read(example)
            if picture.digest != digest:
                raise example.refuse("changed while it was read.")
            vectors.append(embed(picture.pixels, example.boxes))
        return vectors

    return np.stack(cache.get_or_compute_many(keys, compute))


def _read(example: Example) -> Picture:
    try:
        return Picture(Picture(example.image).pixels)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"The example image of {example.label!r}, {example.image}, does not exist."
        ) from error
    except UnreadableImageError as error:
        raise example.refuse(f"can't be used: {error.cause}.") from error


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
