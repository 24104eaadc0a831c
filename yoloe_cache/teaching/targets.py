"""One class's labels, laid over the sampled anchors: what to fit, and what a candidate finds."""

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detection.selection import nms
from yoloe_cache.detection.settings import Settings
from yoloe_cache.network.backbone import sigmoid
from yoloe_cache.teaching.fitting import Matrix
from yoloe_cache.teaching.sampling import CROWD, DIFFICULT, OBJECT, REJECTED, Sample

# Weights in the loss, where an object has 1.
REJECTION = 3.0  # The most for a rejected box, whose anchors share it.
ABSENT = 0.15  # Of an anchor in a finished picture, or on another class's object.
UNJUDGED = 0.003  # Of an anchor that nobody has judged. Its target is its former score.
TRUSTED = 0.5  # More for such an anchor, if it is near the threshold of a text that seems to work.
ODD_SIZE = 0.015  # More for such an anchor, if its box is far larger or smaller than every labelled object.

MAX_LOPSIDED = 9  # Objects for each known mistake, beyond which `UNJUDGED` grows no further.
FEW_OBJECTS = 20  # With so many, `ABSENT` counts half.
# F1 is best where a find is right less than half the time, so a wrong anchor's threshold is that much higher.
LENIENCE = 1.0
NEAR = 2.0  # A difference of logits within which scores are alike.
FAR_SIZE = 1.65  # The ratio of two boxes' sides from which one is far larger.


