"""Logistic regression on the unit sphere: the embedding whose scores best match given targets."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.network.backbone import Projection, sigmoid

Floats = NDArray[np.floating[Any]]

MAX_STEPS = 60
MEMORY = 10  # Steps from which L-BFGS estimates the curvature.
TOLERANCE = 1e-4  # The share of the loss that a step must gain.


class Design:
    """Holds anchors' features, level after level, as a linear map from a unit embedding to their logits."""

    def __init__(self, levels: Sequence[NDArray[np.float32]], projections: Sequence[Projection]) -> None:
        self._parts = list(zip(levels, projections, strict=True))
        self._ends = np.cumsum([len(level) for level in levels])[:-1]

    def logits(self, embedding: Floats) -> NDArray[np.float32]:
        row = embedding.astype(np.float32)
        parts = [x @ (p.weight @ row + p.shifts) + (p.bias @ row + p.offset) for x, p in self._parts]
        return np.concatenate(parts)

    def gradient(self, slopes: Floats) -> Floats:
        """Turn the loss's slope at each logit into its gradient at the embedding."""
        parts = zip(np.split(slopes.astype(np.float32), self._ends), self._parts, strict=True)
        return np.asarray(np.sum([(s @ x) @ p.weight + s.sum() * p.bias for s, (x, p) in parts], 0))

    def only(self, is_kept: NDArray[np.bool_]) -> "Design":
        kept = zip(np.split(is_kept, self._ends), self._parts, strict=True)
        return Design([x[rows] for rows, (x, _) in kept], [p for _, p in self._parts])


def unit(vector: Floats) -> NDArray[np.float32]:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12), np.float32)


def fit(
    design: Design, start: Floats, bars: Floats, targets: Floats, weights: Floats, penalty: float
) -> NDArray[np.float32]:
    """Return the unit embedding near `start` for which sigmoid(logit - bar) comes closest to the targets."""
    is_used = weights > 0
    design, bars, targets, weights = design.only(is_used), bars[is_used], targets[is_used], weights[is_used]

    def loss(point: Floats) -> tuple[float, Floats]:
        length = np.linalg.norm(point)
        embedding = point / length
        margins, moved = (design.logits(embedding) - bars).astype(np.float32), embedding - start
        softplus = np.maximum(margins, 0) + np.log1p(np.exp(-np.minimum(np.abs(margins), 30)))
        value = weights @ (softplus - targets * margins) + penalty * (moved @ moved)
        gradient = design.gradient(weights * (sigmoid(margins.clip(-30, 30)) - targets)) + 2 * penalty * moved
        return float(value), (gradient - (gradient @ embedding) * embedding) / length

    return unit(minimize(loss, start.astype(np.float64)))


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
        return 0.05 * unit(gradient).astype(np.float64)
    result, factors = gradient.astype(np.float64), []
    for step, change in reversed(history):
        factors.append(step @ result / (step @ change))
        result -= factors[-1] * change
    step, change = history[-1]
    result *= step @ change / (change @ change)
    for (step, change), factor in zip(history, reversed(factors), strict=True):
        result += (factor - change @ result / (step @ change)) * step
    return result
