"""The files that hold a cache folder's large values."""

import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cache_core.keys import KIND_PATTERN

# Nothing else is ever read or deleted, whatever a damaged index says or a user has put in the folder.
_OURS = re.compile(rf"{KIND_PATTERN.pattern}/[0-9a-f]{{32}}\.bin")


class ValueFiles:
    """Each write gets a new random name, so a file never changes under a reader."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @staticmethod
    def new_name(kind: str) -> str:
        return f"{kind}/{secrets.token_hex(16)}.bin"

    def ensure(self, name: str, data: bytes | bytearray) -> None:
        """Write a file unless it is there."""
        path = self._folder / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)

    def read(self, name: object) -> bytearray | None:
        """A file's bytes, writable so that tensors can use them without a copy; None if it is gone."""
        if not isinstance(name, str) or not _OURS.fullmatch(name):
            return None
        try:
            with (self._folder / name).open("rb") as file:
                data = bytearray(os.fstat(file.fileno()).st_size)
                file.readinto(data)
        except FileNotFoundError:
            return None
        return data

    def kinds(self) -> set[str]:
        names = (f"{path.parent.name}/{path.name}" for path in self._folder.glob("*/*.bin"))
        return {name.partition("/")[0] for name in names if _OURS.fullmatch(name)}

    def names(self, kind: str) -> set[str]:
        return {f"{kind}/{path.name}" for path in (self._folder / kind).glob("*.bin")}

    def unlink(self, names: Iterable[object]) -> None:
        for name in names:
            if isinstance(name, str) and _OURS.fullmatch(name):
                with suppress(OSError):  # The next sweep tries again.
                    (self._folder / name).unlink()
