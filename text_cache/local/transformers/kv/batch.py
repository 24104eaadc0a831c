"""Prompts as token ids: checked, and with their padding told apart."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from text_cache.local.runs import Tokens


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # (rows, columns)
    mask: Tensor
    positions: Tensor
    rows: list[Tokens]  # Without padding.

    @classmethod
    def of(cls, ids: Tensor, mask: Tensor | None = None, positions: Tensor | None = None) -> "Batch":
        mask = torch.ones_like(ids) if mask is None else torch.as_tensor(mask, device=ids.device)
        mask = mask[None] if mask.ndim == 1 else mask
        if mask.shape != ids.shape:
            raise ValueError(f"The attention mask is {tuple(mask.shape)}, and the ids {tuple(ids.shape)}.")
        pairs = zip(ids.cpu().numpy().astype(np.int32), mask.bool().cpu().numpy(), strict=True)
        if positions is None:
            positions = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 0)
        return cls(ids, mask, positions, [row[attended] for row, attended in pairs])

    def repeated(self, rows: int) -> "Batch":
        """Repeat a single prompt in several rows."""
        return Batch.of(*(part.expand(rows, -1) for part in (self.ids, self.mask, self.positions)))

    @property
    def columns(self) -> int:
        return self.ids.shape[1]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    @property
    def paddings(self) -> list[int]:
        return [self.columns - len(row) for row in self.rows]

    @property
    def is_padded(self) -> bool:
        return any(self.paddings)

    @property
    def is_padded_on_the_left_only(self) -> bool:
        return all(bool(self.mask[row, padding:].all()) for row, padding in enumerate(self.paddings))

    def check(self, vocabulary: int, context: int | None) -> None:
        if not all(map(len, self.rows)):
            raise ValueError("The prompt is empty. Give at least one token.")
        if context and (longest := max(map(len, self.rows))) > context:
            raise ValueError(f"The prompt has {longest:,} tokens, and this model's context is {context:,}.")
        for extreme in map(int, self.ids.aminmax()):
            if not 0 <= extreme < vocabulary:
                raise ValueError(
                    f"Token id {extreme} is outside this model's vocabulary of {vocabulary:,}. "
                    "Use the model's own tokenizer."
                )


def token_matrix(ids: Any) -> Tensor:
    """Convert a tensor, an array or lists to ids of shape (rows, columns)."""
    try:
        matrix = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"A prompt is token ids in rows of one length, and this {type(ids).__name__} isn't. "
            'Pass tokenizer(text, return_tensors="pt").input_ids.'
        ) from error
    if not matrix.numel():
        raise ValueError("The prompt is empty. Give at least one token.")
    if matrix.ndim not in (1, 2) or matrix.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"Token ids are rows of integers, not {matrix.dtype} of shape {tuple(matrix.shape)}.")
    return matrix[None] if matrix.ndim == 1 else matrix
