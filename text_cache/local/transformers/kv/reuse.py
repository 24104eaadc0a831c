"""One request with reuse: look up, fill a workspace, let the model compute the rest, and store it."""

from functools import partial

import numpy as np
from torch import Tensor

from text_cache.local.divergence import Decode
from text_cache.local.runs import RUN_TOKENS, Prefixes, Tokens
from text_cache.local.transformers.kv.batch import Batch
from text_cache.local.transformers.kv.layers import Layers
from text_cache.local.transformers.kv.workspace import Held, Workspace
from text_cache.local.usage import Usage, count_reuse


class Reuse:
    """`cache` is ready for the model, and covers the batch's first `covered` columns.

    Each prompt fills some neighbouring rows of the workspace, as beams and several samples need.
    """

    def __init__(
        self, prefixes: Prefixes, layers: Layers, root: str, batch: Batch, workspace: Workspace
    ) -> None:
        self._prefixes, self._layers, self._root, self._batch = prefixes, layers, root, batch
        self.workspace, self._copies = workspace, workspace.rows // len(batch.rows)
        self._paths = [prefixes.match(root, row) for row in batch.rows]
        ends = (padding + path.length for padding, path in zip(batch.paddings, self._paths, strict=True))
        # The last token is always computed, because its logits aren't stored.
        self.covered = self._resume(min(batch.columns - 1, *ends))
        self._reused = [max(self.covered - padding, 0) for padding in batch.paddings]
        self.cache = layers.cache_in(workspace, self.covered, batch.columns)
        self._load()

    @classmethod
    def cached_length(cls, prefixes: Prefixes, root: str, tokens: Tokens) -> int:
        """Return how many of a prompt's tokens would be reused now."""
        return prefixes.match(root, tokens).length

    @property
    def cached_tokens(self) -> int:
        return sum(self._reused)

    @property
    def has_new_prompt(self) -> bool:
        return any(path.length < len(row) for path, row in zip(self._paths, self._batch.rows, strict=True))

    @property
    def is_nearly_cached(self) -> bool:
        """Tell whether what is new is less than a run, and a small part of the prompt."""
        new = self._batch.tokens - self.cached_tokens
        return new < RUN_TOKENS and new * RUN_TOKENS <= self.cached_tokens

    @property
    def has_more_to_store(self) -> bool:
        """Tell whether `store` would add to `store_before_answer`. An answer's last token has no KV."""
        return int(self.cache.get_seq_length()) > self._batch.columns

    def usage(self, decode: Decode | None) -> Usage:
        """Describe what was reused. Ask before storing, or the prompts are compared with themselves."""
        find = partial(self._prefixes.divergence, self._root, decode=decode)
        divergence = next(filter(None, map(find, self._batch.rows, self._paths)), None)
        return Usage(self.cached_tokens, self._batch.tokens - self.cached_tokens, divergence)

    def count(self, usage: Usage) -> None:
        hits = [path for path, reused in zip(self._paths, self._reused, strict=True) if reused]
        hot_hits = sum(not path.from_store for path in hits)
        count_reuse(self._prefixes.cache, usage, hits=len(hits), hot_hits=hot_hits, rows=len(self._paths))

    def store(self, sequences: Tensor | None = None, end_tokens: list[int] | None = None) -> None:
        """Store the prompts and, given a sequence for each row, what was generated after them."""
        for row in range(0, self.workspace.rows, self._copies if sequences is None else 1):
            self._store_row(row, self._tokens_in(row, sequences, end_tokens))

    def renew(self) -> None:
        """Mark what was reused as used, and keep none of the KV that this request computed."""
        for path in self._paths:
            self._prefixes.touch(path)
        if self.workspace.rows == 1 and not self._batch.is_padded:
            self.workspace.held = Held(self._root, self._batch.rows[0][: self.covered])

    def store_before_answer(self) -> None:
        """Store the prompts of a request that will `store` its answers later."""
        self.store()

    def _resume(self, matched: int) -> int:
        """Return the column to go on from, given that runs cover all before `matched`."""
        return matched

    def _load(self) -> None:
        batch, workspace = self._batch, self.workspace
        skip = 0 if batch.is_padded else workspace.in_place(self._root, batch.rows[0])
        workspace.forget()
        for prompt, (padding, path) in enumerate(zip(batch.paddings, self._paths, strict=True)):
            copies = slice(prompt * self._copies, (prompt + 1) * self._copies)
            workspace.load(copies, padding, path, self.covered, skip)

    def _tokens_in(self, row: int, sequences: Tensor | None, end_tokens: list[int] | None) -> Tokens:
        prompt = self._batch.rows[row // self._copies]
        if sequences is None:
            return prompt
        new = sequences[row, self._batch.columns : int(self.cache.get_seq_length())].cpu().numpy()
        ends = np.flatnonzero(np.isin(new, end_tokens or []))  # Only padding follows the end.
        return np.concatenate([prompt, new[: ends[0] + 1] if len(ends) else new], dtype=np.int32)

    def _store_row(self, row: int, tokens: Tokens) -> None:
        workspace, prompt = self.workspace, row // self._copies
        padding = self._batch.paddings[prompt]
        read = partial(workspace.read, row, padding)
        self._prefixes.store(self._root, tokens, self._paths[prompt], workspace.layout.token_bytes, read)
        if workspace.rows == 1 and not padding:
            workspace.held = Held(self._root, tokens)
