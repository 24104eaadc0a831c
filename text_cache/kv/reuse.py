"""One request with reuse: look up, fill a workspace, let the model compute the rest, and store it."""

from functools import partial

import numpy as np
from torch import Tensor

from text_cache.kv.batch import Batch
from text_cache.kv.layers import Layers
from text_cache.kv.runs import Prefixes
from text_cache.kv.workspace import SPARE_TOKENS, Held, Layout, Workspace


class Reuse:
    """`cache` is ready for the model, and covers the batch's first `covered` columns.

    Each prompt fills `copies` neighbouring rows, as beams and several samples need. The workspace is taken
    out of `spare` if it fits: its memory is mapped already, and often holds the prefix.
    """

    def __init__(
        self, prefixes: Prefixes, layers: Layers, root: str, batch: Batch, copies: int, spare: list[Workspace]
    ) -> None:
        self._prefixes, self._root, self._batch, self._copies = prefixes, root, batch, copies
        self._paths = [prefixes.match(root, row) for row in batch.rows]
        ends = (padding + path.length for padding, path in zip(batch.paddings, self._paths, strict=True))
        # The last token is always computed, because its logits aren't stored.
        self.covered = min(batch.columns - 1, *ends)
        self._reused = [max(self.covered - padding, 0) for padding in batch.paddings]
        self.workspace = self._filled(layers, spare)
        self.cache = layers.cache_in(self.workspace, self.covered, batch.columns)

    @property
    def cached_tokens(self) -> int:
        return sum(self._reused)

    def count(self) -> None:
        hits = [path for path, reused in zip(self._paths, self._reused, strict=True) if reused]
        counts = {
            "hits": len(hits),
            "misses": len(self._paths) - len(hits),
            "cached_tokens": self.cached_tokens,
            "computed_tokens": self._batch.tokens - self.cached_tokens,
        }
        self._prefixes.cache.count(counts, hot_hits=sum(not path.from_store for path in hits))

    def store(self, sequences: Tensor | None = None, end_tokens: list[int] | None = None) -> None:
        """Store the prompts and, given a sequence for each row, what was generated after them."""
        batch, workspace = self._batch, self.workspace
        for row in range(0, workspace.rows, self._copies if sequences is None else 1):
            prompt = row // self._copies
            tokens, padding = batch.rows[prompt], batch.paddings[prompt]
            if sequences is not None:
                new = sequences[row, batch.columns : self.cache.get_seq_length()].cpu().numpy()
                ends = np.flatnonzero(np.isin(new, end_tokens or []))  # Only padding follows the end.
                tokens = np.concatenate([tokens, new[: ends[0] + 1] if len(ends) else new], dtype=np.int32)
            read = partial(workspace.read, row, padding)
            self._prefixes.store(self._root, tokens, self._paths[prompt], workspace.layout.token_bytes, read)
            if workspace.rows == 1 and not padding:
                workspace.held = Held(self._root, tokens)

    def _filled(self, layers: Layers, spare: list[Workspace]) -> Workspace:
        batch, rows = self._batch, len(self._batch.rows) * self._copies
        workspace = _take(spare, layers.layout, rows, batch.columns) or Workspace(
            layers.layout, rows, batch.columns
        )
        skip = 0 if batch.is_padded else workspace.in_place(self._root, batch.rows[0])
        workspace.held = Held("", batch.rows[0][:0])
        for prompt, (padding, path) in enumerate(zip(batch.paddings, self._paths, strict=True)):
            copies = slice(prompt * self._copies, (prompt + 1) * self._copies)
            workspace.load(copies, padding, path, self.covered, skip)
        return workspace


def _take(spare: list[Workspace], layout: Layout, rows: int, columns: int) -> Workspace | None:
    try:
        workspace = spare.pop()  # Atomic, so no two threads get it.
    except IndexError:
        return None
    is_alike = workspace.layout is layout and workspace.rows == rows
    return workspace if is_alike and columns <= workspace.capacity <= 4 * (columns + SPARE_TOKENS) else None
