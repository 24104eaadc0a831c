"""Moving prefixes between the cache and llama-server's slots. Every call here blocks."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cache_core import Budget, make_key, packing
from cache_core.budget import GB
from cache_core.digests import Digests
from cache_core.stores.locations import Location
from text_cache.local.chat_model import SHARED_SALT
from text_cache.local.divergence import Divergence
from text_cache.local.runs import Prefixes, PrefixMatch, Run, Tokens, shared_length
from text_cache.local.snapshots import START, STATE_BYTES_PER_TOKEN, Snapshot, Snapshots
from text_cache.local.storage import DAY, RunCodec, open_kv_cache
from text_cache.local.usage import Usage
from text_cache.server.errors import ApiError
from text_cache.server.llama.process import LlamaServer
from text_cache.server.llama.prompts import Prompt, prompt_of
from text_cache.server.llama.slot_files import Layout, SlotFile

BYTES_PER_SECOND = GB  # About how fast a slot is saved or restored.
PROBE = "".join(f"Crate {number} holds {number * 37 % 101} pears. " for number in range(40))
PROBE_TOKENS, TOLERANCE = 64, 0.02

logger = logging.getLogger(__name__)


class SlotCodec(RunCodec):
    engine = "llama-server"

    def encode(self, value: Run) -> bytes:
        return packing.pack([value.tokens, *value.tensors])

    def decode(self, data: memoryview) -> Run:
        (tokens, *tensors), _ = packing.unpack(data)
        return Run(tokens.copy(), tuple(tensors))


class Stored(NamedTuple):
    """What the cache has of a prompt. A model with a state can resume only at the snapshot."""

    length: int
    path: PrefixMatch
    snapshot: Snapshot = START


class Reuse:
    """`layout` is None if the server failed its self-check, and nothing is then found or stored."""

    def __init__(self, server: LlamaServer, location: Location, budget: Budget, ttl: float = DAY) -> None:
        self.server, self.cache = server, open_kv_cache(SlotCodec(), location, budget, ttl)
        self.fingerprint = server.fingerprint(Digests(location))
        self.seconds_per_token = 0.0
        self.layout: Layout | None = None
        try:
            self.layout = self._self_check()
        except (ValueError, OSError, ApiError) as error:
            reason = str(error).rstrip(".")
            logger.warning("No prefix is stored, since llama-server failed the self-check: %s.", reason)
        self.can_pin_messages = self._can_pin_messages()
        self._prefixes = Prefixes(self.cache)
        self._prefixes.shared_root = self.root(SHARED_SALT)

    def root(self, salt: str) -> str:
        return make_key(self.fingerprint, repr(self.layout), salt)

    def repays(self, tokens: int, length: int) -> bool:
        """Tell whether computing these tokens takes longer than moving a slot of that length."""
        size = length * self.layout.token_bytes if self.layout else np.inf
        return tokens * self.seconds_per_token > size / BYTES_PER_SECOND

    def find(self, prompt: Prompt) -> Stored:
        if not self.layout or self.server.has_changed():
            return Stored(0, PrefixMatch())
        path = self._prefixes.match(prompt.root, prompt.tokens)
        length = max(min(path.length, len(prompt.tokens) - 1), 0)  # The last token gives the logits.
        if not self.layout.has_state:
            return Stored(length, path)
        snapshot = Snapshots(self._prefixes, prompt.root).latest(prompt.tokens, length)
        return Stored(snapshot.length, path, snapshot)

    def divergence(self, prompt: Prompt) -> Divergence | None:
        def decode(tokens: list[int]) -> str:
            return str(self.server.call("/detokenize", {"tokens": tokens})["content"])

        path = self.find(prompt).path
        return copy.copy(self._prefixes.divergence(prompt.root, prompt.tokens, path, decode))

    def restore(self, slot: int, prompt: Prompt, stored: Stored) -> None:
        layout, tokens = self.layout, prompt.tokens[: stored.length]
        assert layout
        steps = [step for step in stored.path.steps if step.start < stored.length]
        runs = [step.run.tensors[0][: min(step.end, stored.length) - step.start] for step in steps]
        state = stored.snapshot.state[0] if stored.snapshot.length else None
        keys = [stored.snapshot.key, *(step.key for step in steps)]
        self._load_entries(slot, keys, lambda file: layout.write(file, tokens, runs, state))

    def restore_images(self, slot: int, prompt: Prompt) -> bool:
        """Load the whole slot that shares most of the prompt's images, if one is stored."""
        for key in reversed(prompt.image_keys):
            if whole := self.cache.peek_many([key])[0].get(key):
                self._load_entries(slot, [key], whole.tensors[0].tofile)
                return True
        return False

    def erase(self, slot: int) -> None:
        self.server.call(f"/slots/{slot}?action=erase", {})

    def save(self, slot: int, prompt: Prompt) -> Tokens:
        """Store what is new in a slot that last served `prompt`, and return the slot's tokens."""
        try:
            saved = self._saved(slot)
            if saved.layout == self.layout and not self.server.has_changed():
                self._store(prompt, saved)
            return saved.tokens
        except (ValueError, OSError, ApiError) as error:
            self.cache.count({"failed_saves": 1})
            logger.warning("A prefix wasn't stored: %s", error)
            return prompt.tokens

    def warm_shared(self, system: str) -> Usage:
        """Store, for all callers, what every prompt with this system text starts with."""
        root, opening = self.root(SHARED_SALT), {"role": "system", "content": system}
        bodies = [{"messages": [opening, {"role": "user", "content": text}]} for text in "A9"]
        first, second = (prompt_of(self.server, root, "/v1/chat/completions", body).tokens for body in bodies)
        if not self.layout or not (length := shared_length(first, second)):
            raise ValueError("llama-server can't store a system text for this model.")
        if (stored := self.find(Prompt(root, first[: length + 1]))).length:
            self.restore(0, Prompt(root, first), stored)
        if stored.length < length:
            self._complete(first[:length])
        self._store(Prompt(root), self._saved(0))
        self.cache.flush()
        return Usage(stored.length, length - stored.length)

    def _store(self, prompt: Prompt, saved: SlotFile) -> None:
        root, tokens, token_bytes = prompt.root, saved.tokens, [saved.layout.token_bytes]
        if prompt.image_keys:  # An image's cells can't be told from its tokens, so the file is kept whole.
            self.cache.put(prompt.image_keys[-1], Run(tokens[:0].copy(), (saved.data.copy(),)))
        path = self._prefixes.match(root, tokens)
        if saved.layout.has_state:
            snapshots = Snapshots(self._prefixes, root)
            resumed = snapshots.latest(tokens, path.length)
            taken, last = {}, resumed.length
            for length, state in sorted(saved.states.items()):
                if length - last > state.nbytes // STATE_BYTES_PER_TOKEN:
                    taken[length], last = (state.copy(),), length
            tokens = tokens[: snapshots.store(tokens, taken, token_bytes, path, resumed)]
        self._prefixes.store(root, tokens, path, token_bytes, lambda start, end: (saved.cut(start, end),))

    def _self_check(self) -> Layout:
        """Save, cut, rebuild and restore into a used slot. The next token's odds must be as before."""
        probe = np.array(self.server.call("/tokenize", {"content": PROBE, "add_special": True})["tokens"])
        prefix, prompt = probe[:PROBE_TOKENS], probe[: PROBE_TOKENS + 8]
        self.seconds_per_token = self._complete(prefix)["timings"]["prompt_per_token_ms"] / 1000
        expected, saved = self._complete(prompt), self._saved(0)
        if saved.layout.has_state and len(prefix) not in saved.states:
            raise ValueError("it saves no checkpoints, as with --swa-full or in an old build")
        self._complete(probe[-16:])
        runs, state = [saved.cut(0, 7), saved.cut(7, len(prefix))], saved.states.get(len(prefix))
        self._load(0, lambda file: saved.layout.write(file, prefix, runs, state))
        actual = self._complete(prompt)
        self.erase(0)
        if actual["timings"]["cache_n"] != len(prefix):
            raise ValueError("it doesn't reuse a restored prefix")
        if not np.allclose(_odds(actual), _odds(expected), atol=TOLERANCE):
            raise ValueError("a restored prefix changes its answer")
        return saved.layout

    def _can_pin_messages(self) -> bool:
        """Many builds drop `id_slot` from the Messages API, and would pick another caller's slot."""
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "id_slot": 0}
        try:
            for _ in range(2):  # Left to itself, it picks the least recently used, which may be ours once.
                self.server.call("/v1/messages", body)
                if not self.server.call("/slots/0?action=erase", {})["n_erased"]:
                    return False
        except ApiError:
            return False
        return True

    def _complete(self, tokens: Tokens) -> Any:
        body = {"prompt": tokens.tolist(), "id_slot": 0, "n_predict": 1, "n_probs": 10, "temperature": 0}
        return self.server.call("/completion", body)

    def _saved(self, slot: int) -> SlotFile:
        with self._file(slot) as file:
            self.server.call(f"/slots/{slot}?action=save", {"filename": file.name})
            return SlotFile(file)

    def _load(self, slot: int, write: Callable[[Path], object]) -> None:
        with self._file(slot) as file:
            write(file)
            self.server.call(f"/slots/{slot}?action=restore", {"filename": file.name})

    def _load_entries(self, slot: int, keys: list[str], write: Callable[[Path], object]) -> None:
        """A failure leaves the slot empty. Rejected entries go, so that good ones can take their place."""
        try:
            self._load(slot, write)
        except (ValueError, OSError, ApiError) as error:
            self.cache.count({"rejected_runs": 1})
            if not isinstance(error, OSError):  # Also if the server died, since they may have killed it.
                self.cache.delete_many(keys)
            self.erase(slot)

    @contextmanager
    def _file(self, slot: int) -> Iterator[Path]:
        file = self.server.folder / f"slot-{slot}"
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)


def _odds(completion: Any) -> list[float]:
    return [token["logprob"] for token in completion["completion_probabilities"][0]["top_logprobs"]]
