"""Whether a model's KV can be cut into runs and put back."""

from typing import NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import Llama

from text_cache.local.llama import context, upstream

TOLERANCE = 1e-4  # The same computation is repeated, so only a GPU's order of sums may differ.


class Layout(NamedTuple):
    """The size of the state that llama.cpp writes for a range of tokens."""

    header_bytes: int
    token_bytes: int

    def state_bytes(self, tokens: int) -> int:
        return self.header_bytes + tokens * self.token_bytes


def known_obstacle(llama: Llama) -> str | None:
    """Name what rules out reuse, of the things that a short trial would not show. It needs no context."""
    model, settings = llama.model, llama.context_params
    if llama.model_params.vocab_only:
        return "no weights"
    obstacles = {
        "embeddings": settings.embeddings,
        "context of one token": settings.n_ctx == 1,
        "logits_all": upstream.keeps_all_logits(llama),  # Logits aren't stored.
        "hybrid model": llama_cpp.llama_model_is_hybrid(model),
        "recurrent model": llama_cpp.llama_model_is_recurrent(model),
        "sliding window": llama_cpp.llama_model_n_swa(model) > 0,
        "non-causal attention": settings.attention_type == llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL
        or llama_cpp.llama_model_has_encoder(model)
        or llama_cpp.llama_model_is_diffusion(model),
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def try_reuse(llama: Llama) -> Layout | str:
    """Check that restored KV gives the logits that the original gave. Return its layout, or why not."""
    architecture = llama.metadata.get("general.architecture")
    causal = f"{architecture}.attention.causal"
    if llama.metadata.get(causal) == "false" or (llama.kv_overrides or {}).get(causal) is False:
        return "non-causal attention"
    if not llama_cpp.llama_get_memory(llama.ctx):
        return "no KV"
    tokens = np.linspace(0, llama.n_vocab() - 1, 7, dtype=np.int32)[1:-1]
    try:
        llama.eval(tokens[:4].tolist())
        three, one = context.cut(llama, 0, 3), context.cut(llama, 3, 4)
        llama.eval(tokens[4:].tolist())
        expected = context.last_logits(llama)
        context.erase(llama)
        if not (context.append(llama, three, tokens[:3]) and context.append(llama, one, tokens[3:4])):
            return "failed self-check"
        llama.eval(tokens[4:].tolist())
        if not np.allclose(context.last_logits(llama), expected, rtol=0, atol=TOLERANCE):
            return "failed self-check"
    except RuntimeError:
        return "failed self-check"
    finally:
        context.erase(llama)
    token_bytes = (three.nbytes - one.nbytes) // 2
    return Layout(one.nbytes - token_bytes, token_bytes)
