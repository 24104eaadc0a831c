"""Attention over a cached prefix on the CPU, without the two costs that a prefix brings in transformers.

A prefix makes transformers build a mask. With a mask it copies the whole KV once for each grouped head, and
torch no longer skips the half of a long prompt that causality hides. This is the only patch of "sdpa",
so it also records the weights by which documents choose tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface


class _Masks:
    """Remembers the latest prepared masks. Layers share one, or two if some slide."""

    def __init__(self) -> None:
        self._known: list[tuple[Tensor, object, Tensor | None]] = []

    def prepared(self, mask: Tensor, groups: int, dtype: torch.dtype) -> Tensor | None:
        """Return the mask for heads folded into the queries, or None where a causal pass is quicker."""
        for original, use, prepared in self._known:
            if original is mask and use == (groups, dtype):
                return prepared
        queries, keys = mask.shape[-2:]
        prepared = None
        if keys >= 1.5 * queries or not _is_causal(mask):
            prepared = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
            prepared = prepared.repeat(1, 1, groups, 1) if groups > 1 else prepared
        self._known = [*self._known[-1:], (mask, (groups, dtype), prepared)]
        return prepared


def _is_causal(mask: Tensor) -> bool:
    queries, keys = mask.shape[-2:]
    return bool((mask == torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)).all())


class _Recording(NamedTuple):
    weights: dict[object, Tensor]  # By layer, because some attend twice with the same weights.
    last_layer: int


class _RecordingComplete(Exception):
    """Ends a pass that has nothing more to give."""


MAX_FOLDED_QUERIES = 64

_masks: ContextVar[_Masks | None] = ContextVar("masks", default=None)
_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)
_stock = AttentionInterface()["sdpa"]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **options: Any
) -> Any:
    masks, recording = (None, None) if torch.compiler.is_compiling() else (_masks.get(), _recording.get())
    if recording is not None:
        recording.weights[module] = _mean_weights(query[0], key[0], attention_mask[0], options.get("scaling"))
        if getattr(module, "layer_idx", None) == recording.last_layer:
            raise _RecordingComplete
    if masks is None or rest or not _is_plain(query, key, value, attention_mask, options):
        return _stock(module, query, key, value, attention_mask, *rest, **options)
    rows, heads, queries, width = query.shape
    groups = heads // key.shape[1] if queries <= MAX_FOLDED_QUERIES else 1
    mask = None if attention_mask is None else masks.prepared(attention_mask, groups, query.dtype)
    scale = options.get("scaling")
    if mask is None and queries > 1:
        padded = F.pad(query, (0, 0, key.shape[2] - queries, 0))
        output = F.scaled_dot_product_attention(
            padded, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
        output = output[:, :, -queries:]
    else:
        # The heads that share keys become further queries, so that those keys are read once.
        folded = query.reshape(rows, heads // groups, groups * queries, width)
        output = F.scaled_dot_product_attention(folded, key, value, mask, scale=scale, enable_gqa=True)
    return output.reshape(rows, heads, queries, width).transpose(1, 2).contiguous(), None


def _mean_weights(query: Tensor, key: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Work out one row's weights, averaged over its heads. Fused attention keeps none."""
    heads, queries, width = query.shape
    grouped = query.reshape(len(key), -1, width).float() * (scale or width**-0.5)
    scores = (grouped @ key.float().mT).view(heads, queries, -1)
    return scores.masked_fill_(~mask, -torch.inf).softmax(-1).mean(0)


def _is_plain(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> bool:
    if not query.is_cpu or key.shape != value.shape or options.get("dropout"):
        return False
    if options.get("position_bias") is not None or options.get("softcap") is not None:
        return False
    if mask is None:
        return query.shape[2] == 1
    return bool(mask.dtype == torch.bool and mask.shape[1:] == (1, query.shape[2], key.shape[2]))


# Models pick their attention by a name in their config, which all threads share. So the name stays, and the
# function behind it defers to stock outside `reusing_prefixes`.
AttentionInterface.register("sdpa", _attention)


def is_reusing_prefixes() -> bool:
    return not torch.compiler.is_compiling() and _masks.get() is not None


@contextmanager
def reusing_prefixes() -> Iterator[None]:
    token = _masks.set(_Masks())
    try:
        yield
    finally:
        _masks.reset(token)


@contextmanager
def recording_weights(last_layer: int) -> Iterator[dict[object, Tensor]]:
    """Collect each layer's attention weights, as (queries, keys). The pass ends there, without its logits."""
    weights: dict[object, Tensor] = {}
    token = _recording.set(_Recording(weights, last_layer))
    try:
        with suppress(_RecordingComplete):
            yield weights
    finally:
        _recording.reset(token)
