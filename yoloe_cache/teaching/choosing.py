"""Trying embeddings for one class, and choosing among them on pictures that each wasn't fitted to."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.network.backbone import sigmoid
from yoloe_cache.teaching.exercise import SHIFTS, Exercise, Tally
from yoloe_cache.teaching.fitting import Floats, fit, unit

FOLDS = 4
PENALTIES = (3.0, 30.0)  # Times the squared distance from the start.
# The F1 by which the examples' mean must win. Nothing keeps it quiet on new backgrounds, as a fit is.
EXAMPLES_LEAD = 0.05
# The weights that are tried for winning an object's anchors from a rival, where any anchor has 1.
INSISTENCES = (0.0, 0.2, 1.0)

# An embedding for each fold, made without its pictures, and last one made with all.
Rows = NDArray[np.float32]


class Candidate(NamedTuple):
    method: str
    rows: Rows


class Trial:
    """Tries candidates for one class.

    Args:
        folds: The fold of each picture.
        bars: For each of the rows in `Rows`, the logit that the class must exceed at each anchor.
        floor: The threshold's logit. A bar above it is a rival's.
    """

    def __init__(self, exercise: Exercise, folds: NDArray[np.intp], bars: Floats, floor: float) -> None:
        self._exercise, self._design, self._folds, self._bars = exercise, exercise.sample.design, folds, bars
        self._is_contested = bars > floor + 1e-6
        self._anchor_folds = np.empty(bars.shape[1], np.intp)
        for fold, rows in zip(folds, exercise.sample.rows, strict=True):
            self._anchor_folds[rows] = fold

    def best(self, prompt: NDArray[np.float32]) -> Candidate:
        """Choose among the prompt, the examples and the fits, and fold the winner's threshold into it."""
        folds = range(FOLDS + 1)
        candidates = [
            *(
                Candidate("fit", np.stack([self.fitted(prompt, n, cost) for n in folds]))
                for cost in PENALTIES
            ),
            Candidate("examples", np.stack([self._examples(prompt, n) for n in folds])),
            Candidate("prompt", np.stack([prompt for _ in folds])),
        ]
        scores, shifts = zip(*(self._rate(one.rows) for one in candidates), strict=True)
        best = int(
            np.subtract(scores, [EXAMPLES_LEAD * (one.method == "examples") for one in candidates]).argmax()
        )
        method, rows = candidates[best]
        has_rivals = (self._is_contested & (self._exercise.targets(self._design.logits(prompt))[0] > 0)).any()
        finals = [
            np.stack([self._shifted(rows[n], shifts[best][n], n, insistence) for n in folds])
            for insistence in (INSISTENCES if has_rivals else INSISTENCES[:1])
        ]
        if has_rivals:
            finals.sort(key=lambda rows: -self._tally(rows).f1()[len(SHIFTS) // 2])
        return Candidate(method, finals[0])

    def fitted(self, start: Floats, fold: int = FOLDS, penalty: float = PENALTIES[0]) -> NDArray[np.float32]:
        """Fit to the pictures outside a fold, which by default are all."""
        bars = self._bars[fold]
        targets, weights = self._exercise.targets(self._design.logits(start) - bars)
        return fit(self._design, start, bars, targets, weights * (self._anchor_folds != fold), penalty)

    def _examples(self, prompt: Floats, fold: int) -> NDArray[np.float32]:
        """Return the direction from the other anchors' mean to the objects'. Example boxes need torch."""
        targets, weights = self._exercise.targets(self._design.logits(prompt))
        own, others = (weights * (self._anchor_folds != fold) * side for side in (targets, 1 - targets))
        return unit(self._design.gradient(own / max(own.sum(), 1e-9) - others / max(others.sum(), 1e-9)))

    def _tally(self, rows: Rows) -> Tally:
        """Score each picture with the row that was made without it."""
        held_out = self._anchor_folds, np.arange(len(self._anchor_folds))
        logits = np.stack([self._design.logits(row) for row in rows[:FOLDS]])
        return self._exercise.tally(logits[held_out], self._bars[held_out], self._is_contested[held_out])

    def _rate(self, rows: Rows) -> tuple[float, Floats]:
        """Return the held-out F1, and for each row the shift that suits the pictures outside its fold."""
        tally = self._tally(rows)
        places = np.array([tally.best_shift(self._folds != fold) for fold in range(FOLDS + 1)])
        return float(tally.f1()[places[-1]]), SHIFTS[places]

    def _shifted(self, row: Floats, shift: float, fold: int, insistence: float) -> NDArray[np.float32]:
        """Return an embedding whose logits are higher by `shift`, since an NPZ holds no thresholds.

        A shift down would hand objects to a rival, whose scores stay. With `insistence`, theirs rise instead.
        """
        margins = self._design.logits(row) - self._bars[fold]
        targets = sigmoid((margins + shift).astype(np.float32))
        weights = (self._anchor_folds != fold).astype(np.float32)
        if insistence:
            is_claimed = self._is_contested[fold] & (self._exercise.targets(margins)[0] > 0)
            targets[is_claimed] = 1
            weights[is_claimed] *= insistence
        return fit(self._design, row, self._bars[fold], targets, weights, penalty=0.3)
