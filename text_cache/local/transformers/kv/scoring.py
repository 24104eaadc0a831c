"""The log-probabilities of several continuations of one prefix."""

import copy
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.batch import Batch, token_matrix
from text_cache.local.transformers.kv.engine import Engine
from text_cache.local.transformers.kv.layers import Layers, stock_copy
from text_cache.local.transformers.kv.support import Forward

MAX_CONTINUATIONS = 100_000
# A pass has a row for each continuation, with logits for every token and its own copy of the prefix's KV.
MAX_PASS_TOKENS = 512
MAX_PASS_ROWS = 32
MAX_PASS_KV_BYTES = 2**29


def checked_continuations(engine: Engine, prefix: Batch, continuations: Any) -> list[Tensor]:
    """Check the continuations, and return each as one row of ids on the prefix's device."""
    if len(prefix.rows) > 1:
        raise ValueError(f"score takes one prefix, not a batch of {len(prefix.rows)}. Call it for each.")
    example = "Pass [tokenizer(text, add_special_tokens=False).input_ids for text in choices]."
    try:
        given = list(islice(continuations, MAX_CONTINUATIONS + 1))
    except TypeError as error:
        raise TypeError(f"Continuations are a list, not {type(continuations).__name__}. {example}") from error
    if not 0 < len(given) <= MAX_CONTINUATIONS:
        raise ValueError(f"Give from 1 to {MAX_CONTINUATIONS:,} continuations to score.")
    vocabulary, checked = upstream.vocabulary_size(engine.model), []
    for index, continuation in enumerate(given):
        try:
            (ids,) = token_matrix(continuation)
        except (TypeError, ValueError) as error:
            message = f"Continuation {index} is not one row of token ids, with at least one token. {example}"
            raise type(error)(message) from error
        Batch.of(ids[None]).check(vocabulary, None)
        if engine.context and prefix.columns + len(ids) > engine.context:
            raise ValueError(
                f"The prefix and continuation {index} have {prefix.columns + len(ids):,} tokens, "
                f"and this model's context is {engine.context:,}."
            )
        checked.append(ids.to(prefix.ids))
    return checked


def score_uncached(forward: Forward, prefix: Batch, continuations: list[Tensor]) -> Tensor:
    """Score each continuation with a full pass of its own."""

    def score(ids: Tensor) -> Tensor:
        whole = Batch.of(torch.cat([prefix.ids, ids[None]], dim=1))
        logits = forward(whole, use_cache=False, logits_to_keep=len(ids) + 1).logits
        return _log_probability(logits[0, -len(ids) - 1 : -1], ids)

    return torch.stack([score(ids) for ids in continuations])


def score_behind(
    forward: Forward, layers: Layers, prefix: Batch, cache: Any, logits: Tensor, continuations: list[Tensor]
) -> Tensor:
    """Score the continuations from the prefix's cache, which is left as it is, and its last logits."""
    firsts = torch.stack([ids[0] for ids in continuations]).to(logits.device)
    scores = logits.float().log_softmax(-1)[firsts]
    kv_bytes = prefix.columns * sum(layers.layout.token_bytes)
    max_rows = min(MAX_PASS_KV_BYTES // max(kv_bytes, 1), MAX_PASS_ROWS)
    for group in _passes(continuations, max_rows):
        # Padding on the right needs no mask, because no token looks ahead.
        fed = pad_sequence([continuations[index][:-1] for index in group], batch_first=True)
        batch = Batch.of(torch.cat([prefix.ids.expand(len(group), -1), fed], dim=1))
        branches = _in_rows(cache, layers, len(group))
        rows = forward(batch, prefix.columns, cache=branches, logits_to_keep=fed.shape[1]).logits
        for index, row in zip(group, rows, strict=True):
            rest = continuations[index][1:]
            scores[index] += _log_probability(row[: len(rest)], rest)
    return scores


def _passes(continuations: list[Tensor], max_rows: int) -> Iterator[list[int]]:
    """Group the indices of continuations of several tokens by length, so that little is padding."""
    lengths = [len(ids) for ids in continuations]
    waiting: Iterable[int] = (index for index, length in enumerate(lengths) if length > 1)
    waiting = iter(sorted(waiting, key=lengths.__getitem__, reverse=True))
    for longest in waiting:
        rows = min(max_rows, MAX_PASS_TOKENS // lengths[longest])
        yield [longest, *islice(waiting, max(rows - 1, 0))]


def _in_rows(cache: Any, layers: Layers, rows: int) -> Any:
    """Copy a cache with its one row repeated, as beam search would repeat it."""
    branches = stock_copy(cache)
    if layers.states:  # `stock_copy` shares recurrent layers, which a pass changes in place.
        branches = copy.deepcopy(branches)
        branches.reorder_cache(torch.zeros(rows, dtype=torch.long))
        return branches
    for layer in branches.layers:  # Views will do, because the pass copies them as it appends.
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = (kv.expand(rows, -1, -1, -1) for kv in (layer.keys, layer.values))
    return branches


def _log_probability(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, ids[:, None].to(logits.device, torch.long)).sum()
