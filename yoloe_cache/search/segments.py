"""An index's data, in parts that stand alone, so that damage or a kill costs only one of them.

A segment is two files. NAME.objects always holds the same objects. NAME.files says which sources its frames
belong to. Writing it commits the segment, and rewriting it follows moved and deleted files.
"""

import glob
import json
import os
import re
import secrets
import time
from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from cache_core import packing
from cache_core.files import replacing
from yoloe_cache.search.tables import Table

CHECKSUM_BYTES = 16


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


class ReadBuffer:
    """Memory for one file after another, so that a scan needs no new pages.

    Reading into it is quicker than mapping each file, whose page tables the threads would wait for.
    """

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)  # numpy asks for huge pages.

    def read(self, file: Path) -> memoryview:
        """Return the file's content, which holds until the next call."""
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if size > len(self._bytes):
                self._bytes = np.empty(size, np.uint8)
            room = self._bytes.data[:size]
            return room[: stream.readinto(room)]


class Segment:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self.name = folder, name

    @property
    def _objects(self) -> Path:
        return self._folder / f"{self.name}.objects"

    @property
    def _files(self) -> Path:
        return self._folder / f"{self.name}.files"

    @staticmethod
    def is_name(name: object) -> bool:
        return isinstance(name, str) and bool(re.fullmatch("[0-9a-f]{24}", name))

    @classmethod
    def names_in(cls, folder: Path) -> set[str]:
        files = glob.glob("*.files", root_dir=folder)  # noqa: PTH207 (pathlib's takes many times as long)
        return set(filter(cls.is_name, (file.removesuffix(".files") for file in files)))

    @classmethod
    def write(cls, folder: Path, table: Table, entries: Iterable[FrameRun]) -> Self:
        segment = cls(folder, f"{time.time_ns():016x}{secrets.token_hex(4)}")
        segment._write(segment._objects, _packed(table))
        segment.set_entries(entries)
        return segment

    @staticmethod
    def sweep(folder: Path) -> None:
        """Delete what a killed writer left uncommitted."""
        for file in folder.glob("*.objects"):
            if Segment.is_name(file.stem) and not file.with_suffix(".files").exists():
                with suppress(PermissionError):  # As in `delete`.
                    file.unlink()

    def table(self, buffer: ReadBuffer | None = None) -> Table:
        """Read and check the objects. With a buffer, the table holds only until that is used again."""
        arrays, _ = packing.unpack(self._read(self._objects, buffer))
        return Table.from_arrays(arrays)

    def upgrade(self) -> None:
        """Put the same objects in today's layout."""
        self._write(self._objects, _packed(self.table()))

    def entries(self, places: Set[int] | None = None) -> list[FrameRun]:
        """Return the runs, or only those that have any of these places."""
        return [
            FrameRun(**run)
            for run in json.loads(bytes(self._read(self._files)))
            if places is None or not places.isdisjoint(range(run["first"], run["first"] + run["count"]))
        ]

    def set_entries(self, entries: Iterable[FrameRun]) -> None:
        self._write(self._files, json.dumps([vars(entry) for entry in entries]).encode())

    def delete(self) -> None:
        """Windows refuses while a search is reading a file. The next writer deletes what is left."""
        with suppress(PermissionError):
            self._files.unlink(missing_ok=True)
            self._objects.unlink(missing_ok=True)

    def _write(self, file: Path, data: bytes) -> None:
        with replacing(file) as draft, draft.open("wb") as stream:
            stream.writelines([_checksum(file, data), data])
            stream.flush()
            os.fsync(stream.fileno())  # A merge deletes the only other copy next.

    def _read(self, file: Path, buffer: ReadBuffer | None = None) -> memoryview:
        try:
            stored = (buffer or ReadBuffer()).read(file)
        except FileNotFoundError as error:
            raise DamagedSegmentError(f"{file} is missing") from error
        if _checksum(file, stored[CHECKSUM_BYTES:]) != stored[:CHECKSUM_BYTES]:
            raise DamagedSegmentError(f"{file} is damaged")
        return stored[CHECKSUM_BYTES:]


def _packed(table: Table) -> bytes:
    return packing.pack(table.in_blocks().arrays())


def _checksum(file: Path, data: bytes | memoryview) -> bytes:
    checksum = xxhash.xxh3_128(file.name.encode())
    checksum.update(data)
    return checksum.digest()
