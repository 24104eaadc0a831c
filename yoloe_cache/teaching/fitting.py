"""Logistic regression on the unit sphere: the embeddings whose scores best match given targets."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.network.backbone import Projection
from yoloe_cache.vocabulary.vocabulary import unit_rows

Floats = NDArray[np.floating[Any]]
Matrix = NDArray[np.float32]

MAX_STEPS = 40
MEMORY = 8  # Steps from which L-BFGS estimates the curvature.
TOLERANCE = 3e-4  # The share of the loss that a step must gain.


class Design:
    """Holds anchors' features, level after level, as a linear map from unit embeddings to their logits."""

    def __init__(self, levels: Sequence[Matrix], projections: Sequence[Projection]) -> None:
        self._levels, self._projections = levels, projections
        ends = np.cumsum([len(level) for level in levels]).tolist()
        self._spans = [slice(end - len(level), end) for end, level in zip(ends, levels, strict=True)]

    def logits(self, embeddings: Matrix) -> Matrix:
        """Return (embeddings, anchors)."""
        parts = []
        for features, layer in zip(self._levels, self._projections, strict=True):
            weights = layer.weight @ embeddings.T + layer.shifts[:, None]
            parts.append((features @ weights).T + (embeddings @ layer.bias + layer.offset)[:, None])
        return np.ascontiguousarray(np.concatenate(parts, 1))

    def gradient(self, slopes: Matrix) -> Matrix:
        """Turn the loss's slope at each logit into its gradient at each embedding."""
        parts = [
            slopes[:, span] @ features @ layer.weight + slopes[:, span].sum(1)[:, None] * layer.bias
            for span, features, layer in zip(self._spans, self._levels, self._projections, strict=True)
        ]
        return np.asarray(np.sum(parts, 0))

    def only(self, is_kept: NDArray[np.bool_]) -> "Design":
        levels = [level[is_kept[span]] for span, level in zip(self._spans, self._levels, strict=True)]
        return Design(levels, self._projections)


def fit(
    design: Design,
    start: Matrix,
    prior: Matrix,
    thresholds: Matrix,
    targets: Matrix,
    weights: Matrix,
    penalty: float,
) -> Matrix:
    """Return unit embeddings near `prior` for which sigmoid(logit - threshold) comes closest to the targets.

    Each row of `start` and `weights` is a problem of its own. Solved together, they share each pass over
    the features.
    """

    def loss(point: Floats) -> tuple[float, Floats]:
        rows = point.reshape(start.shape).astype(np.float32)
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        embeddings = rows / lengths
        margins, moved = design.logits(embeddings) - thresholds, embeddings - prior
        tails = np.exp(-np.minimum(np.abs(margins), 30))
        errors = np.maximum(margins, 0) + np.log(1 + tails) - targets * margins
        scores = np.where(margins > 0, 1, tails) / (1 + tails)
        gradient = design.gradient(weights * (scores - targets)) + 2 * penalty * moved
        along_sphere = gradient - (gradient * embeddings).sum(1, keepdims=True) * embeddings
        value = (weights * errors).sum() + penalty * (moved**2).sum()
        return float(value), (along_sphere / lengths).ravel()

    return unit_rows(minimize(loss, start.ravel()).reshape(start.shape).astype(np.float32))


def minimize(loss: Callable[[Floats], tuple[float, Floats]], point: Floats) -> Floats:
    """Run L-BFGS with a backtracking line search. SciPy's would add 100 MB to the slim install."""
    history: deque[tuple[Floats, Floats]] = deque(maxlen=MEMORY)
    value, gradient = loss(point)
    for _ in range(MAX_STEPS):
        step = -_times_inverse_hessian(gradient, history)
        for _ in range(20):
            new_value, new_gradient = loss(point + step)
            if new_value <= value + 1e-4 * (gradient @ step):
                break
            step /= 2
        else:
            break
        if (change := new_gradient - gradient) @ step > 1e-12:
            history.append((step, change))
        gain, point, value, gradient = value - new_value, point + step, new_value, new_gradient
        if gain <= TOLERANCE * value:
            break
    return point


def _times_inverse_hessian(gradient: Floats, history: Sequence[tuple[Floats, Floats]]) -> Floats:
    if not history:
        return 0.05 * gradient / max(float(np.linalg.norm(gradient)), 1e-12)
    result, factors = gradient.copy(), []
    for step, change in reversed(history):
        factors.append(step @ result / (step @ change))
        result -= factors[-1] * change
    step, change = history[-1]
    result *= step @ change / (change @ change)
    for (step, change), factor in zip(history, reversed(factors), strict=True):
        result += (factor - change @ result / (step @ change)) * step
    return result
