"""The checkpoint's own layer between the encoder's vectors and class embeddings."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from yoloe_cache.vocabulary.vocabulary import unit_rows

Linear = Callable[[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]], NDArray[np.float32]]


class TextLayer:
    """Ultralytics' `reprta`, a residual SwiGLU block.

    With no weights, as in a fused head or for OWL, it only normalises.
    """

    NAMES = ("in_weight", "in_bias", "out_weight", "out_bias")

    def __init__(self, weights: Sequence[NDArray[np.float32]]) -> None:
        self.weights = weights

    @cached_property
    def digest(self) -> bytes:
        return b"".join(xxhash.xxh3_128_digest(np.ascontiguousarray(weight).data) for weight in self.weights)

    def __call__(self, vectors: NDArray[np.float32], linear: Linear) -> NDArray[np.float32]:
        if not self.weights:
            return unit_rows(vectors)
        in_weight, in_bias, out_weight, out_bias = self.weights
        gate, value = np.split(linear(vectors, in_weight, in_bias), 2, axis=1)
        hidden = gate * (1 + np.tanh(gate / 2)) / 2 * value  # SiLU, in a form that can't overflow.
        return unit_rows(vectors + linear(hidden, out_weight, out_bias))
