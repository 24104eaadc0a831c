"""Deletions that a busy index or a full disk has refused: an empty file, named for the row's serial."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_OURS = re.compile(r"([0-9]{1,18})\.deleted")


class Tombstones:
    """Readers skip these rows, and the next writer deletes them. A serial is never used twice."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, serials: Iterable[int]) -> None:
        for serial in serials:
            (self._folder / f"{serial}.deleted").touch()

    def serials(self) -> set[int]:
        try:
            names = os.listdir(self._folder)  # noqa: PTH208 (every read pays for this)
        except OSError:
            return set()
        return {int(match[1]) for name in names if (match := _OURS.fullmatch(name))}

    def discard(self, serials: Iterable[int]) -> None:
        for serial in serials:
            with suppress(OSError):
                (self._folder / f"{serial}.deleted").unlink()
