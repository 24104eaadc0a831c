"""Whether a model's KV can be cut into runs and put back."""

from typing import NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import Llama

from text_cache.local.llama import context, upstream
from text_cache.local.runs import RUN_TOKENS

TOLERANCE = 1e-4  # The same computation is repeated, so only a GPU's order of sums may differ.
# Their memories pool several tokens in a cell, and llama.cpp ends the process if asked for a range of one.
POOLING_ARCHITECTURES = ("deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp")


class Layout(NamedTuple):
    """The size of the state that llama.cpp writes for a range of tokens, and of any snapshot."""

    header_bytes: int
    token_bytes: int
    snapshot_bytes: int

    def state_bytes(self, tokens: int) -> int:
        return self.header_bytes + tokens * self.token_bytes


def known_obstacle(llama: Llama) -> str | None:
    """Name what rules out reuse, of the things that a short trial would not show. It needs no context."""
    model, settings = llama.model, llama.context_params
    if llama.model_params.vocab_only:
        return "no weights"
    window = llama_cpp.llama_model_n_swa(model)
    obstacles = {
        "embeddings": settings.embeddings,
        "context of one token": settings.n_ctx == 1,
        "logits_all": upstream.keeps_all_logits(llama),  # Logits aren't stored.
        "pooled attention": upstream.architecture(llama) in POOLING_ARCHITECTURES,
        # llama.cpp writes only the cells in a range's last window, and keeps older ones only with `swa_full`.
        "sliding window": window > 0 and (window < RUN_TOKENS or not settings.swa_full),
        "non-causal attention": settings.attention_type == llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL
        or llama_cpp.llama_model_has_encoder(model)
        or llama_cpp.llama_model_is_diffusion(model),
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def try_reuse(llama: Llama) -> Layout | str:
    """Check that restored KV and state give the original's logits. Return their layout, or why not."""
    causal = f"{upstream.architecture(llama)}.attention.causal"
    if llama.metadata.get(causal) == "false" or (llama.kv_overrides or {}).get(causal) is False:
        return "non-causal attention"
    if not llama_cpp.llama_get_memory(llama.ctx):
        return "no KV"
    tokens = np.linspace(0, llama.n_vocab() - 1, 7, dtype=np.int32)[1:-1]
    try:
        llama.eval(tokens[:4].tolist())
        head, tail = context.cut(llama, 0, 3), context.cut(llama, 3, 4)
        state = context.snapshot(llama) if context.has_recurrent_layers(llama) else None
        llama.eval(tokens[4:].tolist())
        expected = context.last_logits(llama)
        context.erase(llama)
        if not (context.append(llama, head, tokens[:3]) and context.append(llama, tail, tokens[3:4])):
            return "failed self-check"
        if state is not None and not context.resume(llama, state):
            return "failed self-check"
        llama.eval(tokens[4:].tolist())
        if not np.allclose(context.last_logits(llama), expected, rtol=0, atol=TOLERANCE):
            return "failed self-check"
    except RuntimeError:
        return "failed self-check"
    finally:
        context.erase(llama)
    token_bytes = (head.nbytes - tail.nbytes) // 2
    return Layout(tail.nbytes - token_bytes, token_bytes, 0 if state is None else state.nbytes)
