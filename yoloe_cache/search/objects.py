"""Choosing the few anchors of an image that are worth keeping, without knowing what will be asked."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from yoloe_cache.media.boxes import overlaps
from yoloe_cache.media.letterbox import Size
from yoloe_cache.network.backbone import Array, Backbone, Features, row_maxima, sigmoid, to_numpy
from yoloe_cache.network.model import Model
from yoloe_cache.vocabulary.vocabulary import Vocabulary, unit_rows

SCREENING_PROMPTS = 128
CANDIDATES_PER_OBJECT = 8
MAX_SPARE_CANDIDATES = 2048  # Every pair of candidates is compared.
# These two were chosen as docs/benchmarks.md says.
TEXT_REACH = 0.3  # How far a fitting text lies from the mean text, towards an anchor's embedding.
PLACE_WEIGHT = 0.2  # Lying elsewhere counts as this cosine distance, so that look-alikes are each kept.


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
    """Keeps anchors that some text may score highly, and that are unlike each other.

    A score is linear in the features, so an anchor adds little to one like it that is already kept. Ranking
    by score alone would spend all places on the listed names' objects, and leave none for a tree or a wall.

    Scoring every anchor with all the names would add a fifth to the network's time. So a spread of them, and
    all that the user named, screen the anchors first.
    """

    def __init__(self, broad: NDArray[np.float32], named: NDArray[np.float32], count: int) -> None:
        self._count = count
        self._candidates = min(CANDIDATES_PER_OBJECT * count, count + MAX_SPARE_CANDIDATES)
        self._all = _unnamed(np.vstack([broad, named]))
        self._screening = _unnamed(np.vstack([_spread(broad, SCREENING_PROMPTS), named]))

    def __call__(self, model: Model, features: Features, shape: Size) -> Objects:
        backbone = model.backbone
        rough = np.concatenate([*map(row_maxima, _logits(backbone, features.levels, self._screening))])
        anchors = np.sort(np.argsort(-rough)[: self._candidates])
        starts = np.cumsum([0, *map(len, features.levels)])
        levels = np.searchsorted(starts, anchors, "right") - 1
        rows = [level[anchors[levels == n] - starts[n]] for n, level in enumerate(features.levels)]
        boxes, embeddings = model.boxes(features, shape, anchors), _embeddings(backbone, rows)
        directions = unit_rows(embeddings)
        cosines = to_numpy(backbone.linear(directions, directions))
        kept = farthest_first(self._potentials(backbone, rows, embeddings), cosines, boxes, self._count)
        vectors = np.concatenate([to_numpy(part) for part in rows])[kept]
        scales = np.maximum(np.abs(vectors).max(1) / 127, np.float32(1e-20))
        codes = np.rint(vectors / scales[:, None]).astype(np.int8)
        return Objects(shape, boxes[kept], levels[kept].astype(np.uint8), codes, scales)

    def _potentials(
        self, backbone: Backbone, levels: Sequence[Array], embeddings: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """Estimate how high each anchor can score, from its best listed name and from a text made for it."""
        logits = np.concatenate([*map(to_numpy, _logits(backbone, levels, self._all))])
        unlisted = logits.mean(1) + TEXT_REACH * np.linalg.norm(embeddings, axis=1)
        return sigmoid((logits.max(1) + unlisted) / 2)


def farthest_first(
    potentials: NDArray[np.float32], cosines: NDArray[np.float32], boxes: NDArray[np.float32], count: int
) -> list[int]:
    """Choose anchors in turn, each with the greatest potential times distance from the nearest chosen one."""
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)  # Others lie in the padding.
    by_columns = np.asfortranarray(boxes, np.float64)  # `overlaps` is several times faster on these.
    priorities, chosen = np.where(has_area, potentials * (2 + PLACE_WEIGHT), -np.inf), []
    for _ in range(min(count, has_area.sum())):
        chosen.append(best := int(priorities.argmax()))
        distances = 1 - cosines[:, best] + PLACE_WEIGHT * (1 - overlaps(boxes[best], by_columns)[0])
        priorities = np.minimum(priorities, potentials * distances)
        priorities[best] = -np.inf
    return chosen


def _unnamed(embeddings: NDArray[np.float32]) -> Vocabulary:
    return Vocabulary([""] * len(embeddings), embeddings)


def _logits(backbone: Backbone, levels: Sequence[Array], prompts: Vocabulary) -> list[Array]:
    pairs = zip(levels, backbone.classifiers(prompts), strict=True)
    return [backbone.linear(rows, *classifier) for rows, classifier in pairs if len(rows)]


def _embeddings(backbone: Backbone, levels: Sequence[Array]) -> NDArray[np.float32]:
    """Project all levels' anchors into the texts' space, where they can be compared."""
    pairs = zip(levels, backbone.projections, strict=True)
    return np.concatenate(
        [to_numpy(backbone.linear(rows, level.weight.T, level.bias)) for rows, level in pairs if len(rows)]
    )


def _spread(embeddings: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """Choose points so that each is the farthest from those before it."""
    rows, nearest, chosen = unit_rows(embeddings), np.full(len(embeddings), -np.inf), []
    for _ in range(min(count, len(rows))):
        chosen.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, np.einsum("ij,j->i", rows, rows[chosen[-1]]))
    return embeddings[chosen]
