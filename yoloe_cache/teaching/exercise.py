"""One class's labels, laid over the sampled anchors: what to fit, and how well a candidate does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detection.selection import nms
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.teaching.fitting import Floats
from yoloe_cache.teaching.matching import MIN_IOU
from yoloe_cache.teaching.sampling import Sample, boxes_of
from yoloe_cache.teaching.truth import Truth

GOOD_BOX = 0.7  # The overlap from which an anchor should fire.
FIRING = 12  # An object needs only some anchors to fire, so the fit asks it of the most willing.
NEGATIVE = 0.25  # The weight of an anchor that must stay quiet, where an object has 1.
UNJUDGED = 0.1  # How far an unjudged place that the class passed over counts as empty.
SHIFTS = np.linspace(-8, 8, 161)  # Of logits: the thresholds that are tried.


class Tally(NamedTuple):
    """Holds counts of (pictures, `SHIFTS`), and each picture's number of objects."""

    hits: Floats
    false_alarms: Floats
    objects: Floats

    def f1(self, pictures: NDArray[np.bool_] | slice = slice(None)) -> Floats:
        hits, false_alarms, objects = (column[pictures].sum(0) for column in self)
        return np.asarray(2 * hits / np.maximum(hits + false_alarms + objects, 1e-9))

    def best_shift(self, pictures: NDArray[np.bool_] | slice = slice(None)) -> int:
        """Return a place in `SHIFTS`. The curve is smoothed, so that a lucky peak loses to a plateau."""
        kernel = np.exp(-0.5 * (np.arange(-15, 16) / 5) ** 2)
        smooth = np.convolve(np.pad(self.f1(pictures), 15, "edge"), kernel / kernel.sum(), "valid")
        return int((smooth - 0.002 * np.abs(SHIFTS)).argmax())


class Exercise:
    """Says for each anchor whether it lies on an object of the class, and what a false alarm there costs.

    `is_suspect` marks the anchors where the class scores well as it stands. In a partly judged picture
    these may well be objects, so they count for nothing. `iou` is that of NMS, and 1 if there is none.
    """

    def __init__(
        self, label: str, sample: Sample, truths: Sequence[Truth], is_suspect: NDArray[np.bool_], iou: float
    ) -> None:
        self.sample, self._iou, count = sample, iou, len(sample.boxes)
        self._object = np.full(count, -1)  # The number of the object that each anchor's box finds.
        self._is_good, self._cost = np.zeros(count, bool), np.zeros(count, np.float32)
        self._counts = np.zeros(len(truths))
        for number, (truth, rows) in enumerate(zip(truths, sample.rows, strict=True)):
            boxes, own = sample.boxes[rows], boxes_of(one for one in truth.objects if one.name == label)
            self._cost[rows] = self._costs(label, truth, boxes, is_suspect[rows])
            if len(own) and len(rows):
                shared = overlaps(boxes, own)
                nearest, overlap = shared.argmax(1), shared.max(1)
                self._object[rows] = np.where(overlap >= MIN_IOU, nearest + self._counts.sum(), -1)
                needed = np.clip(shared.max(0) - 0.1, MIN_IOU, GOOD_BOX)
                self._is_good[rows] = overlap >= needed[nearest]
            self._counts[number] = len(own)

    @staticmethod
    def _costs(label: str, truth: Truth, boxes: NDArray[np.float32], is_suspect: NDArray[np.bool_]) -> Floats:
        costs = np.ones(len(boxes))
        if not truth.is_complete_for(label):
            judged = boxes_of([*truth.objects, *(one for one in truth.rejected if one.name == label)])
            costs[:] = UNJUDGED
            costs[(overlaps(boxes, boxes[is_suspect]) >= MIN_IOU).any(1)] = 0
            costs[(overlaps(boxes, judged) >= MIN_IOU).any(1)] = 1
        crowds = boxes_of(one for one in truth.ignored if one.name == label)
        costs[(overlaps(boxes, crowds, are_crowds=True) >= MIN_IOU).any(1)] = 0
        difficult = boxes_of(thing for thing in truth.difficult if thing.name == label)
        costs[(overlaps(boxes, difficult) >= MIN_IOU).any(1)] = 0
        return costs

    @property
    def proposed(self) -> float:
        """The share of the objects for which the network has a box."""
        return float(len(np.unique(self._object[self._object >= 0])) / self._counts.sum())

    def targets(self, margins: Floats) -> tuple[Floats, Floats]:
        """Return each anchor's target and weight. Every object weighs the same."""
        rows = np.flatnonzero(self._is_good)
        rows = rows[np.lexsort((-margins[rows], self._object[rows]))]
        objects = self._object[rows]
        places, has_nms = np.arange(len(rows)) - np.searchsorted(objects, objects), self._iou < 1
        rows = rows[places < (FIRING if has_nms else 1)]
        is_free = (self._object >= 0) & has_nms  # NMS will remove an object's other boxes.
        targets, weights = np.zeros_like(self._cost), NEGATIVE * self._cost * ~is_free
        targets[rows], weights[rows] = 1, 1 / np.bincount(self._object[rows])[self._object[rows]]
        return targets, weights

    def tally(self, logits: Floats, bars: Floats, is_contested: NDArray[np.bool_]) -> Tally:
        """Count the hits and false alarms after NMS, for each shift of the logits.

        An object that is lost to a rival gets a wrong label, so it counts as a false alarm too.
        """
        hits, false_alarms = np.zeros((2, len(self._counts), len(SHIFTS)))
        for number, all_rows in enumerate(self.sample.rows):
            rows = all_rows[logits[all_rows] - bars[all_rows] > -SHIFTS[-1]]
            rows = rows[np.argsort(-logits[rows])]
            rows = rows[
                nms(self.sample.boxes[rows], np.arange(len(rows), 0, -1, dtype=np.float32), self._iou)
            ]
            is_hit = np.zeros(len(rows), bool)
            is_hit[np.unique(self._object[rows], return_index=True)[1]] = True
            is_hit &= self._object[rows] >= 0
            passes = (logits[rows] - bars[rows])[:, None] + SHIFTS > 0
            hits[number], false_alarms[number] = passes[is_hit].sum(0), (self._cost[rows] * ~is_hit) @ passes
            contested = np.unique(self._object[all_rows[is_contested[all_rows] & self._is_good[all_rows]]])
            is_won = is_hit & np.isin(self._object[rows], contested)
            false_alarms[number] += len(contested) - passes[is_won].sum(0)
        return Tally(hits, false_alarms, self._counts)
