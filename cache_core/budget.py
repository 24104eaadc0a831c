"""How many bytes a kind of value may take."""

import re
import reprlib
from dataclasses import dataclass

MB = 10**6
GB = 10**9
MAX_BYTES = 2**62  # The stores count in 64 bits. A larger size means the same: no limit.

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as 4096, "512MB" or "1.5 GiB"."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None:
        raise ValueError(
            f"{reprlib.repr(size)} is not a size. Give bytes, or a number with a unit, such as 512MB."
        )
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(min(float(number) * (1024 if binary else 1000) ** power, MAX_BYTES))


@dataclass(frozen=True, init=False)
class Budget:
    """Byte limits for one kind of value, in memory (`hot`) and in a cache folder or on a server (`disk`).

    None keeps the default. A store remembers a disk budget once given, so that a later process with the
    default doesn't evict what an earlier one was allowed to store.
    """

    hot: int | None
    disk: int | None

    def __init__(self, hot: int | str | None = None, disk: int | str | None = None) -> None:
        object.__setattr__(self, "hot", None if hot is None else parse_size(hot))
        object.__setattr__(self, "disk", None if disk is None else parse_size(disk))
