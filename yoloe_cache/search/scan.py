"""Scoring every stored object against a query. docs/benchmarks.md compares this with FAISS and USearch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.selection import Rules, logit_floor, nms
from yoloe_cache.detection.tiling import absorb_pieces
from yoloe_cache.network.backbone import Classifier, sigmoid
from yoloe_cache.network.linear import linear
from yoloe_cache.search.objects import Objects
from yoloe_cache.search.segments import Table
from yoloe_cache.vocabulary.vocabulary import Vocabulary

ROWS_AT_ONCE = 4096  # As floats, they stay in the processor's cache.


def logits_of(
    codes: NDArray[np.int8], scales: NDArray[np.float32], classifier: Classifier
) -> NDArray[np.float32]:
    """Return the logits, with a row for each object and a column for each prompt."""
    # numpy's own product is slower for several prompts, and many times slower while the cores are busy.
    logits = linear(codes.astype(np.float32), classifier.weight)
    logits *= scales[:, None]
    logits += classifier.bias
    return logits


class Query:
    def __init__(self, vocabulary: Vocabulary, classifiers: Sequence[Classifier], rules: Rules) -> None:
        self._vocabulary, self._classifiers, self._rules = vocabulary, classifiers, rules
        self._thresholds = np.broadcast_to(rules.conf, len(vocabulary.labels))
        self._floor = logit_floor(float(self._thresholds.min()))

    def best_scores(self, table: Table) -> NDArray[np.float32]:
        """Return for each frame the score of its best object that passes its threshold, or 0."""
        best = np.zeros(len(table.frames), np.float32)
        for level, classifier in zip(table.levels, self._classifiers, strict=True):
            for start in range(0, len(level.codes), ROWS_AT_ONCE):
                block = slice(start, start + ROWS_AT_ONCE)
                logits = logits_of(level.codes[block], level.scales[block], classifier)
                if logits.max() > self._floor:
                    rows, scores, _ = self._passing(logits)
                    np.maximum.at(best, level.frames[block][rows], scores)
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
