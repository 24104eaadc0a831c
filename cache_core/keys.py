"""Keys and namespaces, the same in every process and on every machine."""

import hashlib
import re
import reprlib
from dataclasses import dataclass
from numbers import Real

from cache_core.budget import MB

KIND_PATTERN = re.compile(r"[a-z][a-z0-9-]*")


def make_key(*parts: str | bytes) -> str:
    """Hash the parts with SHA-256. Each follows its length, so ("ab", "c") and ("a", "bc") differ."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        if not hasattr(data, "__len__"):
            raise TypeError(f"A key is made of strings and bytes, not of {type(part).__name__}.")
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Namespace:
    """Which values belong together.

    Namespaces of one `kind` share a disk budget. `version` is that of the values' format. `fingerprint`
    identifies, by content, what computed them; a caller whose model can change puts it in each key instead.
    """

    kind: str
    version: int = 1
    fingerprint: str = ""
    default_hot_bytes: int = 64 * MB
    default_disk_bytes: int = 512 * MB
    followed: bool = False  # Whether `Cache.added` is used, for which some stores must keep a log.

    def __post_init__(self) -> None:
        if not (isinstance(self.kind, str) and KIND_PATTERN.fullmatch(self.kind)):  # It names a folder.
            raise ValueError(
                f"A kind is lower-case letters, digits and hyphens, not {reprlib.repr(self.kind)}."
            )
        for size in (self.default_hot_bytes, self.default_disk_bytes):
            if not (isinstance(size, Real) and size >= 0):
                raise ValueError(f"A default budget is a number of bytes, not {reprlib.repr(size)}.")

    def __str__(self) -> str:
        # A fingerprint may hold a file's name, which need not be valid Unicode.
        return f"{self.kind}:{self.version}:{self.fingerprint}".encode(errors="backslashreplace").decode()
