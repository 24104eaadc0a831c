"""Computing scattered tokens of a filled cache again, and seeing what they attend to."""

import copy
import math
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.cache_utils import DynamicLayer

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.batch import Batch
from text_cache.local.transformers.kv.engine import Engine
from text_cache.local.transformers.kv.layers import Unsupported

# A pass sees no keys beyond its last token, so several passes skip much of what the mask would hide.
MAX_PASS_TOKENS = 256


class _OverwritingLayer(DynamicLayer):  # type: ignore[misc]
    """Writes a pass's KV over some columns of another layer, in all of its rows."""

    def __init__(self, layer: Any, columns: Tensor, end: int) -> None:
        super().__init__()
        self.keys, self.values = layer.keys[:, :, :end], layer.values[:, :, :end]
        self.is_initialized, self._columns = True, columns.to(self.keys.device)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys[:, :, self._columns] = key_states
        self.values[:, :, self._columns] = value_states
        return self.keys[:1], self.values[:1]

    def get_seq_length(self) -> int:
        return int(self.keys.shape[2]) - len(self._columns)


def recompute(engine: Engine, cache: Any, ids: Tensor, columns: Tensor) -> None:
    """Compute these ascending columns of a prompt again. Each sees all that the cache holds before it."""
    passes = math.ceil(len(columns) / MAX_PASS_TOKENS)
    for some in columns.tensor_split(passes) if passes else ():
        _pass(engine, cache, ids, some)


def attention_from(engine: Engine, cache: Any, ids: Tensor, columns: Tensor) -> Tensor:
    """Compute these columns, and return the attention that they pay to each: (layers, columns, all)."""
    if upstream.is_eager(engine.model):
        layers = _pass(engine, cache, ids, columns, output_attentions=True).attentions
        weights = [layer[0].float().mean(0) for layer in layers]
    else:
        token = _weights.set(weights := [])
        try:
            _pass(engine, cache, ids, columns)
        finally:
            _weights.reset(token)
    if not weights:
        raise Unsupported('its attention can\'t be read, unless you load it with attn_implementation="eager"')
    return torch.stack([layer.cpu() for layer in weights])


def _pass(engine: Engine, cache: Any, ids: Tensor, columns: Tensor, **options: Any) -> Any:
    model, end = engine.model, int(columns[-1]) + 1
    view = copy.copy(cache)
    view.layers = [
        layer if getattr(layer, "keys", None) is None else _OverwritingLayer(layer, columns, end)
        for layer in cache.layers
    ]
    columns = columns.to(ids.device)
    mask = torch.arange(end, device=ids.device) <= columns[:, None]
    if upstream.is_eager(model):
        mask = torch.zeros_like(mask, dtype=model.dtype).masked_fill_(~mask, torch.finfo(model.dtype).min)
    batch = Batch.of(ids[:, columns], positions=columns[None])
    return engine.forward(batch, cache=view, attention_mask=mask[None, None].to(model.device), **options)


_weights: ContextVar[list[Tensor] | None] = ContextVar("weights", default=None)
_sdpa = AttentionInterface()["sdpa"]


def _observed_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **options: Any
) -> Any:
    """Fused attention keeps no weights, so they are worked out beside it while `attention_from` runs."""
    if not torch.compiler.is_compiling() and (weights := _weights.get()) is not None:
        _, heads, queries, width = query.shape
        grouped = query[0].reshape(key.shape[1], -1, width).float() * (options.get("scaling") or width**-0.5)
        scores = (grouped @ key[0].float().mT).view(heads, queries, -1)
        weights.append(scores.masked_fill_(~attention_mask[0], -torch.inf).softmax(-1).mean(0))
    return _sdpa(module, query, key, value, attention_mask, *rest, **options)


AttentionInterface.register("sdpa", _observed_sdpa)
