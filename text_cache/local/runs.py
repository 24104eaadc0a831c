"""Prefixes as chains of runs: exact to the token, stored once, and never rewritten.

A run holds the tokens and KV from a position p to the next multiple of `RUN_TOKENS`, or to the end of its
prompt. Its key is a hash of tokens[0..p]: the prefix and the run's own first token. A prompt that parts from
a run in the middle starts a new run there, so nothing is ever split.
"""

import hashlib
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cache_core import Cache
from cache_core.forks import ForkSafeLock
from text_cache.local.divergence import SHOWN_TOKENS, Decode, Divergence
from text_cache.local.rates import Rates

RUN_TOKENS = 32
READ_TOKENS = 16 * RUN_TOKENS  # Enough runs for all readers, and few enough to leave a slow store early.
RECENT_SEQUENCES = 64

Tokens = NDArray[np.int32]
Payload = tuple[Any, ...]  # KV in an engine's own form: tensors or arrays, each with `.nbytes`.


class Run(NamedTuple):
    tokens: Tokens
    tensors: Payload


def run_bytes(tokens: int, tensor_bytes: Sequence[int]) -> int:
    """Count the stored header too, so that what fits a budget in memory fits it on disk."""
    return 128 + 4 * tokens + sum(96 + size for size in tensor_bytes)


