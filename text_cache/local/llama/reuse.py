"""Moving a prompt's runs between the cache and a llama.cpp context."""

import copy
from functools import partial

import llama_cpp
import numpy as np
from llama_cpp import Llama

from cache_core import Cache, make_key, packing
from text_cache.local.llama import context, upstream
from text_cache.local.llama.pieces import has_texts, text_of
from text_cache.local.llama.support import Layout
from text_cache.local.runs import Prefixes, PrefixMatch, Run, Step, Tokens, shared_length
from text_cache.local.storage import RunCodec
from text_cache.local.usage import Usage, count_reuse


class StateCodec(RunCodec):
    """A run's payload is one array: the bytes that llama.cpp wrote for its tokens."""

    engine = "llama.cpp"

    def encode(self, value: Run) -> bytes:
        return packing.pack([value.tokens, *value.tensors])

    def decode(self, data: memoryview) -> Run:
        (tokens, state), _ = packing.unpack(data)
        return Run(tokens.copy(), (state,))


def resident_tokens(llama: Llama) -> Tokens:
    return np.asarray(llama.input_ids[: llama.n_tokens], np.int32)


class Reuse:
    """One model's runs. It keeps no reference to the model, whose memory is freed once it is dropped."""

    def __init__(self, cache: Cache[Run], fingerprint: str, layout: Layout) -> None:
        self._cache, self._prefixes = cache, Prefixes(cache)
        self._fingerprint, self._layout = fingerprint, layout

    def restore(self, llama: Llama, prompt: Tokens, salt: str | None) -> tuple[Usage, PrefixMatch]:
        """Bring in what the cache has of a prompt beyond the resident tokens, and count the request.

        The stock `generate` then finds the prefix in the context, and computes only the rest.
        """
        root = self._root(salt)
        path = self._prefixes.match(root, prompt)
        vocabulary = llama_cpp.llama_model_get_vocab(llama.model)
        decode = partial(text_of, vocabulary) if has_texts(vocabulary) else None
        divergence = self._prefixes.divergence(root, prompt, path, decode)
        cached = _reusable(llama, prompt)
        # The last token is computed again, because its logits aren't stored.
        restoring = (wanted := min(path.length, len(prompt) - 1)) > cached
        if restoring:
            self._load(llama, path, cached, wanted)
            cached = llama.n_tokens
        # A copy is decoded now, and so can be read after the model has been closed.
        usage = Usage(cached, len(prompt) - cached, copy.copy(divergence) if cached <= path.length else None)
        hit = cached > 0
        count_reuse(
            self._cache, usage, hits=int(hit), hot_hits=int(hit and not (restoring and path.from_store))
        )
        return usage, path

    def store(self, llama: Llama, tokens: Tokens, salt: str | None, path: PrefixMatch) -> None:
        """Cut out the runs of these resident tokens that follow `path`. Another thread writes them."""
        steps = [step for step in path.steps if step.end <= len(tokens)]
        token_bytes = self._layout.state_bytes(1)  # With a header each, so that no run exceeds its estimate.
        self._prefixes.store(
            self._root(salt),
            tokens,
            PrefixMatch(steps),
            [token_bytes],
            lambda start, end: (context.cut(llama, start, end),),
        )

    def _root(self, salt: str | None) -> str:
        return make_key(self._fingerprint, str(tuple(self._layout)), *(() if salt is None else (salt,)))

    def _load(self, llama: Llama, path: PrefixMatch, resident: int, wanted: int) -> None:
        steps = [step for step in path.steps if step.end > resident and step.start < wanted]
        # Whole runs replace a resident part, so that cells stay in the order that a fresh context gives them.
        context.truncate(llama, steps[0].start)
        for step in steps:
            if not self._append(llama, step):
                del path.steps[[other.key for other in path.steps].index(step.key) :]
                self._cache.delete(step.key)
                self._cache.count({"rejected_runs": 1})
                return
            if llama.n_tokens > (end := min(step.end, wanted)):
                context.truncate(llama, end)

    def _append(self, llama: Llama, step: Step) -> bool:
        tokens, (state,) = step.run
        return (
            state.nbytes == self._layout.state_bytes(len(tokens))
            and step.start + len(tokens) <= llama.n_ctx()
            and context.append(llama, state, tokens)
        )


def _reusable(llama: Llama, prompt: Tokens) -> int:
    """Count the resident tokens that the stock `generate` would not compute again."""
    shared = shared_length(resident_tokens(llama), prompt)
    if shared == len(prompt) == llama.n_tokens and upstream.has_fresh_logits(llama):
        return shared
    return min(shared, len(prompt) - 1)
