"""Pairing detections with labelled objects, and the scores that follow, by COCO's rules."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from yoloe_cache.detection.detections import Detections
from yoloe_cache.media.boxes import as_boxes, overlaps
from yoloe_cache.teaching.truth import Truth

# Spelled as in pycocotools, because a last bit decides where a value lies exactly on a step.
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_STEPS = np.linspace(0.0, 1.0, 101)
MIN_IOU = 0.5
COCO_MAX_DETECTIONS = 100

RIGHT, WRONG, UNKNOWN = 1, 0, -1


class Matches(NamedTuple):
    """What became of one class's detections in one picture. They are ordered best first."""

    scores: NDArray[np.float64]
    outcomes: NDArray[np.int8]  # (IOU_THRESHOLDS, detections): RIGHT, WRONG or UNKNOWN.
    partners: NDArray[np.intp]  # For each detection, its object at MIN_IOU, or -1.
    objects: int


class Counts(NamedTuple):
    right: int
    wrong: int
    objects: int

    @property
    def precision(self) -> float:
        return self.right / (self.right + self.wrong) if self.right else 0.0

    @property
    def recall(self) -> float:
        return self.right / self.objects if self.objects else math.nan

    @property
    def f1(self) -> float:
        return 2 * self.right / (self.right + self.wrong + self.objects) if self.objects else math.nan


def match(
    boxes: ArrayLike,
    scores: ArrayLike,
    objects: ArrayLike,
    crowds: ArrayLike = (),
    known_wrong: ArrayLike | None = None,
    difficult: ArrayLike = (),
) -> Matches:
    """Give each detection, best first, the free object that it overlaps most.

    One that gets none is wrong, unless it lies in a crowd. Give `known_wrong` for a picture that is only
    partly judged: a detection is then wrong only on one of those boxes or on an object.
    As in VOC, one that overlaps a difficult object enough, and more than any other, is neither.
    """
    order = np.argsort(-np.asarray(scores, np.float64), kind="stable")
    found, targets = as_boxes(boxes)[order], as_boxes(objects)
    ious = overlaps(found, targets)
    nearest = ious.max(1, initial=0)
    is_unknown = overlaps(found, crowds, are_crowds=True).max(1, initial=0) >= IOU_THRESHOLDS[:, None]
    on_difficult = overlaps(found, difficult).max(1, initial=0)
    is_unknown |= (on_difficult > nearest) & (on_difficult >= IOU_THRESHOLDS[:, None])
    if known_wrong is not None:
        is_unknown |= np.maximum(nearest, overlaps(found, known_wrong).max(1, initial=0)) < MIN_IOU
    outcomes = np.where(is_unknown, UNKNOWN, WRONG).astype(np.int8)
    partners = np.full(len(found), -1, np.intp)
    is_free, levels = np.ones((len(IOU_THRESHOLDS), len(targets)), bool), np.arange(len(IOU_THRESHOLDS))
    for row in np.flatnonzero(nearest >= np.maximum(on_difficult, MIN_IOU)):
        open_ious = np.where(is_free, ious[row], 0)
        best = len(targets) - 1 - open_ious[:, ::-1].argmax(1)  # Of equals, pycocotools takes the last.
        fits = open_ious[levels, best] >= IOU_THRESHOLDS
        outcomes[fits, row], is_free[levels[fits], best[fits]] = RIGHT, False
        partners[row] = best[0] if fits[0] else -1
    return Matches(np.asarray(scores, np.float64)[order], outcomes, partners, len(targets))


def match_class(found: Detections, truth: Truth, name: str) -> Matches:
    """Match one class's detections in a picture with what is known of it."""
    objects, crowds, rejected, difficult = (
        [label.box for label in labels if label.name == name]
        for labels in (truth.objects, truth.ignored, truth.rejected, truth.difficult)
    )
    known_wrong = None if truth.is_complete_for(name) else rejected + [label.box for label in truth.objects]
    own = found[found.names == name]
    return match(own.boxes, own.scores, objects, crowds, known_wrong, difficult)


def precision_curves(pictures: Sequence[Matches]) -> NDArray[np.float64]:
    """Return the interpolated precision as (IOU_THRESHOLDS, RECALL_STEPS). Its mean is the AP.

    As in COCO, only a picture's best 100 detections count, unless some picture has more objects than that.
    """
    curves = np.zeros((len(IOU_THRESHOLDS), len(RECALL_STEPS)))
    if not (objects := sum(picture.objects for picture in pictures)):
        return curves + math.nan
    is_dense = any(picture.objects > COCO_MAX_DETECTIONS for picture in pictures)
    _, outcomes = _ranked(pictures, None if is_dense else COCO_MAX_DETECTIONS)
    for curve, row in zip(curves, outcomes, strict=True):
        right = np.cumsum(row[row != UNKNOWN])
        precision = np.maximum.accumulate((right / np.arange(1, len(right) + 1))[::-1])[::-1]
        curve[:] = np.append(precision, 0)[np.searchsorted(right / objects, RECALL_STEPS)]
    return curves


def counts(pictures: Sequence[Matches], conf: float = 0.0) -> Counts:
    """Count the detections whose score exceeds `conf`, at MIN_IOU."""
    scores, outcomes = _ranked(pictures)
    kept = outcomes[0, scores > conf]
    return Counts(int((kept == RIGHT).sum()), int((kept == WRONG).sum()), sum(m.objects for m in pictures))


def best_threshold(pictures: Sequence[Matches], floor: float = 0.0) -> tuple[float, float]:
    """Return the `conf` with the highest F1, and that F1. With no right detection they are NaN and 0.

    It lies midway between the last score that is kept and the next, or `floor` if there is none.
    """
    scores, outcomes = _ranked(pictures)
    is_known = outcomes[0] != UNKNOWN
    scores, right = scores[is_known], np.cumsum(outcomes[0, is_known])
    if not right.any():
        return math.nan, 0.0
    below = np.append(scores[1:], floor)
    f1 = 2 * right / (np.arange(1, len(right) + 1) + sum(picture.objects for picture in pictures))
    best = np.where(scores > below, f1, 0).argmax()  # No threshold parts equal scores.
    return float(scores[best] + below[best]) / 2, float(f1[best])


def _ranked(pictures: Sequence[Matches], limit: int | None = None) -> tuple[NDArray[Any], NDArray[Any]]:
    scores = np.concatenate([np.zeros(0), *(picture.scores[:limit] for picture in pictures)])
    nothing = np.zeros((len(IOU_THRESHOLDS), 0), np.int8)
    outcomes = np.hstack([nothing, *(picture.outcomes[:, :limit] for picture in pictures)])
    order = np.argsort(-scores, kind="stable")
    return scores[order], outcomes[:, order]
