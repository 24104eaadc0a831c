"""Scoring stored objects against a query. docs/benchmarks.md compares this with FAISS."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.selection import Rules, logit_floor, nms
from yoloe_cache.detection.tiling import absorb_pieces
from yoloe_cache.network.backbone import Classifier, sigmoid
from yoloe_cache.network.linear import linear
from yoloe_cache.search.objects import Objects
from yoloe_cache.search.screen import Screen
from yoloe_cache.search.tables import Level, RowLevel, Table
from yoloe_cache.vocabulary.vocabulary import Vocabulary

ROWS_AT_ONCE = 4096  # As floats, they stay in the processor's cache.
ROWS_TOGETHER = 4  # The float32 product takes rows in such groups, and sums a last few in another order.


def logits_of(
    codes: NDArray[np.int8], scales: NDArray[np.float32], classifier: Classifier
) -> NDArray[np.float32]:
    """Return the logits, with a row for each object and a column for each prompt."""
    # numpy's own product is slower for several prompts, and many times slower while the cores are busy.
    logits = linear(codes.astype(np.float32), classifier.weight)
    logits *= scales[:, None]
    logits += classifier.bias
    return logits


def _logit_below(score: float) -> float:
    """Return a logit that every object with at least this score exceeds, however `sigmoid` rounds."""
    score *= 1 - 1e-5
    return math.log(score / (1 - score)) if score > 1e-30 else -math.inf


def _hopeful(
    level: Level, screen: Screen, floor: float
) -> Iterator[tuple[NDArray[np.int8], NDArray[np.float32], NDArray[np.uint32]]]:
    """Yield the codes, scales and frames of the objects that may have a logit above `floor`."""
    if isinstance(level, RowLevel):  # In that layout, a screen would cost about as much as it saves.
        for start in range(0, len(level.frames), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            yield level.codes[part], level.scales[part], level.frames[part]
    elif len(rows := screen.passes(level, floor).nonzero()[0]):
        # With whole groups, no logit's last bit depends on what else has passed.
        firsts = rows - rows % ROWS_TOGETHER
        firsts = firsts[np.append(True, firsts[1:] > firsts[:-1])]
        rows = (firsts[:, None] + np.arange(ROWS_TOGETHER)).ravel()
        rows = rows[rows < len(level.frames)]
        for start in range(0, len(rows), ROWS_AT_ONCE):
            some = rows[start : start + ROWS_AT_ONCE]
            yield *level.features(some), level.frames[some]


class Query:
    def __init__(self, vocabulary: Vocabulary, classifiers: Sequence[Classifier], rules: Rules) -> None:
        self._vocabulary, self._classifiers, self._rules = vocabulary, classifiers, rules
        self._thresholds = np.broadcast_to(rules.conf, len(vocabulary.labels))
        self._floor = logit_floor(float(self._thresholds.min()))
        self._screens = [Screen(classifier) for classifier in classifiers]

    def best_scores(self, table: Table, least: float = 0) -> NDArray[np.float32]:
        """Return for each frame the score of its best object that passes its threshold, or 0.

        A frame that scores under `least` gets 0 too. The higher that is, the fewer objects need float32.
        """
        best = np.zeros(len(table.frames), np.float32)
        floor = _logit_below(max(least, float(self._thresholds.min())))
        for level, classifier, screen in zip(table.levels, self._classifiers, self._screens, strict=True):
            for codes, scales, frames in _hopeful(level, screen, floor):
                logits = logits_of(codes, scales, classifier)
                if logits.max() > floor:
                    rows, scores, _ = self._passing(logits)
                    np.maximum.at(best, frames[rows], scores)
        best[best < least] = 0
        return best

    def detections(self, objects: Objects, grid: NDArray[np.int64] | None = None) -> Detections:
        """Return a frame's matching objects. `grid` has its tiles, if it was indexed in tiles."""
        logits = np.empty((len(objects.codes), len(self._vocabulary.prompt_names)), np.float32)
        for level, classifier in enumerate(self._classifiers):
            rows = objects.levels == level
            logits[rows] = logits_of(objects.codes[rows], objects.scales[rows], classifier)
        passing, scores, labels = self._passing(logits)
        names = np.array([self._vocabulary.labels[label] for label in labels], object)
        found = Detections(objects.boxes[passing], scores, self._vocabulary.ids[labels], names, objects.shape)
        if grid is not None:
            found = absorb_pieces(found, grid)
        found, rules = found[np.argsort(-found.scores, kind="stable")], self._rules
        return found[
            nms(found.boxes, found.scores, rules.iou, None if rules.agnostic_nms else found.class_ids)
        ]

    def _passing(
        self, logits: NDArray[np.float32]
    ) -> tuple[NDArray[np.intp], NDArray[np.float32], NDArray[np.intp]]:
        """Return the rows whose best label passes its threshold, with their scores and labels."""
        maxima = logits.max(1)
        rows = np.flatnonzero(maxima > self._floor)
        scores, labels = sigmoid(maxima[rows]), self._vocabulary.by_label(logits[rows]).argmax(1)
        passes = scores > self._thresholds[labels]
        return rows[passes], scores[passes], labels[passes]
