"""One request's KV, in tensors that have room for the tokens to come.

transformers copies a layer's whole KV for every new token. Here tokens are written in place, and layers of
one shape share a tensor, so that a run is moved with one copy rather than two for each layer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from text_cache.local.runs import PrefixMatch, Tokens, shared_length

SPARE_TOKENS = 256
# Up to this size, a workspace serves however short a prompt. Mapping a new one for the next long prompt would
# take several times as long as copying that prompt's KV.
MAX_OVERSIZED_BYTES = 512 * 2**20


class Stream(NamedTuple):
    """The shape of one layer's keys, or of its values."""

    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device


class Layout:
    """Where each stream lives: `places[stream]` is its group, and its index in that group's tensor."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.groups: dict[Stream, int] = {}
        self.places: list[tuple[int, int]] = []
        for stream in streams:
            index = self.groups.setdefault(stream, 0)
            self.places.append((list(self.groups).index(stream), index))
            self.groups[stream] += 1
        self.token_bytes = [n * s.heads * s.width * s.dtype.itemsize for s, n in self.groups.items()]

    def __str__(self) -> str:
        """Describe the layout without devices, because runs serve any device."""
        return f"{[stream[:3] for stream in self.groups]} {self.places}"


class Held(NamedTuple):
    """What the first row of a workspace holds, from its first column."""

    root: str
    tokens: Tokens


class Workspace:
    def __init__(self, layout: Layout, rows: int, columns: int) -> None:
        self.layout = layout
        self.rows = rows
        self.forget()
        self.capacity = 0
        self._tensors: list[Tensor] = []
        self._allocate(columns + SPARE_TOKENS)

    def suits(self, layout: Layout, rows: int, columns: int) -> bool:
        if self.layout is not layout or self.rows != rows or columns > self.capacity:
            return False
        size = rows * self.capacity * sum(layout.token_bytes)
        return size <= MAX_OVERSIZED_BYTES or self.capacity <= 4 * (columns + SPARE_TOKENS)

    def forget(self) -> None:
        self.held = Held("", np.empty(0, np.int32))

    def stream(self, index: int, columns: int) -> Tensor:
        """Return one stream, with the shape (rows, heads, at least `columns`, width)."""
        if columns > self.capacity:
            self._allocate(columns + max(SPARE_TOKENS, columns // 8))
        return self._streams[index]

    def load(self, rows: slice, padding: int, path: PrefixMatch, columns: int, skip: int = 0) -> None:
        """Fill the first `columns` of some rows with padding and the path, less `skip` tokens in place."""
        for tensor in self._tensors if padding else ():  # Masked, but NaN in unused memory would survive.
            tensor[:, rows, :, : min(padding, columns)] = 0
        self.place(rows, padding, path, skip, columns - padding)

    def place(self, rows: slice, shift: int, path: PrefixMatch, since: int, until: int) -> None:
        """Copy the path's tokens from `since` to `until` into the columns `shift` further on."""
        for group, tensor in enumerate(self._tensors):
            target = tensor[:, rows]
            for _, run, start, end in path.steps:
                first, last = max(start, since), min(end, until)
                if first < last:
                    part = run.tensors[group][:, None, :, first - start : last - start]
                    target[..., shift + first : shift + last, :] = part

    def read(self, row: int, padding: int, start: int, end: int) -> tuple[Tensor, ...]:
        parts = (tensor[:, row, :, padding + start : padding + end] for tensor in self._tensors)
        return tuple(part.clone(memory_format=torch.contiguous_format) for part in parts)

    def in_place(self, root: str, tokens: Tokens) -> int:
        """Count how many of these tokens the last request left behind."""
        return shared_length(self.held.tokens, tokens) if root == self.held.root else 0

    def _allocate(self, capacity: int) -> None:
        # A later request may write to it outside inference mode.
        with torch.inference_mode(False):
            tensors = [
                torch.empty(count, self.rows, s.heads, capacity, s.width, dtype=s.dtype, device=s.device)
                for s, count in self.layout.groups.items()
            ]
            self._streams = [tensors[group][index] for group, index in self.layout.places]
        for tensor, earlier in zip(tensors, self._tensors, strict=False):
            tensor[..., : self.capacity, :] = earlier
        # Only now, because another request's thread may be storing the prompt.
        self._tensors, self.capacity = tensors, capacity
