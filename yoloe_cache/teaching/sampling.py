"""The anchors that a fit learns from: a sample of bounded size, whatever the pictures and their tiles."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from yoloe_cache.detection.detector import Detector, View
from yoloe_cache.detection.tiling import is_large, is_sliver, tile_grid
from yoloe_cache.media.boxes import as_boxes, overlaps
from yoloe_cache.media.pictures import Picture
from yoloe_cache.network.backbone import Projection, row_maxima, to_numpy
from yoloe_cache.teaching.fitting import Design, Floats, Matrix
from yoloe_cache.teaching.matching import MIN_IOU
from yoloe_cache.teaching.truth import Truth
from yoloe_cache.vocabulary.vocabulary import Vocabulary

MAX_PICTURES = 1_000
MAX_UNJUDGED = 64  # Of those.
MAX_ANCHORS = 200_000  # In all: 100 MB with 11s.
USUAL_ANCHORS = 40_000  # In all, beside those on labelled boxes.
PER_PICTURE = 100, 2_000  # The least and the most of that number that a picture gets.
PER_BOX = 12
GOOD_BOX = 0.7  # The overlap from which an anchor's box stands for a labelled one.

OBJECT, REJECTED, CROWD, DIFFICULT = range(4)


class Pairs(NamedTuple):
    """Has a row for each anchor and labelled box that overlap."""

    anchors: NDArray[np.intp]
    boxes: NDArray[np.intp]  # The labelled box's number.
    kinds: NDArray[np.intp]  # OBJECT, REJECTED, CROWD or DIFFICULT.
    ids: NDArray[np.intp]  # Of its class.
    is_good: NDArray[np.bool_]


class Anchors(NamedTuple):
    features: Matrix  # All levels have the same number of channels.
    levels: NDArray[np.intp]
    boxes: Matrix
    scores: Matrix  # A random column, and one for each vocabulary that guides the choice.

    def take(self, rows: Any) -> "Anchors":
        return Anchors(*(column[rows] for column in self))


class SampledPicture(NamedTuple):
    truth: Truth
    anchors: Anchors
    pairs: Pairs


class Sample:
    """The anchors of all the pictures, as columns in the order of `design`."""

    def __init__(self, pictures: Sequence[SampledPicture], projections: Sequence[Projection]) -> None:
        self.truths, parts, pairs = zip(*pictures, strict=True)
        levels = np.concatenate([part.levels for part in parts])
        order, sizes = np.argsort(levels, kind="stable"), [len(part.levels) for part in parts]
        by_level = [
            np.split(p.features, np.searchsorted(p.levels, range(1, len(projections)))) for p in parts
        ]
        self.design = Design([*map(np.concatenate, zip(*by_level, strict=True))], projections)
        self.boxes = np.concatenate([part.boxes for part in parts])[order]
        self.pictures = np.repeat(np.arange(len(parts)), sizes)[order]

        joined = Pairs(*map(np.concatenate, zip(*pairs, strict=True)))
        owners = np.repeat(np.arange(len(parts)), [len(part.anchors) for part in pairs])
        first_anchors = np.cumsum([0, *sizes])
        first_boxes = np.cumsum([0, *(len(_labels(truth)) for truth in self.truths)])
        self.pairs = joined._replace(
            anchors=np.argsort(order, kind="stable")[joined.anchors + first_anchors[owners]],
            boxes=joined.boxes + first_boxes[owners],
        )


def chosen_pictures(truths: Sequence[Truth]) -> list[Truth]:
    """Choose judged pictures, and then some others. An edit leaves the choice of those nearly as it was."""
    judged = _limited([truth for truth in truths if truth.is_judged])
    others = [truth for truth in truths if not truth.is_judged] if judged else []
    others.sort(key=lambda truth: blake3(truth.group.encode(errors="replace")).digest())
    return judged + others[: min(MAX_UNJUDGED, MAX_PICTURES - len(judged))]


def _limited(truths: Sequence[Truth]) -> list[Truth]:
    """Draw at most `MAX_PICTURES`. The classes take turns, so that a rare one keeps all of its own."""
    by_class: dict[str | None, list[int]] = defaultdict(list)
    for number in np.random.default_rng(0).permutation(len(truths)).tolist():
        for name in dict.fromkeys(label.name for label in truths[number].objects) or [None]:
            by_class[name].append(number)
    drawn = dict.fromkeys(n for n in chain.from_iterable(zip_longest(*by_class.values())) if n is not None)
    return [truths[number] for number in sorted(list(drawn)[:MAX_PICTURES])]


def quota(truth: Truth, pictures: int) -> int:
    """Return how many anchors a picture may keep, if it is one of so many."""
    usual = min(max(USUAL_ANCHORS // pictures, PER_PICTURE[0]), PER_PICTURE[1])
    return min(usual + PER_BOX * (len(truth.objects) + len(truth.rejected)), MAX_ANCHORS // pictures)


def sample_picture(
    detector: Detector,
    truth: Truth,
    picture: Picture,
    count: int,
    guides: Sequence[Vocabulary],
    settings: dict[str, Any],
) -> SampledPicture:
    """Keep `count` anchors: those on labelled boxes, those that a guide scores best, and some random ones."""
    labelled = as_boxes([label.box for label in (*truth.objects, *truth.rejected)])
    rng = np.random.default_rng(list(truth.group.encode(errors="replace")))
    kept: Anchors | None = None
    for view, rows in _views(detector, picture, labelled, settings):
        anchors = _anchors(detector, view, guides, rng).take(rows)
        if kept is not None:
            anchors = Anchors(*map(np.concatenate, zip(*[kept, anchors], strict=True)))
        best = np.argsort(_ranks(anchors, labelled))[:count]
        kept = anchors.take(best[np.argsort(anchors.levels[best], kind="stable")])
    assert kept is not None
    ids = {name: number for number, name in enumerate(guides[0].labels)}
    return SampledPicture(truth, kept, _pairs(kept.boxes, truth, ids))


def _views(
    detector: Detector, picture: Picture, labelled: Floats, settings: dict[str, Any]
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
) -> Anchors:
    backbone, levels = detector.model.backbone, view.features.levels
    scores = [rng.random(len(view.boxes), np.float32)]
    for guide in guides:
        layers = zip(levels, backbone.classifiers(guide), strict=True)
        scores.append(np.concatenate([row_maxima(backbone.linear(level, *layer)) for level, layer in layers]))
    numbers = np.repeat(np.arange(len(levels)), [len(level) for level in levels])
    return Anchors(np.concatenate([*map(to_numpy, levels)]), numbers, view.boxes, np.column_stack(scores))


def _ranks(anchors: Anchors, labelled: Floats) -> NDArray[np.intp]:
    """Order the anchors so that each labelled box gets its share first, and then the guides take turns."""
    ranks = np.full(len(anchors.boxes), len(anchors.boxes))
    for scores in anchors.scores.T:
        order = np.argsort(-scores)
        ranks[order] = np.minimum(ranks[order], np.arange(len(order)))
    best, centres = anchors.scores[:, 1:].max(1), (anchors.boxes[:, :2] + anchors.boxes[:, 2:]).T / 2
    for box in labelled:
        # Only a box whose centre lies inside another can overlap it by half.
        rows = np.flatnonzero(((centres >= box[:2, None]) & (centres <= box[2:, None])).all(0))
        rows = rows[overlaps(anchors.boxes[rows], box)[:, 0] >= MIN_IOU]
        rows = rows[np.argsort(-best[rows])[:PER_BOX]]
        ranks[rows] = np.minimum(ranks[rows], np.arange(len(rows)) - PER_BOX)
    return ranks


def _labels(truth: Truth) -> list[tuple[int, str, list[float]]]:
    kinds = {
        OBJECT: truth.objects,
        REJECTED: truth.rejected,
        CROWD: truth.ignored,
        DIFFICULT: truth.difficult,
    }
    return [(kind, label.name, label.box) for kind, labels in kinds.items() for label in labels]


def _pairs(boxes: Matrix, truth: Truth, ids: dict[str, int]) -> Pairs:
    labels = _labels(truth)
    kinds = np.array([kind for kind, _, _ in labels], np.intp)
    classes = np.array([ids.get(name, -1) for _, name, _ in labels], np.intp)
    labelled = as_boxes([box for _, _, box in labels])
    shared = overlaps(boxes, labelled)
    shared[:, kinds == CROWD] = overlaps(boxes, labelled[kinds == CROWD], are_crowds=True)
    needed = np.clip(shared.max(0, initial=0) - 0.1, MIN_IOU, GOOD_BOX)  # Some objects have no good box.
    anchors, numbers = np.nonzero(shared >= MIN_IOU)
    is_good = shared[anchors, numbers] >= needed[numbers]
    return Pairs(anchors, numbers, kinds[numbers], classes[numbers], is_good)
