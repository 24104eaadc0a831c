"""Fitting one class, and judging the fit on finished pictures that it was made without.

Judged crops never judge a fit. They say nothing of what the text didn't find, and they flatter the text.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.network.backbone import sigmoid
from yoloe_cache.teaching.fitting import Matrix, fit
from yoloe_cache.teaching.targets import ClassTargets
from yoloe_cache.teaching.taught import FIT, ORIGINAL, PROMPT, Accuracy, Lesson

FOLDS = 4
MIN_OBJECTS, MIN_GROUPS = 10, 3  # In finished pictures. Fewer can't tell candidates apart.
MAX_ERROR = 0.035  # The standard error above which an F1 isn't reported.
PENALTY = 2.0  # Times the squared distance from the prompt.
TRUSTED_PENALTY = 200.0  # That much more, for a text that has full trust.
ROUNDS = 3  # Each fits to the anchors that the last got most wrong.
HARD_ANCHORS = 1_000  # That each round adds.
SHIFTS = np.linspace(-4, 4, 81)  # Of logits: the thresholds that are tried.
# The F1 that a change, and each logit of a shift, has to gain, over the square root of the number of objects.
LEAD = 0.25


class Fitted(NamedTuple):
    embedding: Matrix | None  # None if the class is best left as it is.
    lesson: Lesson


class ClassFit:
    """Fits a class, starting from its `prompt`. `floor` is the logit of the `conf` that it is for."""

    def __init__(self, targets: ClassTargets, prompt: Matrix, floor: float, must_change: bool) -> None:
        self._targets, self._prompt, self._floor = targets, prompt, floor
        self._sample, self._design = targets.sample, targets.sample.design
        self._counts = targets.counts * targets.is_finished
        self._is_scored = targets.is_finished[self._sample.pictures]
        self._groups = np.unique([truth.group for truth in self._sample.truths], return_inverse=True)[1]
        self._folds = self._assign_folds()[self._sample.pictures]
        self._must_change = must_change
        if must_change:  # Start from the one row that comes closest to its prompts at their threshold.
            self._prompt = self._fit_to_logits(
                prompt, targets.former[None], np.ones((1, len(self._folds)), bool)
            )

    def draft(self) -> Matrix:
        """Fit to all the pictures, and check nothing."""
        rows, _ = self._fitted(np.ones((1, len(self._folds)), bool))
        return rows.ravel()

    def best(self) -> Fitted:
        """Return the candidate that does best on held-out pictures, or the fit if there are too few."""
        targets, objects = self._targets, int(self._targets.counts.sum())
        lesson = Lesson(FIT, Accuracy(), Accuracy(), targets.proposed / objects if objects else None, objects)
        if self._counts.sum() < MIN_OBJECTS or len(set(self._groups[self._counts > 0])) < MIN_GROUPS:
            rows, logits = self._fitted(np.ones((1, len(self._folds)), bool))
            return Fitted(rows[0], lesson._replace(new_finds=targets.new_finds(logits[0])))

        # There is a row for each fold, made without its pictures, and last one made with all.
        is_used = self._folds != np.arange(FOLDS + 1)[:, None]
        prompts = np.tile(self._prompt, (FOLDS + 1, 1))
        candidates = {
            FIT: self._fitted(is_used),
            PROMPT: (prompts, np.tile(self._logits(prompts[:1]), (FOLDS + 1, 1))),
        }
        ratings = {method: self._best_shift(self._held_out(c[1])) for method, c in candidates.items()}
        method = max(ratings, key=ratings.__getitem__)
        rows, logits = candidates[method]
        rows = self._fit_to_logits(rows, logits + np.float32(ratings[method][1]), is_used)
        logits = self._logits(rows)
        f1_before, before = self._accuracy(targets.former)
        f1_after, after = self._accuracy(self._held_out(logits))
        lead = targets.trust * LEAD / math.sqrt(self._counts.sum())
        if f1_after <= f1_before + lead and not self._must_change:
            return Fitted(None, lesson._replace(method=ORIGINAL, before=before, after=before))
        new_finds = targets.new_finds(logits[-1])
        return Fitted(
            rows[-1], lesson._replace(method=method, before=before, after=after, new_finds=new_finds)
        )

    def _assign_folds(self) -> NDArray[np.intp]:
        """Return each picture's fold. Groups stay together, and each fold gets a like share of objects."""
        objects = Counter[int]()
        for group, count in zip(self._groups.tolist(), self._counts.tolist(), strict=True):
            objects[group] += count
        folds = np.empty(len(objects), np.intp)
        folds[[group for group, _ in objects.most_common()]] = np.arange(len(objects)) % FOLDS
        is_scored = np.bincount(self._groups, self._targets.is_finished) > 0
        return np.asarray(np.where(is_scored, folds, -1)[self._groups])

    def _logits(self, rows: Matrix) -> Matrix:
        return self._design.logits(rows) - np.float32(self._floor)

    def _held_out(self, logits: Matrix) -> Matrix:
        return logits[self._folds, np.arange(len(self._folds))]

    def _fitted(self, is_used: NDArray[np.bool_]) -> tuple[Matrix, Matrix]:
        """Fit a row to each set of anchors, and return the rows with their logits.

        Nearly all anchors are background that no fit would claim, so each round takes in only the worst.
        """
        rows = np.tile(self._prompt, (len(is_used), 1))
        logits = self._targets.former[None]
        is_active = self._targets.objects >= 0
        is_active[:: max(len(is_active) // HARD_ANCHORS, 1)] = True
        for _ in range(ROUNDS):
            targets, weights = self._targets.weighted(logits)
            is_active |= _largest(np.where(is_active, 0, weights[-1] * sigmoid(logits.max(0))), HARD_ANCHORS)
            is_active &= weights.any(0)
            rows = fit(
                self._design.only(is_active),
                rows,
                self._prompt,
                self._targets.thresholds[is_active] + np.float32(self._floor),
                targets.compress(is_active, 1),
                weights.compress(is_active, 1) * is_used.compress(is_active, 1),
                PENALTY + TRUSTED_PENALTY * self._targets.trust,
            )
            logits = self._logits(rows)
        return rows, logits

    def _best_shift(self, logits: Matrix) -> tuple[float, float]:
        """Return the best F1 that adding a number to the logits gives, and that number."""
        margins, objects = logits - self._targets.rivals, self._counts.sum()
        is_candidate = self._is_scored & (margins > -SHIFTS[-1])
        is_candidate &= _largest(np.where(is_candidate, margins, -np.inf), 30 * objects)
        found = self._targets.detected(logits, is_candidate)
        right = found[self._targets.are_right(found)]
        passed, hits = (np.searchsorted(np.sort(-margins[rows]), SHIFTS) for rows in (found, right))
        # Smoothed, a lucky peak loses to a plateau. The fewer the objects, the more a shift has to gain.
        kernel = np.exp(-0.5 * (np.arange(-9, 10) / 3) ** 2)
        f1 = np.convolve(np.pad(2 * hits / (passed + objects), 9, "edge"), kernel / kernel.sum(), "valid")
        f1 -= LEAD * np.abs(SHIFTS) / math.sqrt(objects)
        return float(f1.max()), float(SHIFTS[f1.argmax()])

    def _fit_to_logits(self, rows: Matrix, logits: Matrix, is_used: NDArray[np.bool_]) -> Matrix:
        """Move the rows until they give these logits. That folds a threshold in, since an NPZ holds none."""
        is_near = _largest(-np.abs(logits[-1]), 2 * HARD_ANCHORS)
        targets = sigmoid(logits.compress(is_near, 1))
        weights = is_used.compress(is_near, 1).astype(np.float32)
        floor = np.full(1, self._floor, np.float32)
        return fit(self._design.only(is_near), rows, rows, floor, targets, weights, penalty=0.3)

    def _accuracy(self, logits: Matrix) -> tuple[float, Accuracy]:
        """Return the F1 on the finished pictures, and what can be reported of it."""
        found = self._targets.detected(logits, self._is_scored & (logits > self._targets.rivals))
        groups, size = self._groups[self._sample.pictures[found]], self._groups.max() + 1
        right = np.bincount(groups, self._targets.are_right(found), size)
        totals = np.bincount(groups, minlength=size) + np.bincount(self._groups, self._counts, size)
        f1 = 2 * right.sum() / totals.sum()
        # A picture's objects are alike, so the error is taken over pictures. One with four mistakes is
        # added, because they come in bursts that a few pictures may not show.
        error = math.sqrt(((2 * right - f1 * totals) ** 2).sum() + 4**2) / totals.sum()
        if error > MAX_ERROR:
            return f1, Accuracy()
        precision = float(right.sum() / len(found)) if len(found) else None
        return f1, Accuracy(precision, float(right.sum() / self._counts.sum()), float(f1))


def _largest(values: Matrix, count: int) -> NDArray[np.bool_]:
    is_large = np.zeros(len(values), bool)
    is_large[np.argpartition(-values, min(count, len(values) - 1))[:count]] = True
    return is_large
