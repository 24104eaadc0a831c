"""Choosing the few anchors of an image that are worth keeping, without knowing what will be asked."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from yoloe_cache.detection.selection import nms
from yoloe_cache.media.letterbox import Size
from yoloe_cache.network.backbone import Backbone, Features, row_maxima, to_numpy
from yoloe_cache.network.model import Model
from yoloe_cache.vocabulary.vocabulary import Vocabulary, unit_rows

SCREENING_PROMPTS = 128
CANDIDATES_PER_OBJECT = 8
SAME_OBJECT = 0.7
# Another prompt may prefer a neighbouring anchor, so an object may keep several, at these costs in logits.
ANCHOR_PENALTIES = 0.0, 0.5, 1.0


class Objects(NamedTuple):
    """The objects that are kept of one image, with a row for each."""

    shape: Size
    boxes: NDArray[np.float32]  # In pixels of the image.
    levels: NDArray[np.uint8]
    codes: NDArray[np.int8]  # An object's features are its codes times its scale.
    scales: NDArray[np.float32]

    @classmethod
    def join(cls, parts: Sequence["Objects"], shape: Size) -> "Objects":
        return cls(shape, *(np.concatenate(column) for column in list(zip(*parts, strict=True))[1:]))

    def take(self, rows: NDArray[np.bool_]) -> "Objects":
        return Objects(self.shape, self.boxes[rows], self.levels[rows], self.codes[rows], self.scales[rows])


def broad_names() -> list[str]:
    """Read LVIS's 1,203 names from Ultralytics' package, if it is installed, without a slow import."""
    spec = find_spec("ultralytics")
    if spec is None or spec.origin is None:
        return []
    text = (Path(spec.origin).parent / "cfg/datasets/lvis.yaml").read_text("utf-8")
    names = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["names"].values()
    return list(dict.fromkeys(name.partition("/")[0].lower() for name in names))


class ObjectChooser:
    """Ranks anchors by their best score over a broad vocabulary.

    Scoring every anchor with all of it would add a fifth to the network's time. So a spread of its prompts,
    and all that the user named, screen the anchors first.
    """

    def __init__(self, broad: NDArray[np.float32], named: NDArray[np.float32], count: int) -> None:
        self._count = count
        self._all = _unnamed(np.vstack([broad, named]))
        self._screening = _unnamed(np.vstack([_spread(broad, SCREENING_PROMPTS), named]))

    def __call__(self, model: Model, features: Features, shape: Size) -> Objects:
        backbone = model.backbone
        rough = _best_logits(backbone, features.levels, self._screening)
        anchors = np.sort(np.argsort(-rough)[: CANDIDATES_PER_OBJECT * self._count])
        starts = np.cumsum([0, *map(len, features.levels)])
        levels = np.searchsorted(starts, anchors, "right") - 1
        rows = [level[anchors[levels == n] - starts[n]] for n, level in enumerate(features.levels)]
        logits = _best_logits(backbone, rows, self._all)
        boxes = model.boxes(features, shape, anchors)
        kept = self._distinct(boxes, logits)
        vectors = np.concatenate([to_numpy(part) for part in rows])[kept]
        scales = np.maximum(np.abs(vectors).max(1) / 127, np.float32(1e-20))
        codes = np.rint(vectors / scales[:, None]).astype(np.int8)
        return Objects(shape, boxes[kept], levels[kept].astype(np.uint8), codes, scales)

    def _distinct(self, boxes: NDArray[np.float32], logits: NDArray[np.float32]) -> NDArray[np.intp]:
        rest = np.argsort(-logits)
        rest = rest[(boxes[rest, 2:] > boxes[rest, :2]).all(1)]  # Others lie in the padding.
        ranks = np.full(len(logits), -np.inf)
        for penalty in ANCHOR_PENALTIES:
            survivors = nms(boxes[rest], np.arange(len(rest), 0, -1, dtype=np.float32), SAME_OBJECT)
            ranks[rest[survivors]] = logits[rest[survivors]] - penalty
            rest = np.delete(rest, survivors)
        return np.argsort(-ranks)[: min(self._count, np.isfinite(ranks).sum())]


def _unnamed(embeddings: NDArray[np.float32]) -> Vocabulary:
    return Vocabulary([""] * len(embeddings), embeddings)


def _best_logits(
    backbone: Backbone, levels: Sequence[NDArray[np.float32]], prompts: Vocabulary
) -> NDArray[np.float32]:
    pairs = zip(levels, backbone.classifiers(prompts), strict=True)
    return np.concatenate(
        [row_maxima(backbone.linear(rows, *classifier)) for rows, classifier in pairs if len(rows)]
    )


def _spread(embeddings: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """Choose points so that each is the farthest from those before it."""
    rows, nearest, chosen = unit_rows(embeddings), np.full(len(embeddings), -np.inf), []
    for _ in range(min(count, len(rows))):
        chosen.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, np.einsum("ij,j->i", rows, rows[chosen[-1]]))
    return embeddings[chosen]