class ClassTargets:
    """Says what is known of each anchor. Logits here are counted from the threshold, so above 0 is a find.

    Args:
        number: The class's place in the vocabulary.
        former: Each anchor's logit before teaching.
        rivals: Each anchor's best logit among the other classes, or 0 if that is more.

    Attributes:
        is_finished: For each picture, whether all of the class's objects in it are labelled.
        counts: Each picture's number of labelled objects.
        objects: For each anchor, the number of the object that its box finds, or -1.
        thresholds: The logit that each anchor is fitted to lie above or below.
        trust: From 0 to 1, how much there is to lose by leaving the text. It is high if the text finds things
            that nobody rejects, and comes near the labelled objects. It falls as judgements add up.
    """

    def __init__(
        self,
        sample: Sample,
        label: str,
        number: int,
        former: Matrix,
        rivals: Matrix,
        settings: Settings,
        has_nms: bool,
    ) -> None:
        self.sample, self.former, self._has_nms, self._iou = sample, former, has_nms, settings.iou
        self.is_finished = np.array([truth.is_complete_for(label) for truth in sample.truths])
        self.counts = np.array([[box.name for box in truth.objects].count(label) for truth in sample.truths])
        pairs, is_own = sample.pairs, sample.pairs.ids == number
        on_object = is_own & (pairs.kinds == OBJECT)
        is_good = on_object & pairs.is_good
        self.proposed = len(np.unique(pairs.boxes[on_object]))
        self.objects = np.full(len(former), -1)
        for chosen in (on_object, is_good):  # An anchor between two objects goes to the one that it fits.
            self.objects[pairs.anchors[chosen]] = pairs.boxes[chosen]
        self._good = np.unique(pairs.anchors[is_good])
        self._good = self._good[np.argsort(self.objects[self._good], kind="stable")]
        _, self._starts, self._owners = np.unique(
            self.objects[self._good], return_index=True, return_inverse=True
        )

        self._is_ignored = np.zeros(len(former), bool)
        self._is_ignored[pairs.anchors[is_own & np.isin(pairs.kinds, (CROWD, DIFFICULT))]] = True
        self._is_ignored &= self.objects < 0
        self.rivals = rivals.copy()
        if settings.agnostic_nms and has_nms:  # A rival's box then suppresses all others of the same object.
            self.rivals[self._good] = self._of_object(np.maximum, rivals[None, self._good])[0]

        is_rejected = is_own & (pairs.kinds == REJECTED) & pairs.is_good
        self.trust, mistakes = self._trust(on_object, is_rejected)
        weights = self._judged_weights(is_rejected, ~is_own & (pairs.kinds == OBJECT) & pairs.is_good)
        self._is_unjudged = (weights == 0) & (self.objects < 0)
        # Judged boxes say nothing of the rest, which a fit is free to claim unless it is held in place.
        # Each object pulls the fit further, so the hold is firmer while no known mistakes pull back.
        lopsided = np.clip(self.counts.sum() / (1 + mistakes), 1, MAX_LOPSIDED)
        hold = UNJUDGED * np.sqrt(lopsided) + TRUSTED * self.trust * sigmoid(former[self._is_unjudged] + NEAR)
        hold += ODD_SIZE * self._oddness()[self._is_unjudged]
        # Untouched pictures spread the hold, but don't add to it. It fades as finished ones take its place.
        is_judged = np.array([truth.is_judged for truth in sample.truths])[~self.is_finished]
        share = max(is_judged.sum(), 1) / max(len(is_judged), 1)
        weights[self._is_unjudged] = hold * share / (1 + self.is_finished.sum() / 2)
        weights[self._is_ignored] = 0
        self._weights, self._targets = weights, np.where(self._is_unjudged, sigmoid(former), 0)
        self.thresholds = np.where(self._is_unjudged, 0, np.where(self.objects >= 0, self.rivals, LENIENCE))

    def weighted(self, logits: Matrix) -> tuple[Matrix, Matrix]:
        """Return targets and weights for each row of logits.

        An object needs only one anchor to fire, so its weight goes mostly to those that score best already.
        """
        targets, weights = (np.tile(column, (len(logits), 1)) for column in (self._targets, self._weights))
        below_best = logits[:, self._good] - self._of_object(np.maximum, logits[:, self._good])
        shares = np.exp(below_best / NEAR) if self._has_nms else (below_best == 0).astype(np.float32)
        shares /= self._of_object(np.add, shares)
        targets[:, self._good] = shares > 0
        weights[:, self._good] = np.where(shares > 0, shares, weights[:, self._good])
        return targets, weights

    def detected(self, logits: Matrix, is_candidate: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Return the candidates that NMS keeps, best first."""
        rows = np.flatnonzero(is_candidate & ~self._is_ignored)
        rows = rows[np.argsort(-logits[rows], kind="stable")]
        if not self._has_nms:
            return rows
        ranks = np.arange(len(rows), 0, -1, dtype=np.float32)
        return rows[nms(self.sample.boxes[rows], ranks, self._iou, self.sample.pictures[rows])]

    def are_right(self, detected: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Mark the first detection of each object."""
        is_first = np.zeros(len(detected), bool)
        is_first[np.unique(self.objects[detected], return_index=True)[1]] = True
        return np.asarray(is_first & (self.objects[detected] >= 0))

    def new_finds(self, logits: Matrix) -> int:
        """Count the unjudged finds that the class didn't make before it was taught."""
        is_open = ~self.is_finished[self.sample.pictures]
        # Put first, the former finds and the judged objects suppress the boxes that only repeat them.
        is_known = (self.former > self.rivals) | (self.objects >= 0)
        found = self.detected(
            np.where(is_known, np.inf, logits), is_open & (is_known | (logits > self.rivals))
        )
        return int((self._is_unjudged & ~is_known)[found].sum())

    def _trust(self, on_object: NDArray[np.bool_], is_rejected: NDArray[np.bool_]) -> tuple[float, int]:
        """Return the trust, and the number of boxes that are known to be wrong."""
        pairs, objects = self.sample.pairs, self.counts.sum() + 1
        was_found = self.former[pairs.anchors] > 0
        right, wrong, rejections = (
            len(np.unique(pairs.boxes[chosen]))
            for chosen in (was_found & on_object, was_found & is_rejected, is_rejected)
        )
        finds = self.detected(self.former, self.former > self.rivals)
        false_alarms = (self.is_finished[self.sample.pictures[finds]] & (self.objects[finds] < 0)).sum()
        activity = len(finds) / (len(finds) + 1 + objects / 5)
        precision = (right + 1) / (right + wrong + false_alarms + 1)
        boxes, owners = np.unique(pairs.boxes[on_object], return_inverse=True)
        best = np.full(len(boxes), -np.inf)
        np.maximum.at(best, owners, self.former[pairs.anchors[on_object]])
        # In a geometric mean, an object that the text is blind to counts however many others it finds.
        nearness = np.exp(-np.logaddexp(0, -best - 2 * NEAR).sum() / max(len(best), 1))
        mistakes = int(rejections + false_alarms)
        trust = activity * (precision * nearness) ** 2 / (1 + (min(mistakes, objects) / 5) ** 2)
        return float(trust), mistakes

    def _oddness(self) -> Matrix:
        """Return from 0 to 1 how far each anchor's box is outside the sizes of the labelled objects.

        Before any box is rejected, size is the only sign of what a few drawn boxes don't stand for.
        """
        boxes = self.sample.boxes
        sizes: Matrix = np.log(np.maximum(boxes[:, 2:] - boxes[:, :2], 1)).mean(1)
        if len(self._starts) < 2:  # One object doesn't show how much the sizes vary.
            return np.zeros_like(sizes)
        known = sizes[self._good]
        beyond = np.maximum(known.min() - sizes, sizes - known.max())
        return np.asarray(np.clip(beyond / np.log(FAR_SIZE), 0, 1), np.float32)

    def _judged_weights(self, is_rejected: NDArray[np.bool_], on_other: NDArray[np.bool_]) -> Matrix:
        """Weigh the anchors that are known to be wrong, so that many of them don't drown a few objects."""
        pairs, objects = self.sample.pairs, self.counts.sum() + 1
        absent = ABSENT * objects / (objects + FEW_OBJECTS)
        weights = np.where(self.is_finished[self.sample.pictures], absent, 0).astype(np.float32)
        weights[pairs.anchors[on_other]] = absent
        _, boxes, sizes = np.unique(pairs.boxes[is_rejected], return_inverse=True, return_counts=True)
        weights[pairs.anchors[is_rejected]] = REJECTION * objects / (objects + len(sizes)) / sizes[boxes]
        weights[self.objects >= 0] = 0 if self._has_nms else absent  # NMS removes an object's other boxes.
        return weights

    def _of_object(self, operation: np.ufunc, values: Matrix) -> Matrix:
        """Reduce the good anchors' values for each object, and give every anchor its object's result."""
        return np.asarray(operation.reduceat(values, self._starts, axis=1)[:, self._owners])
