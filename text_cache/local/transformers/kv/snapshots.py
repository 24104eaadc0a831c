"""Reuse on models with recurrent layers, which can resume only where their state was saved.

Runs hold the tokens and any attention layers' KV, as for other models. A snapshot is one more entry, with no
tokens, under a hash of all the tokens that it sums up.
"""

import warnings

import numpy as np
import torch
from torch import Tensor

from cache_core import make_key
from text_cache.local.runs import Keys, Prefixes, Run, Tokens, chain_bytes, run_bytes
from text_cache.local.transformers.kv.reuse import Reuse
from text_cache.local.transformers.kv.support import Forward

# A stop costs a pass of the model and a whole state, which saving fewer tokens doesn't repay. It also keeps
# the first pass longer than the models' convolutions.
MIN_STOP_GAP = 8
MAX_MESSAGE_STOPS = 8


class SnapshotReuse(Reuse):
    """Resumes one prompt from a recurrent state. Call `advance` before the model computes the rest."""

    @classmethod
    def cached_length(cls, prefixes: Prefixes, root: str, tokens: Tokens) -> int:
        return _latest_snapshot(prefixes, root, tokens, super().cached_length(prefixes, root, tokens))[0]

    @property
    def has_new_prompt(self) -> bool:
        return True  # Its snapshots.

    @property
    def has_more_to_store(self) -> bool:
        return True  # The last state.

    def advance(self, forward: Forward, end_tokens: list[int]) -> None:
        """Compute up to each place that a later prompt may resume from, and keep the state there."""
        tokens, batch = self._batch.rows[0], self._batch.repeated(self.workspace.rows)
        ends = [
            int(end) for end in np.flatnonzero(np.isin(tokens[:-1], end_tokens)) + 1 if end > self.covered
        ]
        ends[1 : 1 - MAX_MESSAGE_STOPS] = []  # The first is often a system message, which others share.
        # Where this prompt parts from an earlier one, a third is likely to. Asking again needs the last stop.
        for stop in sorted({*ends, min(self._paths[0].length, len(tokens) - 1), len(tokens) - 1}):
            if stop - self.covered >= MIN_STOP_GAP:
                with torch.no_grad():
                    forward(batch, self.covered, stop, cache=self.cache)
                self.covered, self._taken[stop] = stop, self._layers.states.read(self.cache)

    def store(self, sequences: Tensor | None = None, end_tokens: list[int] | None = None) -> None:
        tokens = self._tokens_in(0, sequences, end_tokens)
        # Otherwise the state has gone on into a beam, or into the padding after an answer.
        if len(tokens) == int(self.cache.get_seq_length()) >= MIN_STOP_GAP:
            self._taken[len(tokens)] = self._layers.states.read(self.cache)
        self._store_taken(tokens)

    def renew(self) -> None:
        if length := self._reused[0]:
            self._prefixes.cache.touch([_snapshot_keys(self._root, self._batch.rows[0]).at(length - 1)])
        super().renew()

    def store_before_answer(self) -> None:
        # With no snapshot here: `advance` took one a token earlier, and the answer's end gets the next.
        self._store_taken(self._batch.rows[0])

    def _store_taken(self, tokens: Tokens) -> None:
        cache, keys, kept = self._prefixes.cache, _snapshot_keys(self._root, tokens), self._that_fit()
        self._prefixes.touch(self._paths[0])
        cache.touch([keys.at(n - 1) for n in (self._reused[0], *sorted(self._stored & {*kept})) if n])
        # Before the runs, so that they are evicted before the runs that they need.
        cache.put_many(
            {keys.at(n - 1): Run(tokens[:0], self._taken[n]) for n in kept if n not in self._stored}
        )
        self._stored.update(kept)
        self._store_row(0, tokens[: max(kept, default=self._reused[0])])

    def _resume(self, matched: int) -> int:
        self._taken: dict[int, tuple[Tensor, ...]] = {}
        self._stored: set[int] = set()
        length, self._snapshot, from_store = _latest_snapshot(
            self._prefixes, self._root, self._batch.rows[0], matched
        )
        self._paths[0].from_store |= from_store
        return length

    def _load(self) -> None:
        super()._load()
        if self._snapshot:
            self._layers.states.restore(self.cache, self._snapshot, self.workspace.rows, self.covered)

    def _that_fit(self) -> list[int]:
        """Choose the latest snapshots that fit the budget beside the runs that lead to them."""
        if not self._taken:
            return []
        size = run_bytes(0, [state.nbytes for state in next(iter(self._taken.values()))])
        capacity, token_bytes = self._prefixes.cache.capacity, self.workspace.layout.token_bytes
        lengths = [n for n in sorted(self._taken) if chain_bytes(n, token_bytes) + size <= capacity]
        if len(lengths) < len(self._taken):
            warnings.warn("A prompt's KV and state exceed the cache's budget.", stacklevel=1)
        while lengths and chain_bytes(lengths[-1], token_bytes) + len(lengths) * size > capacity:
            del lengths[0]
        return lengths


def _snapshot_keys(root: str, tokens: Tokens) -> Keys:
    return Keys(make_key(root, "state"), tokens)


def _latest_snapshot(
    prefixes: Prefixes, root: str, tokens: Tokens, matched: int
) -> tuple[int, tuple[Tensor, ...], bool]:
    """Find the last snapshot within `matched` tokens: its length, states, and whether it was read."""
    keys, width = _snapshot_keys(root, tokens), MIN_STOP_GAP
    while matched > 0:  # Backwards in growing steps, so that few snapshots are fetched in vain.
        wanted = {keys.at(length - 1): length for length in range(matched, max(matched - width, 0), -1)}
        found, fetched = prefixes.cache.peek_many(wanted)
        if latest := next(iter(found), None):
            return wanted[latest], found[latest].tensors, latest in fetched
        matched, width = matched - width, 4 * width
    return 0, (), False
