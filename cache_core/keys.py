"""Keys and namespaces, the same in every process and on every machine."""

import hashlib
import re
from dataclasses import dataclass

from cache_core.budget import MB

KIND_PATTERN = re.compile(r"[a-z][a-z0-9-]*")


def make_key(*parts: str | bytes) -> str:
    """SHA-256 of the parts. Each is preceded by its length, so ("ab", "c") and ("a", "bc") differ."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Namespace:
    """Which values belong together.

    Namespaces of one `kind` share a disk budget. `version` is that of the values' format. `fingerprint`
    identifies, by content, what computed them; a front whose model can change puts it in each key instead.
    """

    kind: str
    version: int = 1
    fingerprint: str = ""
    default_hot_bytes: int = 64 * MB
    default_disk_bytes: int = 512 * MB
    followed: bool = False  # Whether `Cache.added` is used, for which some stores must keep a log.

    def __post_init__(self) -> None:
        if not KIND_PATTERN.fullmatch(self.kind):  # It names a folder.
            raise ValueError(f"A kind is lower-case letters, digits and hyphens, not {self.kind!r}.")

    def __str__(self) -> str:
        return f"{self.kind}:{self.version}:{self.fingerprint}"
