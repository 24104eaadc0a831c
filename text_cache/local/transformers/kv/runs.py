"""Prefixes as chains of runs: exact to the token, stored once, and never rewritten.

A run holds the tokens and KV from a position p to the next multiple of `RUN_TOKENS`, or to the end of its
prompt. Its key is a hash of tokens[0..p]: the prefix and the run's own first token. A prompt that parts from
a run in the middle starts a new run there, so nothing is ever split.
"""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_core import Cache, Codec, packing
from cache_core.forks import ForkSafeLock

RUN_TOKENS = 32

Tokens = NDArray[np.int32]


class Run(NamedTuple):
    tokens: Tokens
    tensors: tuple[Tensor, ...]  # One for each group of a `Layout`: (streams, heads, tokens, width).


class RunCodec(Codec[Run]):
    def __init__(self, device: torch.device) -> None:
        self.device = device  # Where runs from a store are kept. A run serves a model on any device.

    def __deepcopy__(self, memo: object) -> Self:
        return self  # As its cache is.

    def encode(self, value: Run) -> bytes:
        # As bytes, because numpy has no bfloat16.
        arrays = [tensor.cpu().view(torch.uint8).numpy() for tensor in value.tensors]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in value.tensors]
        return packing.pack([value.tokens, *arrays], dtypes)

    def decode(self, data: memoryview) -> Run:
        (tokens, *arrays), dtypes = packing.unpack(data)
        tensors = (torch.from_numpy(a).view(getattr(torch, d)) for a, d in zip(arrays, dtypes, strict=True))
        return Run(tokens.copy(), tuple(tensor.to(self.device) for tensor in tensors))

    def size(self, value: Run) -> int:
        return run_bytes(len(value.tokens), [tensor.nbytes for tensor in value.tensors])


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

    @property
    def length(self) -> int:
        return self.steps[-1].end if self.steps else 0


class Prefixes:
    """Finds and stores prefixes. A `root` stands for the model and the salt."""

    def __init__(self, cache: Cache[Run]) -> None:
        self.cache = cache
        self._storing = ForkSafeLock()

    def match(self, root: str, tokens: Tokens) -> PrefixMatch:
        """Find the longest cached prefix."""
        return self._follow(Keys(root, tokens), PrefixMatch())

    def store(
        self,
        root: str,
        tokens: Tokens,
        matched: PrefixMatch,
        token_bytes: Sequence[int],
        read: Callable[[int, int], tuple[Tensor, ...]],
    ) -> int:
        """Store what follows `matched`, as far as the budget allows, and return the length now cached.

        `read(start, end)` copies out the KV of those positions. `token_bytes` is its size for one token.
        """
        keys = Keys(root, tokens)
        # Two threads that found the same gap would otherwise write different runs under one key.
        with self._storing:
            path = self._follow(keys, PrefixMatch(list(matched.steps)))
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

    def _follow(self, keys: Keys, path: PrefixMatch) -> PrefixMatch:
        tokens = keys.tokens
        # Most runs start at a multiple of RUN_TOKENS, so one read fetches nearly the whole path.
        aligned = range(path.length + -path.length % RUN_TOKENS, len(tokens), RUN_TOKENS)
        wanted = {start: keys.at(start) for start in aligned}
        runs, fetched = self.cache.peek_many(wanted.values())
        while (start := path.length) < len(tokens):
            key = wanted.get(start) or keys.at(start)
            if start not in wanted:
                more, more_fetched = self.cache.peek_many([key])
                runs |= more
                fetched |= more_fetched
            if key not in runs or not (agreeing := shared_length(runs[key].tokens, tokens[start:])):
                break
            path.steps.append(Step(key, runs[key], start, start + agreeing))
            path.from_store |= key in fetched
        return path

    def _spans_that_fit(
        self, path: PrefixMatch, length: int, token_bytes: Sequence[int]
    ) -> list[tuple[int, int]]:
        def size(tokens: int) -> int:
            return run_bytes(tokens, [tokens * each for each in token_bytes])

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
