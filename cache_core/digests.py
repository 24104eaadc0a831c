"""Fingerprints of files, remembered so that a warm start hashes nothing."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from cache_core.budget import MB
from cache_core.cache import Cache
from cache_core.codecs import BytesCodec
from cache_core.keys import Namespace, make_key
from cache_core.stores.locations import Location

DIGESTS = Namespace("digests", default_hot_bytes=MB, default_disk_bytes=4 * MB)


def file_state(paths: Sequence[Path]) -> str:
    """Return a text that changes whenever one of the files does.

    The inode and its change time catch a file that was replaced with its size and modification time kept.
    """
    stats = [(path.resolve(), path.stat()) for path in paths]
    return make_key(*(f"{path} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {s.st_ino}" for path, s in stats))


class Digests:
    def __init__(self, location: Location) -> None:
        self._cache = Cache(DIGESTS, BytesCodec(), location)

    def of_file(self, path: Path) -> str:
        """Return the SHA-256 of a file."""

        def compute() -> str:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        return self.remember("sha256", file_state([path]), compute)

    def remember(self, purpose: str, state: str, compute: Callable[[], str]) -> str:
        """Cache the result of `compute`, which may depend only on `purpose` and on files in that state."""
        key = make_key(purpose, state)
        return self._cache.get_or_compute_many([key], lambda _: [compute().encode()])[0].decode()

    def flush(self) -> None:
        self._cache.flush()
