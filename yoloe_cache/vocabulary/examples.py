"""Embeddings of example boxes and crops: from the cache, and from the network only for unseen ones."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cache_core import Cache, make_key
from yoloe_cache.media.letterbox import PADDING
from yoloe_cache.media.pictures import Picture, Pixels, UnreadableImageError
from yoloe_cache.vocabulary.prompts import Example, shown
from yoloe_cache.vocabulary.vocabulary import unit_rows

GRID = 8  # The network sees a box on a grid of this many of its input pixels.
OVERHANG = 1  # Labelling tools round outwards.
CROP_SHARES = (0.2, 0.3, 0.45)  # Of the input, the sizes at which a crop is shown to the network.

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
        _check(example, picture.shape, size)
        boxes = f"crop at {CROP_SHARES}" if example.boxes is None else example.boxes.tobytes()
        keys.append(make_key("example", weights, picture.digest, boxes, repr(size)))
        by_key[keys[-1]] = example, picture.digest

    def compute(missing: list[str]) -> list[NDArray[Any]]:
        embed, vectors = box_embedder(size), []
        for example, digest in map(by_key.__getitem__, missing):
            picture = _read(example)
            if picture.digest != digest:
                raise example.refuse("changed while it was read.")
            if example.boxes is None:
                vectors.append(_embed_crop(embed, picture.pixels, size))
            else:
                vectors.append(embed(picture.pixels, example.boxes))
        return vectors

    return np.stack(cache.get_or_compute_many(keys, compute))


def _embed_crop(embed: BoxEmbedder, crop: Pixels, size: list[int]) -> NDArray[np.float32]:
    """Average a crop's embeddings at the sizes that objects have in scenes.

    Scaled to fill the input, as any other picture is, it would be unlike all that the network was trained on.
    """
    vectors = [embed(*_on_canvas(crop, size, share)) for share in CROP_SHARES]
    vector: NDArray[np.float32] = unit_rows(np.mean(vectors, 0, keepdims=True))[0]
    return vector


def _on_canvas(crop: Pixels, size: list[int], share: float) -> tuple[Pixels, NDArray[np.float32]]:
    """Return a grey input with the crop in its middle, and the box around the crop."""
    gain = share * min(size[0] / crop.shape[0], size[1] / crop.shape[1])
    height, width = (max(round(side * gain), 1) for side in crop.shape[:2])
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    canvas = np.full((*size, 3), PADDING, np.uint8)
    method = cv2.INTER_AREA if gain < 1 else cv2.INTER_LINEAR
    canvas[top : top + height, left : left + width] = cv2.resize(crop, (width, height), interpolation=method)
    middle = np.array([left + width / 2, top + height / 2])
    half = np.maximum([width, height], GRID) / 2  # A thinner box could miss every cell of the grid.
    return canvas, np.array([[*(middle - half), *(middle + half)]], np.float32)


def _read(example: Example) -> Picture:
    try:
        return Picture(Picture(example.image).pixels)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"The example image of {example.label!r}, {example.image}, does not exist."
        ) from error
    except IsADirectoryError as error:
        raise example.refuse("can't be used: it is a folder.") from error
    except UnreadableImageError as error:
        raise example.refuse(f"can't be used: {error.cause}.") from error


def _check(example: Example, shape: tuple[int, ...], size: list[int]) -> None:
    height, width = shape[:2]
    if example.boxes is None:
        if min(height, width) < GRID:
            raise example.refuse(f"is too small: it has {width} x {height} pixels, and a side needs {GRID}.")
        return
    least = GRID / min(size[0] / height, size[1] / width)
    for box in example.boxes:
        if box.min() < -OVERHANG or box[2] > width + OVERHANG or box[3] > height + OVERHANG:
            raise example.refuse(f"has the box {shown(box)}, outside the image of {width} x {height} pixels.")
        if min(box[2:] - box[:2]) < least:
            raise example.refuse(
                f"has the box {shown(box)}, which is too small: at imgsz {max(size)}, each side needs "
                f"{np.ceil(least):g} pixels. Give a crop of the thing with no box, or raise imgsz."
            )
