"""The files that hold a cache folder's large values."""

import mmap
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cache_core.budget import MB
from cache_core.keys import KIND_PATTERN
from cache_core.stores.buffers import buffers_for, for_each

# Nothing else is ever read or deleted, whatever a damaged index says or a user has put in the folder.
_OURS = re.compile(rf"{KIND_PATTERN.pattern}/[0-9a-f]{{32}}\.bin")
# From this size a file is mapped: filling new memory with a network would be half of a warm start.
MIN_MAPPED_BYTES = 256 * MB


class ValueFiles:
    """Each write gets a new random name, so a file never changes under a reader."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @staticmethod
    def new_name(kind: str) -> str:
        return f"{kind}/{secrets.token_hex(16)}.bin"

    def ensure(self, name: str, data: bytes | memoryview) -> None:
        """Write a file unless it is there."""
        path = self._folder / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)

    def read(self, names: Iterable[object]) -> dict[object, memoryview]:
        """Return the bytes of those files that still exist."""
        sizes: dict[str, int] = {}
        for name in names:
            if isinstance(name, str) and _OURS.fullmatch(name):
                with suppress(FileNotFoundError):
                    sizes[name] = (self._folder / name).stat().st_size
        copied = {name: size for name, size in sizes.items() if size < MIN_MAPPED_BYTES}
        buffers = dict(zip(copied, buffers_for(list(copied.values())), strict=True))
        found: dict[object, memoryview] = {}

        def read_file(name: str) -> None:
            with suppress(FileNotFoundError), (self._folder / name).open("rb") as file:
                if name in buffers:
                    file.readinto(buffers[name])
                    found[name] = buffers[name]
                else:
                    found[name] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))

        for_each(read_file, sizes, sum(copied.values()))
        return found

    def kinds(self) -> set[str]:
        names = (f"{path.parent.name}/{path.name}" for path in self._folder.glob("*/*.bin"))
        return {name.partition("/")[0] for name in names if _OURS.fullmatch(name)}

    def names(self, kind: str) -> set[str]:
        names = (f"{kind}/{path.name}" for path in (self._folder / kind).glob("*.bin"))
        return set(filter(_OURS.fullmatch, names))

    def unlink(self, names: Iterable[object]) -> None:
        for name in names:
            if isinstance(name, str) and _OURS.fullmatch(name):
                with suppress(OSError):  # The next sweep tries again.
                    (self._folder / name).unlink()
