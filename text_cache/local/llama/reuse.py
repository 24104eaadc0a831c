"""Moving a prompt's runs and snapshots between the cache and a llama.cpp context."""

import copy
from functools import partial

import llama_cpp
import numpy as np
from llama_cpp import Llama

from cache_core import Cache, make_key, packing
from text_cache.local.llama import context, upstream
from text_cache.local.llama.pieces import has_texts, text_of
from text_cache.local.llama.support import Layout
from text_cache.local.runs import Payload, Prefixes, PrefixMatch, Run, Step, Tokens, shared_length
from text_cache.local.snapshots import MIN_STOP_GAP, START, Snapshots, stops
from text_cache.local.storage import RunCodec
from text_cache.local.usage import Usage, count_reuse


class StateCodec(RunCodec):
    """A run's payload is one array: the bytes that llama.cpp wrote for its tokens, or for a snapshot."""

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
        self._token_bytes = [layout.state_bytes(1)]  # With a header each, so no run exceeds its estimate.

    def restore(self, llama: Llama, prompt: Tokens, salt: str | None) -> tuple[Usage, PrefixMatch]:
        """Bring in what the cache has of a prompt beyond the resident tokens, and count the request.

        The stock `generate` then finds the prefix in the context, and computes only the rest.
        """
        root = self._root(salt)
        path = self._prefixes.match(root, prompt)
        vocabulary = llama_cpp.llama_model_get_vocab(llama.model)
        decode = partial(text_of, vocabulary) if has_texts(vocabulary) else None
        divergence = self._prefixes.divergence(root, prompt, path, decode)
        cached, restored = self._resume(llama, prompt, root, path)
        # A copy is decoded now, and so can be read after the model has been closed.
        usage = Usage(cached, len(prompt) - cached, copy.copy(divergence) if cached <= path.length else None)
        hit = cached > 0
        count_reuse(
            self._cache, usage, hits=int(hit), hot_hits=int(hit and not (restored and path.from_store))
        )
        return usage, path

    def advance(self, llama: Llama, prompt: Tokens, path: PrefixMatch) -> None:
        """Compute a restored prompt up to its last snapshot. A model that needs none has nothing to do."""

    def store(self, llama: Llama, tokens: Tokens, salt: str | None, path: PrefixMatch) -> None:
        """Cut out the runs of these resident tokens that follow `path`. Another thread writes them."""
        steps = [step for step in path.steps if step.end <= len(tokens)]
        self._prefixes.store(
            self._root(salt),
            tokens,
            PrefixMatch(steps),
            self._token_bytes,
            lambda start, end: (context.cut(llama, start, end),),
        )

    def _root(self, salt: str | None) -> str:
        sizes = self._layout.header_bytes, self._layout.token_bytes
        return make_key(self._fingerprint, str(sizes), *(() if salt is None else (salt,)))

    def _resume(self, llama: Llama, prompt: Tokens, root: str, path: PrefixMatch) -> tuple[int, bool]:
        """Return how many of the prompt's tokens the context now serves, and whether any were loaded."""
        resident = _reusable(llama, prompt)
        # The last token is computed again, because its logits aren't stored.
        if (wanted := min(path.length, len(prompt) - 1)) <= resident:
            return resident, False
        self._load(llama, path, resident, wanted)
        return llama.n_tokens, True

    def _load(self, llama: Llama, path: PrefixMatch, resident: int, wanted: int) -> None:
        steps = [step for step in path.steps if resident < min(step.end, wanted) and step.start < wanted]
        # Whole runs replace a resident part, so that cells stay in the order that a fresh context gives them.
        context.truncate(llama, steps[0].start if steps else wanted)
        for step in steps:
            if not self._append(llama, step):
                del path.steps[[other.key for other in path.steps].index(step.key) :]
                self._reject(step.key)
                return
            if llama.n_tokens > (end := min(step.end, wanted)):
                context.truncate(llama, end)

    def _reject(self, key: str) -> None:
        self._cache.delete(key)
        self._cache.count({"rejected_runs": 1})

    def _append(self, llama: Llama, step: Step) -> bool:
        tokens, (state,) = step.run
        return (
            state.nbytes == self._layout.state_bytes(len(tokens))
            and step.start + len(tokens) <= llama.n_ctx()
            and context.append(llama, state, tokens)
        )


class SnapshotReuse(Reuse):
    """For a model with recurrent layers. It holds the current request's snapshots until they are stored."""

    _resumed = START
    _taken: dict[int, Payload]

    def advance(self, llama: Llama, prompt: Tokens, path: PrefixMatch) -> None:
        vocabulary, start = llama_cpp.llama_model_get_vocab(llama.model), llama.n_tokens
        ends = [
            token for token in set(prompt[start:].tolist()) if llama_cpp.llama_vocab_is_eog(vocabulary, token)
        ]
        for stop in stops(prompt, start, path.length, ends, self._layout.snapshot_bytes):
            llama.eval(prompt[llama.n_tokens : stop].tolist())
            self._take(llama)

    def store(self, llama: Llama, tokens: Tokens, salt: str | None, path: PrefixMatch) -> None:
        if len(tokens) == llama.n_tokens >= MIN_STOP_GAP:
            self._take(llama)
        taken = {length: state for length, state in self._taken.items() if length <= len(tokens)}
        snapshots = Snapshots(self._prefixes, self._root(salt))
        length = snapshots.store(tokens, taken, self._token_bytes, path, self._resumed)
        self._taken, self._resumed = {}, START
        super().store(llama, tokens[:length], salt, path)

    def _take(self, llama: Llama) -> None:
        if context.has_current_state(llama):
            self._taken[llama.n_tokens] = (context.snapshot(llama),)

    def _resume(self, llama: Llama, prompt: Tokens, root: str, path: PrefixMatch) -> tuple[int, bool]:
        self._taken, self._resumed = {}, START
        snapshots, resident = Snapshots(self._prefixes, root), _reusable(llama, prompt)
        cached = resident if resident == llama.n_tokens and context.has_current_state(llama) else 0
        limit = min(path.length, len(prompt) - 1)
        while limit > cached and (snapshot := snapshots.latest(prompt, limit)).length > cached:
            self._load(llama, path, resident, snapshot.length)
            if llama.n_tokens == snapshot.length:
                if context.resume(llama, *snapshot.state):
                    self._resumed = snapshot
                    path.from_store |= snapshot.from_store
                    return snapshot.length, True
                self._reject(snapshot.key)
            cached, resident, limit = 0, 0, min(path.length, snapshot.length - 1)
        return cached, False


def _reusable(llama: Llama, prompt: Tokens) -> int:
    """Count the resident tokens that the stock `generate` would not compute again."""
    shared = shared_length(resident_tokens(llama), prompt)
    if shared == len(prompt) == llama.n_tokens and upstream.has_fresh_logits(llama):
        return shared
    return min(shared, len(prompt) - 1)
