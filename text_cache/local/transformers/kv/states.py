"""The states of recurrent layers, which sum up all earlier tokens and so are right at one length only."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from text_cache.local.transformers import upstream


class States:
    """Moves states out of and into caches like one that the model has filled."""

    def __init__(self, filled: Any) -> None:
        self._filled = {
            index: layer
            for index, layer in enumerate(filled.layers)
            if isinstance(layer, LinearAttentionLayer)
        }

    def __bool__(self) -> bool:
        return bool(self._filled)

    def read(self, cache: Any) -> tuple[Tensor, ...]:
        """Copy the first row's states, because the model changes its own in place."""
        states = (state for index in self._filled for state in upstream.states_of(cache.layers[index]))
        return tuple(state[:1].contiguous().clone() for state in states)

    def restore(self, cache: Any, snapshot: tuple[Tensor, ...], rows: int, length: int) -> None:
        states = (state.expand(rows, *state.shape[1:]) for state in snapshot)
        for index, filled in self._filled.items():
            upstream.restore_states(cache.layers[index], filled, states, length)
