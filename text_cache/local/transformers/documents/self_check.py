"""Trying a model on a few tokens, to see whether its KV can be moved and computed again."""

import torch

from text_cache.local.transformers import upstream
from text_cache.local.transformers.documents.recompute import attention_from
from text_cache.local.transformers.documents.rotation import Rotation, find_rotations, streams_of
from text_cache.local.transformers.kv.batch import Batch
from text_cache.local.transformers.kv.engine import Engine
from text_cache.local.transformers.kv.layers import Layers, Unsupported
from text_cache.local.transformers.kv.workspace import Workspace

PROBE_TOKENS, PROBE_DISTANCE = 6, 100


@torch.no_grad()
def self_check(engine: Engine, layers: Layers, must_move: bool) -> list[Rotation | None] | None:
    """Return how each stream of KV moves, or None if they don't. Raise `Unsupported` for an unfit model."""
    model, limit = engine.model, upstream.plain_positions(engine.model)
    if must_move and upstream.changes_with_length(model):
        raise Unsupported(f"a window, or RoPE that changes, sets in after {limit:,} tokens")
    vocabulary, distance = upstream.vocabulary_size(model), min(PROBE_DISTANCE, limit - PROBE_TOKENS)
    ids = torch.linspace(vocabulary // 8, vocabulary // 2, PROBE_TOKENS).long()[None].to(model.device)
    places = (Batch.of(ids, positions=torch.arange(PROBE_TOKENS)[None] + start) for start in (0, distance))
    here, there = (streams_of(engine.forward(batch, use_cache=True)[upstream.CACHE]) for batch in places)
    tolerance = 0.15 if upstream.precision() or model.dtype.itemsize < 4 else 2e-3
    # Frequencies that follow the length may have been rewritten by a long request.
    rotations = None if engine.rope_threshold else find_rotations(model, here, there, distance, tolerance)
    if must_move and rotations is None:
        raise Unsupported("its positions can't be moved, which takes rotary embeddings (RoPE)")
    cache = layers.cache_in(Workspace(layers.layout, 1, PROBE_TOKENS), PROBE_TOKENS, PROBE_TOKENS)
    columns = torch.arange(1, PROBE_TOKENS, 2)
    for stream, goal in zip(streams_of(cache), here, strict=True):
        stream.copy_(goal)[:, :, columns] = 0
    try:
        attention_from(engine, cache, ids, columns)
    except (RuntimeError, TypeError, ValueError) as error:  # Some build on a mask of two dimensions.
        raise Unsupported("it can't compute single tokens again") from error
    for stream, goal in zip(streams_of(cache), here, strict=True):
        if not (stream - goal).float().norm() <= tolerance * goal.float().norm():
            raise Unsupported("it can't compute single tokens again")
    return rotations