def chain_bytes(tokens: int, token_bytes: Sequence[int]) -> int:
    """Estimate the size of the runs for a sequence, allowing for a few that end early."""
    header = run_bytes(0, [0 for _ in token_bytes])
    return tokens * (4 + sum(token_bytes)) + (tokens // RUN_TOKENS + 4) * header


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class Keys:
    """The keys along one sequence, in time linear in its length."""

    def __init__(self, root: str, tokens: Tokens) -> None:
        self.tokens = tokens
        digest = hashlib.sha256(root.encode())
        self._before_block = [digest.copy()]
        for start in range(0, len(tokens), RUN_TOKENS):
            digest.update(self._bytes(start, start + RUN_TOKENS))
            self._before_block.append(digest.copy())

    def at(self, position: int) -> str:
        block = position // RUN_TOKENS
        digest = self._before_block[block].copy()
        digest.update(self._bytes(block * RUN_TOKENS, position + 1))
        return digest.hexdigest()

    def _bytes(self, start: int, end: int) -> bytes:
        return self.tokens[start:end].astype("<i4").tobytes()


class Step(NamedTuple):
    """The part of a run that a sequence agrees with."""

    key: str
    run: Run
    start: int
    end: int


@dataclass
class PrefixMatch:
    """The runs that cover the start of a sequence, root first."""

    steps: list[Step] = field(default_factory=list)
    from_store: bool = False
    skips_store: bool = False  # The store may have more, but computing that is quicker.

    @property
    def length(self) -> int:
        return self.steps[-1].end if self.steps else 0


class Prefixes:
    """Finds and stores prefixes. A `root` stands for the model and the salt."""

    def __init__(self, cache: Cache[Run], rates: Rates | None = None) -> None:
        self.cache, self.rates = cache, rates
        # Every root may start from this one's runs, and stores only what follows them, under its own keys.
        # Set it only where all roots are of one model that never changes, and of plain prompts.
        self.shared_root: str | None = None
        self._storing = ForkSafeLock()
        # No key leads from a run to those behind it, so only these can explain a miss at a run's start.
        self._recent: deque[tuple[str, Tokens]] = deque(maxlen=RECENT_SEQUENCES)

    def __reduce__(self) -> tuple[type[Self], tuple[Cache[Run], Rates | None]]:
        return type(self), (self.cache, self.rates)  # A pickle holds no prompts.

    def match(self, root: str, tokens: Tokens) -> PrefixMatch:
        """Find the longest cached prefix that is quicker to load than to compute."""
        keys = Keys(root, tokens)
        path = self._follow(keys, PrefixMatch())
        if self.shared_root is not None:
            shared = self._follow(Keys(self.shared_root, tokens), PrefixMatch())
            if shared.steps and self._follow(keys, shared).length > path.length:
                path = shared
        if path.skips_store:
            self.cache.count({"slow_store_skips": 1})
        return path

    def divergence(
        self, root: str, tokens: Tokens, path: PrefixMatch, decode: Decode | None
    ) -> Divergence | None:
        """Tell where `tokens`, whose match is `path`, left a stored sequence. Ask before storing them.

        There is no such place if they are all cached, or only go on from the end of a stored sequence.
        """
        position = path.length
        if position >= len(tokens) or not len(stored := self._other_branch(root, tokens, path)):
            return None
        shared, own = tokens[max(position - SHOWN_TOKENS, 0) : position], tokens[position:][:SHOWN_TOKENS]
        return Divergence(position, shared.tolist(), own.tolist(), stored[:SHOWN_TOKENS].tolist(), decode)

    def store(
        self,
        root: str,
        tokens: Tokens,
        matched: PrefixMatch,
        token_bytes: Sequence[int],
        read: Callable[[int, int], Payload],
    ) -> int:
        """Store what follows `matched`, as far as the budget allows, and return the length now cached.

        `read(start, end)` copies out the KV of those positions. `token_bytes` is its size for one token.
        """
        keys = Keys(root, tokens)
        # Two threads that found the same gap would otherwise write different runs under one key.
        with self._storing:
            if len(tokens):
                self._recent.appendleft((root, tokens.copy()))
            path = self._follow(keys, PrefixMatch(list(matched.steps), skips_store=matched.skips_store))
            spans = self._spans_that_fit(path, len(tokens), token_bytes)
            if spans:
                self.touch(path)
            for start, end in reversed(spans):
                self.cache.put(keys.at(start), Run(tokens[start:end].copy(), read(start, end)))
            self.touch(path)
        return spans[-1][1] if spans else path.length

    def touch(self, path: PrefixMatch) -> None:
        """Mark a path as used from its leaf up, so that LRU evicts leaves before their parents."""
        self.cache.touch([step.key for step in reversed(path.steps)])

    def _other_branch(self, root: str, tokens: Tokens, path: PrefixMatch) -> Tokens:
        """Return the tokens with which a stored sequence goes on from the end of `path`, if any are known."""
        position, last = path.length, path.steps[-1] if path.steps else None
        in_run = last.run.tokens[position - last.start :] if last else tokens[:0]
        if not len(in_run) and position % RUN_TOKENS:  # A run ends early only where its sequence did.
            return in_run
        recent = [other for its_root, other in self._recent.copy() if its_root == root]
        lengths = [shared_length(other, tokens) for other in recent]
        if max(lengths, default=-1) != position:  # A longer one was evicted, which is no divergence.
            return in_run
        nearest = [other for other, length in zip(recent, lengths, strict=True) if length == position]
        if any(len(other) == position for other in nearest):
            return tokens[:0]
        latest = nearest[0]
        is_stored = len(in_run) and latest[position] == in_run[0]
        if is_stored or self.cache.peek_many([Keys(root, latest[: position + 1]).at(position)])[0]:
            return latest[position:]
        return in_run

    def _follow(self, keys: Keys, path: PrefixMatch) -> PrefixMatch:
        tokens, began, loaded = keys.tokens, time.perf_counter(), 0
        asked: dict[int, str] = {}
        runs: dict[str, Run] = {}
        fetched: set[str] = set()
        while (start := path.length) < len(tokens):
            if start not in asked:
                # Most runs start at a multiple of RUN_TOKENS, so one read fetches a stretch of the path.
                aligned = range(start + -start % RUN_TOKENS, len(tokens), RUN_TOKENS)
                starts = [start, *aligned[: READ_TOKENS // RUN_TOKENS]]
                wanted = {place: keys.at(place) for place in starts if place not in asked}
                more, more_fetched = self._read(list(wanted.values()), path, len(tokens) - start)
                asked |= wanted
                runs |= more
                fetched |= more_fetched
                if self.rates and (new := sum(len(more[key].tokens) for key in more_fetched)):
                    loaded += new
                    self.rates.note_loading(loaded, time.perf_counter() - began, len(tokens))
            key = asked[start]
            if key not in runs or not (agreeing := shared_length(runs[key].tokens, tokens[start:])):
                break
            path.steps.append(Step(key, runs[key], start, start + agreeing))
            path.from_store |= key in fetched
        return path

    def _read(self, keys: list[str], path: PrefixMatch, remaining: int) -> tuple[dict[str, Run], set[str]]:
        """Read the next runs of a path, but only from memory if the remaining tokens are quicker computed."""
        runs, _ = self.cache.peek_many(keys, from_store=False)
        if len(runs) == len(keys):
            return runs, set()
        if self.rates and remaining > RUN_TOKENS and not path.skips_store:
            path.skips_store = self.rates.is_computing_quicker(remaining)
        return self.cache.peek_many(keys, from_store=not path.skips_store)

    def _spans_that_fit(
        self, path: PrefixMatch, length: int, token_bytes: Sequence[int]
    ) -> list[tuple[int, int]]:
        def size(tokens: int) -> int:
            return run_bytes(tokens, [tokens * size for size in token_bytes])

        spans, start = [], path.length
        if start >= length:
            return []
        room = self.cache.capacity - sum(size(len(step.run.tokens)) for step in path.steps)
        while start < length:
            end = min(start - start % RUN_TOKENS + RUN_TOKENS, length)
            if size(end - start) > room:
                if (fitting := int((room - size(0)) // (size(1) - size(0)))) > 0:
                    spans.append((start, start + fitting))
                warnings.warn(
                    "A prompt's KV exceeds the cache's budget, so only its start is kept.", stacklevel=1
                )
                break
            spans.append((start, end))
            room -= size(end - start)
            start = end
        return spans
