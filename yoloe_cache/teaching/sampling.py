"""The anchors that a fit learns from: a sample of bounded size, whatever the pictures and their tiles."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detection.detector import Detector, View
from yoloe_cache.detection.tiling import is_large, is_sliver, tile_grid
from yoloe_cache.labelling.records import Detection
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.media.pictures import Picture
from yoloe_cache.network.backbone import row_maxima, to_numpy
from yoloe_cache.teaching.fitting import Design
from yoloe_cache.teaching.matching import MIN_IOU
from yoloe_cache.teaching.truth import Truth
from yoloe_cache.vocabulary.vocabulary import Vocabulary

MAX_ANCHORS = 200_000  # In all: 100 MB with 11s.
MAX_PER_PICTURE = 2_000
PER_PICTURE = 200  # Beside those on labelled boxes.
PER_BOX = 12

Boxes = NDArray[np.float32]


class Sample(NamedTuple):
    """Holds a row for each anchor, in the order of `design`."""

    design: Design
    boxes: Boxes
    rows: list[NDArray[np.intp]]  # Those of each picture.


class _Anchors(NamedTuple):
    features: NDArray[np.float32]  # All levels have the same number of channels.
    levels: NDArray[np.intp]
    boxes: Boxes
    scores: NDArray[np.float32]  # A column for each vocabulary that guides the choice, and a random one.

    def take(self, rows: Any) -> "_Anchors":
        return _Anchors(*(column[rows] for column in self))


def boxes_of(objects: Iterable[Detection]) -> Boxes:
    return np.array([one.box for one in objects], np.float32).reshape(-1, 4)


def sample(
    detector: Detector,
    pictures: Iterable[tuple[Truth, Picture]],
    count: int,
    guides: Sequence[Vocabulary],
    settings: dict[str, Any],
) -> Sample:
    """Keep the anchors on labelled boxes, those that a guide scores best, and some random ones."""
    rng, parts = np.random.default_rng(0), []
    for truth, picture in pictures:
        labelled, kept = boxes_of([*truth.objects, *truth.rejected]), None
        quota = min(PER_PICTURE + PER_BOX * len(labelled), MAX_PER_PICTURE, MAX_ANCHORS // count)
        for view, rows in _views(detector, picture, labelled, settings):
            anchors = _anchors(detector, view, guides, rng).take(rows)
            anchors = anchors if kept is None else _joined([kept, anchors])
            kept = anchors.take(np.argsort(_ranks(anchors, labelled), kind="stable")[:quota])
        assert kept is not None
        parts.append(kept)
    anchors, projections = _joined(parts), detector.model.backbone.projections
    order = np.argsort(anchors.levels, kind="stable")
    levels = [anchors.features[anchors.levels == level] for level in range(len(projections))]
    rows_of = np.split(np.argsort(order), np.cumsum([len(part.boxes) for part in parts])[:-1])
    return Sample(Design(levels, projections), anchors.boxes[order], rows_of)


def _views(
    detector: Detector, picture: Picture, labelled: Boxes, settings: dict[str, Any]
) -> Iterator[tuple[View, NDArray[np.bool_] | slice]]:
    """Yield each view with the anchors whose boxes detection would take as they are."""
    chosen, picture = detector.settings(**settings), detector.read(picture)
    grid = tile_grid(picture.shape, chosen.tile, chosen.overlap) if chosen.tile else np.empty(0, np.int64)
    for view in detector.features(picture, **settings):
        if not chosen.tile or len(grid) == 1:
            yield view, slice(None)
        elif view.tile is None:
            yield view, is_large(view.boxes, chosen.tile, chosen.overlap)
        else:
            # A piece of an object that the tile cuts is neither right nor wrong.
            cut = labelled[overlaps(labelled, grid[[view.tile]], are_crowds=True)[:, 0] < 0.9]
            is_piece = (overlaps(view.boxes, cut, are_crowds=True) > MIN_IOU).any(1)
            yield view, ~is_piece & ~is_sliver(view.boxes, view.tile, grid)


def _anchors(
    detector: Detector, view: View, guides: Sequence[Vocabulary], rng: np.random.Generator
) -> _Anchors:
    backbone, levels = detector.model.backbone, view.features.levels
    scores = [rng.random(len(view.boxes), np.float32)]
    for guide in guides:
        pairs = zip(levels, backbone.classifiers(guide), strict=True)
        scores.append(np.concatenate([row_maxima(backbone.linear(level, *layer)) for level, layer in pairs]))
    numbers = np.repeat(np.arange(len(levels)), [len(level) for level in levels])
    return _Anchors(np.concatenate([*map(to_numpy, levels)]), numbers, view.boxes, np.column_stack(scores))


def _joined(parts: Sequence[_Anchors]) -> _Anchors:
    return _Anchors(*map(np.concatenate, zip(*parts, strict=True)))


def _ranks(anchors: _Anchors, labelled: Boxes) -> NDArray[np.float64]:
    """Order the anchors so that each labelled box gets its share first, and then the guides take turns."""
    ranks: NDArray[np.float64] = np.argsort(np.argsort(-anchors.scores, 0), 0).min(1).astype(np.float64)
    best = anchors.scores[:, 1:].max(1)
    for box in labelled:
        rows = np.flatnonzero(overlaps(anchors.boxes, box[None])[:, 0] >= MIN_IOU)
        rows = rows[np.argsort(-best[rows])[:PER_BOX]]
        ranks[rows] = np.minimum(ranks[rows], np.arange(len(rows)) - PER_BOX)
    return ranks
