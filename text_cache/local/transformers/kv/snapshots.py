"""Reuse on models with recurrent layers, which resume from snapshots."""

import torch
from torch import Tensor

from text_cache.local.runs import Payload, Prefixes, Tokens
from text_cache.local.snapshots import MIN_STOP_GAP, Snapshot, Snapshots, stops
from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.reuse import Reuse
from text_cache.local.transformers.kv.support import Forward


class SnapshotReuse(Reuse):
    """Resumes one prompt from a recurrent state. Call `advance` before the model computes the rest."""

    _snapshots: Snapshots
    _resumed: Snapshot
    _taken: dict[int, Payload]  # By length, until they are stored.

    @classmethod
    def cached_length(cls, prefixes: Prefixes, root: str, tokens: Tokens) -> int:
        return Snapshots(prefixes, root).latest(tokens, super().cached_length(prefixes, root, tokens)).length

    @property
    def has_new_prompt(self) -> bool:
        return True  # Its snapshots.

    @property
    def has_more_to_store(self) -> bool:
        return True  # The last state.

    def advance(self, forward: Forward, end_tokens: list[int]) -> None:
        """Compute up to each place that a later prompt may resume from, and keep the state there."""
        batch, states = self._batch.repeated(self.workspace.rows), self._layers.states
        size = sum(
            state[0].nbytes for layer in states._filled.values() for state in upstream.states_of(layer)
        )
        for stop in stops(self._batch.rows[0], self.covered, self._paths[0].length, end_tokens, size):
            with torch.no_grad():
                forward(batch, self.covered, stop, cache=self.cache)
            self.covered, self._taken[stop] = stop, states.read(self.cache)

    def store(self, sequences: Tensor | None = None, end_tokens: list[int] | None = None) -> None:
        tokens = self._tokens_in(0, sequences, end_tokens)
        # Otherwise the state has gone on into a beam, or into the padding after an answer.
        if len(tokens) == int(self.cache.get_seq_length()) >= MIN_STOP_GAP:
            self._taken[len(tokens)] = self._layers.states.read(self.cache)
        self._store_taken(tokens)

    def renew(self) -> None:
        self._snapshots.touch(self._resumed)
        super().renew()

    def store_before_answer(self) -> None:
        # With no snapshot here: `advance` took one a token earlier, and the answer's end gets the next.
        self._store_taken(self._batch.rows[0])

    def _store_taken(self, tokens: Tokens) -> None:
        token_bytes = self.workspace.layout.token_bytes
        length = self._snapshots.store(tokens, self._taken, token_bytes, self._paths[0], self._resumed)
        self._taken = {}
        self._store_row(0, tokens[:length])

    def _resume(self, matched: int) -> int:
        self._snapshots, self._taken = Snapshots(self._prefixes, self._root), {}
        self._resumed = self._snapshots.latest(self._batch.rows[0], matched)
        self._paths[0].from_store |= self._resumed.from_store
        return self._resumed.length

    def _load(self) -> None:
        super()._load()
        if self._resumed.length:
            self._layers.states.restore(self.cache, self._resumed.state, self.workspace.rows, self.covered)
