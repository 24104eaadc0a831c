"""A transformers cache that lives in a `Workspace`. It uses only the layers' documented interface."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.workspace import Layout, Stream, Workspace

# By exact type: quantised and compressed layers subclass these, and hold other things.
KNOWN_LAYERS = (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    upstream.EmptyLayer,
    LinearAttentionLayer,
    LinearAttentionAndFullAttentionLayer,
)


class States:
    """Moves recurrent layers' states out of and into caches like one that the model has filled.

    A state sums up all earlier tokens, and so is right at one length only.
    """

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


class Unsupported(Exception):
    """Reuse can't be proved right. The message is the reason under which the bypass is counted."""


class InPlaceLayer(DynamicLayer):  # type: ignore[misc]
    """Keeps every token, but shows attention only the window that a sliding layer would have kept."""

    def __init__(self, workspace: Workspace, stream: int, window: int | None, length: int, prompt: int):
        super().__init__()
        self.sliding_window, self.is_sliding = window, window is not None
        self._workspace, self._stream, self._prompt = workspace, stream, prompt
        self._resize(length)
        self.is_initialized, self.device = True, self.keys.device

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, first_visible = self._length, self._first_visible()
        self._resize(start + key_states.shape[-2])
        self.keys[:, :, start:] = key_states
        self.values[:, :, start:] = value_states
        if first_visible:
            return self.keys[:, :, first_visible:], self.values[:, :, first_visible:]
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length - self._first_visible() + query_length, self._first_visible()

    def crop(self, tokens_to_remove: int) -> None:
        self._resize(self._length - abs(tokens_to_remove))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        # Beams trade places only with beams of the same prompt.
        for tensor in (self.keys, self.values):
            generated = tensor[:, :, self._prompt :]
            generated.copy_(generated.index_select(0, beam_idx.to(tensor.device)))

    def _first_visible(self) -> int:
        return max(self._length - self.sliding_window + 1, 0) if self.sliding_window else 0

    def _resize(self, length: int) -> None:
        self._length = length
        self.keys: Tensor = self._workspace.stream(self._stream, length)[:, :, :length]
        self.values: Tensor = self._workspace.stream(self._stream + 1, length)[:, :, :length]


class InPlaceHybridLayer(InPlaceLayer, LinearAttentionLayer):  # type: ignore[misc]
    """Holds a layer that has both attention and a recurrent state."""

    def lazy_initialization(self, **states: Any) -> None:
        LinearAttentionLayer.lazy_initialization(self, **states)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        InPlaceLayer.reorder_cache(self, beam_idx)
        LinearAttentionLayer.reorder_cache(self, beam_idx)


class Layers:
    """The layers of a model's cache, as seen in one that it has filled."""

    def __init__(self, filled: Any) -> None:
        if type(filled) is not DynamicCache or not filled.layers:
            raise Unsupported("unknown cache type")
        if any(type(layer) not in KNOWN_LAYERS for layer in filled.layers):
            raise Unsupported("unknown layer type")
        self._filled = filled.layers
        self._first_streams: list[int | None] = []
        streams: list[Stream] = []
        for layer in filled.layers:
            has_keys = getattr(layer, "keys", None) is not None
            self._first_streams.append(len(streams) if has_keys else None)
            for tensor in (layer.keys, layer.values) if has_keys else ():
                if tensor is None or tensor.ndim != 4 or not tensor.numel():
                    raise Unsupported("unknown layer type")
                streams.append(Stream(tensor.shape[1], tensor.shape[3], tensor.dtype, tensor.device))
        self.layout = Layout(streams)
        self.states = States(filled)

    def cache_in(self, workspace: Workspace, length: int, prompt: int) -> DynamicCache:
        """Make a cache of the workspace's first `length` columns, for a prompt of `prompt` columns.

        Recurrent layers start empty.
        """

        def like(filled: Any, stream: int | None) -> Any:
            is_recurrent = isinstance(filled, LinearAttentionLayer)
            if stream is None:
                return (
                    LinearAttentionLayer(filled.number_of_states) if is_recurrent else upstream.EmptyLayer()
                )
            kind = InPlaceHybridLayer if is_recurrent else InPlaceLayer
            layer = kind(workspace, stream, getattr(filled, "sliding_window", None), length, prompt)
            if is_recurrent:
                LinearAttentionLayer.__init__(layer, filled.number_of_states)
            return layer

        return _cache_of(list(map(like, self._filled, self._first_streams)))


def stock_copy(cache: DynamicCache) -> DynamicCache:
    """Build the cache that transformers would have built, for a caller to keep."""

    def copied(ours: InPlaceLayer) -> Any:
        if isinstance(ours, InPlaceHybridLayer):
            layer = LinearAttentionAndFullAttentionLayer(ours.number_of_states)
            upstream.restore_states(layer, ours, iter(upstream.states_of(ours)), ours.get_seq_length())
        else:
            layer = DynamicSlidingWindowLayer(ours.sliding_window) if ours.is_sliding else DynamicLayer()
        layer.update(ours.keys, ours.values)
        return layer

    return _cache_of([copied(layer) if isinstance(layer, InPlaceLayer) else layer for layer in cache.layers])


def _cache_of(layers: list[Any]) -> DynamicCache:
    cache = DynamicCache()
    cache.layers, cache.layer_class_to_replicate = layers, None
    return cache
