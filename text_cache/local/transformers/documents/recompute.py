"""Choosing scattered tokens of a filled cache by what the question attends to, and computing them again."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.attention import recording_weights
from text_cache.local.transformers.kv.batch import Batch
from text_cache.local.transformers.kv.engine import Engine
from text_cache.local.transformers.kv.layers import Unsupported

# A pass sees no keys beyond its last token, so several passes skip much of what the mask would hide.
MAX_PASS_TOKENS = 256
# Only the end of a long question picks tokens, which bounds the time and memory that picking takes.
MAX_QUESTION_TOKENS = 64
PHRASE_TOKENS = 7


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


def blend(
    engine: Engine, cache: Any, ids: Tensor, is_placed: Tensor, exact: range, share: float
) -> tuple[Tensor, Tensor]:
    """Compute the slots, the question, and a share of the placed tokens behind the first text's `exact` ones.

    Returns the columns of that share, and the logits for the token after the prompt.
    """
    placed, new = is_placed.nonzero()[:, 0], (~is_placed).nonzero()[:, 0]
    moved, end = placed[exact.stop :], int(placed[-1]) + 1 if len(placed) else 0
    # Exact tokens gain nothing, so their share goes to the others.
    count = math.ceil(round(share * (len(placed) - exact.start), 6))
    chosen = moved[:count]
    if 0 < count < len(moved):
        earlier, last = new[:-MAX_QUESTION_TOKENS], new[-MAX_QUESTION_TOKENS:]
        if len(earlier):
            recompute(engine, cache, ids, earlier)
        # Slots share the question's pass, but have no say.
        attention = attention_from(engine, cache, ids, last)[:, last >= end]
        chosen = moved[select_tokens(attention[..., moved], count)]
    return chosen, recompute(engine, cache, ids, torch.cat([chosen, new]).sort().values)


def select_tokens(attention: Tensor, count: int) -> Tensor:
    """Pick `count` ascending indices by the question's attention, which is (layers, queries, tokens)."""
    # Earlier layers point at the wrong tokens, so they are left out.
    late = attention[len(attention) // 2 :].sum((0, 1)).clamp_min(torch.finfo(attention.dtype).tiny)
    # A fact is a phrase. The logarithm keeps one strong token from carrying all its neighbours.
    scores = F.avg_pool1d(late.log()[None], PHRASE_TOKENS, 1, PHRASE_TOKENS // 2, count_include_pad=False)[0]
    return scores.topk(count).indices.sort().values


def recompute(engine: Engine, cache: Any, ids: Tensor, columns: Tensor) -> Tensor:
    """Compute these ascending columns, each seeing all that the cache holds before it.

    Returns the last one's logits: (1, vocabulary).
    """
    for some in columns.tensor_split(math.ceil(len(columns) / MAX_PASS_TOKENS)):
        logits: Tensor = _pass(engine, cache, ids, some).logits[:, -1].clone()
    return logits


def attention_from(engine: Engine, cache: Any, ids: Tensor, columns: Tensor) -> Tensor:
    """Compute these columns, and return the attention that they pay to each: (layers, columns, all)."""
    if upstream.is_eager(engine.model):
        layers = _pass(engine, cache, ids, columns, output_attentions=True).attentions
        weights = [layer[0].float().mean(0) for layer in layers]
    else:
        # Layers that borrow another's KV have no place in the cache.
        depth = max(len(cache.layers), upstream.text_config(engine.model).num_hidden_layers)
        with recording_weights(last_layer=depth - 1) as recorded:
            _pass(engine, cache, ids, columns)
        weights = list(recorded.values())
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
