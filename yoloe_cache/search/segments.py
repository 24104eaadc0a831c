"""An index's data, in parts that stand alone, so that damage or a kill costs only one of them.

A segment is two files. NAME.objects never changes. NAME.files says which sources its frames belong to.
Writing it commits the segment, and rewriting it follows moved and deleted files. See docs/formats.md.
"""

import json
import mmap
import os
import re
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from cache_core import packing
from cache_core.files import replacing
from yoloe_cache.search.objects import Objects

CHECKSUM_BYTES = 16
BOX_STEPS = 2**16 - 1
STILL = -1  # The frame number of an image.


class DamagedSegmentError(ValueError):
    pass


@dataclass
class FrameRun:
    """A run of one source's frames. A long video has several."""

    path: str  # Absolute.
    size: int
    state: str  # As `state_of` gives it. While it holds, the file need not be hashed.
    digest: str
    settings: dict[str, Any]  # As `Recipe.stored` gives them.
    offset: int = 0  # How many of its source's frames come before it.
    is_last: bool = True
    first: int = 0  # Its first frame's place in the segment.
    count: int = 0
    seconds: list[float] = field(default_factory=list)  # In a video, each frame's time.
    pixels_version: int = 2  # `PIXELS_VERSION` when it was read. The first format didn't say.

    @property
    def places(self) -> range:
        return range(self.first, self.first + self.count)


class Level(NamedTuple):
    """The objects that one of the network's levels found, in order of frame."""

    codes: NDArray[np.int8]
    scales: NDArray[np.float32]
    frames: NDArray[np.uint32]  # Places in the segment.
    boxes: NDArray[np.uint16]  # In steps of the image's sides.


class Table(NamedTuple):
    frames: NDArray[np.int64]  # (frames, 3): the number in its video, the height and the width.
    levels: list[Level]

    @classmethod
    def of(cls, frames: Sequence[tuple[int | None, Objects]], levels: int) -> Self:
        facts = np.array(
            [(STILL if number is None else number, *one.shape) for number, one in frames], np.int64
        )
        joined = Objects.join([one for _, one in frames], (0, 0))
        places = np.repeat(np.arange(len(frames), dtype=np.uint32), [len(one.boxes) for _, one in frames])
        boxes = np.rint(joined.boxes / facts[places][:, [2, 1, 2, 1]] * BOX_STEPS).astype(np.uint16)
        columns = joined.codes, joined.scales, places, boxes
        return cls(facts, [Level(*(column[joined.levels == n] for column in columns)) for n in range(levels)])

    def frame(self, place: int) -> tuple[int | None, Objects]:
        number, height, width = self.frames[place].tolist()
        parts = []
        for level, (codes, scales, frames, boxes) in enumerate(self.levels):
            rows = slice(*np.searchsorted(frames, np.array([place, place + 1], frames.dtype)))
            pixels = (boxes[rows] / BOX_STEPS * [width, height, width, height]).astype(np.float32)
            levels = np.full(len(pixels), level, np.uint8)
            parts.append(Objects((height, width), pixels, levels, codes[rows], scales[rows]))
        return None if number == STILL else number, Objects.join(parts, (height, width))


class Segment:
    def __init__(self, folder: Path, name: str) -> None:
        self._objects, self._files = folder / f"{name}.objects", folder / f"{name}.files"
        self.name = name
        self._is_checked = False  # Its objects never change, so once is enough.

    @staticmethod
    def is_name(name: object) -> bool:
        return isinstance(name, str) and bool(re.fullmatch("[0-9a-f]{24}", name))

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        """List a folder's segments, oldest first."""
        return [cls(folder, file.stem) for file in sorted(folder.glob("*.files")) if cls.is_name(file.stem)]

    @classmethod
    def write(cls, folder: Path, table: Table, entries: Iterable[FrameRun]) -> Self:
        segment = cls(folder, f"{time.time_ns():016x}{secrets.token_hex(4)}")
        segment._write(
            segment._objects, packing.pack([table.frames, *(a for level in table.levels for a in level)])
        )
        segment.set_entries(entries)
        return segment

    @staticmethod
    def sweep(folder: Path) -> None:
        """Delete what a killed writer left uncommitted."""
        for file in folder.glob("*.objects"):
            if Segment.is_name(file.stem) and not file.with_suffix(".files").exists():
                with suppress(PermissionError):  # As in `delete`.
                    file.unlink()

    def table(self) -> Table:
        """Map the objects into memory, for as long as any of the table's arrays lives."""
        frames, *columns = packing.unpack(self._read(self._objects, not self._is_checked))[0]
        self._is_checked = True
        width = len(Level._fields)
        return Table(
            frames, [Level(*columns[start : start + width]) for start in range(0, len(columns), width)]
        )

    def entries(self) -> list[FrameRun]:
        return [FrameRun(**fields) for fields in json.loads(bytes(self._read(self._files)))]

    def set_entries(self, entries: Iterable[FrameRun]) -> None:
        self._write(self._files, json.dumps([vars(entry) for entry in entries]).encode())

    def delete(self) -> None:
        """Windows refuses while a search has a file mapped. The next writer deletes what is left."""
        with suppress(PermissionError):
            self._files.unlink(missing_ok=True)
            self._objects.unlink(missing_ok=True)

    def _write(self, file: Path, data: bytes) -> None:
        with replacing(file) as draft, draft.open("wb") as stream:
            stream.writelines([_checksum(file, data), data])
            stream.flush()
            os.fsync(stream.fileno())  # A merge deletes the only other copy next.

    def _read(self, file: Path, checks: bool = True) -> memoryview:
        try:
            with file.open("rb") as stream:
                stored = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY))
        except (FileNotFoundError, ValueError) as error:  # An empty file can't be mapped.
            raise DamagedSegmentError(f"{file} is missing or empty") from error
        if checks and _checksum(file, stored[CHECKSUM_BYTES:]) != stored[:CHECKSUM_BYTES]:
            raise DamagedSegmentError(f"{file} is damaged")
        return stored[CHECKSUM_BYTES:]


def _checksum(file: Path, data: bytes | memoryview) -> bytes:
    checksum = xxhash.xxh3_128(file.name.encode())
    checksum.update(data)
    return checksum.digest()
