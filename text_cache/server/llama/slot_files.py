"""Cutting up the file in which llama-server saves a slot, and writing one for any prefix.

The format is private, so a self-check tries it on each build. A file has:
- a magic number, a version and the tokens;
- for the layers that attend to all tokens, a record of each cell, then each layer's keys, then its values;
- the state of recurrent and sliding-window layers, which we leave whole;
- checkpoints, which are such states at earlier lengths.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_cache.local.runs import Tokens

Bytes = NDArray[np.uint8]

NO_TOKEN = -1  # Stands for a part of an image. In first place, it opens a header before the tokens.
APPENDIX = re.compile(rb"(SCKP|SDFT)\x01\0\0\0")  # Checkpoints, and a draft model's state.


class Block(NamedTuple):
    """After its header come `rows` rows, each with `width` bytes for every token."""

    header: bytes
    rows: int
    width: int


class Layout(NamedTuple):
    """What all files of one server have in common."""

    magic: bytes
    streams: int
    blocks: tuple[Block, ...]
    has_state: bool

    @property
    def token_bytes(self) -> int:
        return sum(block.rows * block.width for block in self.blocks)

    def write(self, path: Path, tokens: Tokens, runs: Sequence[Bytes], state: Bytes | None) -> None:
        """`runs` have a row for each of the tokens, as `SlotFile.cut` gives them."""
        if sum(map(len, runs)) != len(tokens) or any(run.shape[1:] != (self.token_bytes,) for run in runs):
            raise ValueError("A run has the wrong size.")
        with path.open("wb") as file:
            file.write(self.magic + np.array([len(tokens), *tokens], "<i4").tobytes())
            if self.blocks:  # A slot takes its cells from whichever stream has them.
                file.write(np.array([self.streams, len(tokens)], "<i4").tobytes())
                start = 0
                for header, rows, width in self.blocks:
                    joined = np.concatenate([run[:, start : start + rows * width] for run in runs])
                    file.write(header)
                    file.write(np.ascontiguousarray(joined.reshape(-1, rows, width).swapaxes(0, 1)).data)
                    start += rows * width
                file.write(bytes(4 * (self.streams - 1)))
            if state is not None:
                file.write(state.data)


class SlotFile:
    """Raises ValueError for a form that we don't know. `tokens` and `states` end at the first image."""

    def __init__(self, path: Path) -> None:
        self.data: Bytes = np.asarray(np.memmap(path, np.uint8, "r"))
        self._offset = 0
        magic, tokens = self._take(8).tobytes(), self._take(4 * self._number()).view("<i4")
        if len(tokens) and tokens[0] == NO_TOKEN:
            tokens = tokens[3 : 3 + tokens[2]]
        self._cells = len(tokens)
        self.tokens: Tokens = tokens[: np.append(tokens, NO_TOKEN).argmin()].copy()
        self._blocks: list[tuple[Block, Bytes]] = []
        streams = self._read_streams()

        appendix = APPENDIX.search(self.data.data, self._offset)
        state = self._take((appendix.start() if appendix else len(self.data)) - self._offset)
        self.layout = Layout(magic, streams, tuple(block for block, _ in self._blocks), len(state) > 0)
        states = self._read_checkpoints() if appendix and appendix[1] == b"SCKP" else {}
        states[self._cells] = state
        self.states = {length: each for length, each in states.items() if 0 < length <= len(self.tokens)}

    def cut(self, start: int, end: int) -> Bytes:
        """Copy out a row for each of these tokens."""
        rows = [data[:, self._order[start:end]].swapaxes(0, 1) for _, data in self._blocks]
        nothing = np.empty((end - start, 0), np.uint8)
        return np.hstack([nothing, *(row.reshape(end - start, -1) for row in rows)])

    def _read_streams(self) -> int:
        start, streams = self._offset, self._number()
        stream, cells = 0, self._number()
        while not cells and (stream := stream + 1) < streams:
            cells = self._number()
        if not cells or cells != self._cells:  # No layer attends to all tokens.
            self._offset = start
            return 0
        self._read_cells()
        self._read_layers()
        if self._take(4 * (streams - stream - 1)).any():
            raise ValueError("its layers have an unknown form")
        return streams

    def _read_cells(self) -> None:
        """A record has a position, the number 1, two or three more numbers in some models, and a sequence."""
        for numbers in (3, 5, 6):
            records = self.data[self._offset :][: 4 * numbers * self._cells].view("<i4").reshape(-1, numbers)
            self._order = np.argsort(records[:, 0])  # Slots that share their cells take any free ones.
            positions = records[self._order[: len(self.tokens)], 0]
            if (records[:, 1] == 1).all() and (positions == np.arange(len(self.tokens))).all():
                self._read_block(self._offset, 1, 4 * numbers)
                return
        raise ValueError("its cells have an unknown form")

    def _read_layers(self) -> None:
        start, is_transposed, layers = self._offset, self._number(), self._number()
        if not self._is_at_layer(8):  # Newer builds have two sizes of rotation here.
            self._take(8)
        for is_values in (False, True):
            if is_values and not self._is_at_layer(4):
                return  # Latent attention has only keys.
            for _ in range(layers):
                _type, width, rows = self._number(), self._number(), self._number()
                self._read_block(start, rows if is_values and is_transposed else 1, width)
                start = self._offset

    def _is_at_layer(self, size: int) -> bool:
        """Tell whether a type follows, and then a likely width in `size` bytes."""
        return 0 < int.from_bytes(self.data[self._offset + 4 :][:size].data, "little") < 2**20

    def _read_block(self, start: int, rows: int, width: int) -> None:
        block = Block(self.data[start : self._offset].tobytes(), rows, width)
        self._blocks.append((block, self._take(rows * self._cells * width).reshape(rows, self._cells, width)))

    def _read_checkpoints(self) -> dict[int, Bytes]:
        self._take(8)
        states = {}
        for _ in range(self._number()):
            length, _first, last = self._number(8), self._number(), self._number()
            state, _draft, _speculation = (self._take(self._number(8)) for _ in range(3))
            if last == length - 1:
                states[length] = state[8:]  # After a magic number and its sequence.
        return states

    def _number(self, size: int = 4) -> int:
        return int.from_bytes(self._take(size).data, "little")

    def _take(self, size: int) -> Bytes:
        self._offset += size
        if self._offset > len(self.data):
            raise ValueError("its slot file has an unknown form")
        return self.data[self._offset - size : self._offset]
