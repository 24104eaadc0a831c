"""From features to the anchors that are reported, by Ultralytics' rules but with no table of every score."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloe_cache.network.backbone import Array, Backbone, Features, row_maxima, sigmoid, to_numpy
from yoloe_cache.vocabulary.vocabulary import Vocabulary

BLOCK_LOGITS = 2**19  # Small enough to stay in the processor's cache.
DEVICE_BLOCK_LOGITS = 2**26  # A whole level of 640 x 640 pixels, for up to 10,000 prompts.
# As in Ultralytics.
MAX_CANDIDATES = 30_000
MIN_TOP_K = 300


class Rules(NamedTuple):
    conf: float | NDArray[np.float32]  # For all labels, or for each.
    iou: float
    max_det: int
    agnostic_nms: bool
    classes: Sequence[int] | int | None = None

    @property
    def top_k(self) -> int:
        return max(self.max_det, MIN_TOP_K)


class Candidates(NamedTuple):
    """Anchors that may be reported, with the best first."""

    anchors: NDArray[np.intp]
    scores: NDArray[np.float32]
    labels: NDArray[np.intp]

    def take(self, index: Any) -> "Candidates":
        return Candidates(self.anchors[index], self.scores[index], self.labels[index])


def candidates(backbone: Backbone, features: Features, vocabulary: Vocabulary, rules: Rules) -> Candidates:
    """Return the anchors that pass the lowest threshold and the class filter."""
    floor = logit_floor(lowest := float(np.min(rules.conf)))
    parts = _passing(backbone, features, vocabulary, rules, floor)
    anchors, chosen, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
    scores = sigmoid(chosen)
    order = np.argsort(-scores, kind="stable")[: (scores > lowest).sum()]
    found = Candidates(anchors, scores, labels).take(order[: rules.top_k] if backbone.without_nms else order)
    return found if rules.classes is None else found.take(np.isin(found.labels, rules.classes))


def suppressed(backbone: Backbone, features: Features, found: Candidates, rules: Rules) -> Candidates:
    """Apply NMS, each label's threshold and `max_det`."""
    if not backbone.without_nms:
        found = found.take(slice(MAX_CANDIDATES))
        groups = None if rules.agnostic_nms else found.labels
        found = found.take(nms(to_numpy(features.boxes[found.anchors]), found.scores, rules.iou, groups))
    if isinstance(rules.conf, np.ndarray):  # Only now, or a rejected object would return as another class.
        found = found.take(found.scores > rules.conf[found.labels])
    return found.take(slice(rules.max_det))


def nms(
    boxes: NDArray[np.float32], scores: NDArray[np.float32], iou: float, groups: NDArray[Any] | None = None
) -> NDArray[np.intp]:
    """Return the rows that survive, in order. A box suppresses only those of its own group.

    Groups are taken one by one. Shifting their boxes apart, as is usual, would round them in float32.
    """
    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    members = [np.arange(len(boxes))]
    if groups is not None:
        order = np.argsort(groups, kind="stable")
        members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    kept = [
        rows[cv2.dnn.NMSBoxes(rectangles[rows], scores[rows], 0, iou)] if len(rows) > 1 else rows  # type: ignore[arg-type]
        for rows in members
    ]
    return np.sort(np.concatenate(kept))


def logit_floor(conf: float) -> float:
    """Return a logit a little below that of `conf`, so that the exact test on the score decides."""
    return math.log(conf / (1 - conf)) - 0.01 if 0 < conf < 0.999 else -math.inf


def _passing(
    backbone: Backbone, features: Features, vocabulary: Vocabulary, rules: Rules, floor: float
) -> Iterator[tuple[NDArray[Any], ...]]:
    """Yield runs of the anchors whose logits exceed the floor, with those logits and their labels."""
    blocks = _logits(backbone, features, vocabulary)
    has_several_labels = backbone.without_nms and not rules.agnostic_nms  # For one box.
    if backbone.on_device and not has_several_labels:
        from yoloe_cache.detection.on_device import row_peaks

        peaks, prompts = row_peaks(block for _, block in blocks)
        rows = np.flatnonzero(peaks > floor)
        yield rows, peaks[rows], vocabulary.label_of_prompt[prompts[rows]]
        return
    for first_anchor, block in blocks:
        rows = np.flatnonzero(row_maxima(block) > floor)
        logits = vocabulary.by_label(to_numpy(block[rows]))
        if has_several_labels:
            best = np.argpartition(-logits, min(rules.top_k, logits.size - 1), None)[: rules.top_k]
            index, labels = np.divmod(np.sort(best), logits.shape[1])
        else:
            index, labels = np.arange(len(rows)), logits.argmax(1)
        yield rows[index] + first_anchor, logits[index, labels], labels


def _logits(backbone: Backbone, features: Features, vocabulary: Vocabulary) -> Iterator[tuple[int, Array]]:
    """Yield blocks of (anchors, prompts), each with the number of its first anchor."""
    limit = DEVICE_BLOCK_LOGITS if backbone.on_device else BLOCK_LOGITS
    first_anchor, rows = 0, max(limit // len(vocabulary.prompt_names), 64)
    for level, (weight, bias) in zip(features.levels, backbone.classifiers(vocabulary), strict=True):
        for start in range(0, len(level), rows):
            yield first_anchor + start, backbone.linear(level[start : start + rows], weight, bias)
        first_anchor += len(level)
