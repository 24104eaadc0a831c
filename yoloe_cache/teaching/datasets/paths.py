"""Finding the files that a data set names, often as another computer or a web server knew them."""

import filecmp
import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from yoloe_cache.media.kinds import IMAGE_SUFFIXES

MAX_TAIL_PARTS = 32


def files_under(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """List a tree's files of those kinds, through links, but not hidden ones such as macOS's `._a.jpg`."""

    def walk(parent: Path, above: set[Path]) -> Iterator[Path]:
        real = parent.resolve()
        for child in () if real in above else parent.glob("[!.]*"):  # A link may lead back up.
            if child.suffix.lower() in suffixes and not child.is_dir():
                yield child
            elif not os.access(child, os.R_OK):
                warnings.warn(f"Passed over {child}: it is locked, or a link to nothing.", stacklevel=2)
            elif child.is_dir():
                yield from walk(child, above | {real, *real.parents})

    return sorted(walk(folder, set()))


def spellings(name: str) -> list[str]:
    """List what a file may be called on disk. Label Studio gives its address, or puts a hash before it."""
    query = re.search(r"\?(?:d|filepath)=([^&]*)", name)
    decoded = unquote(query[1] if query else name.partition("?")[0])
    ways = [way.replace("\\", "/") for way in (name, decoded)]
    ways.append(re.sub(r"(?:^|(?<=/))[0-9a-f]{8}(?:-|__)(?=[^/]+$)", "", ways[-1]))
    composed = (unicodedata.normalize(form, way) for way in ways for form in ("NFC", "NFD"))
    return list(dict.fromkeys([ways[0], *composed]))


def tails(path: str) -> list[str]:
    """List a path and its ever shorter ends: a/b/c, b/c and c."""
    parts = PurePosixPath(path).parts
    return [path, *("/".join(parts[n:]) for n in range(max(1, len(parts) - MAX_TAIL_PARTS), len(parts)))]


def existing(paths: Iterable[Path]) -> list[Path]:
    return list(filter(os.path.exists, paths))  # pathlib's raises for a name that is too long.


def only_one(paths: list[Path], subject: object, *, or_copies: bool = False) -> Path:
    """Return the first path, if the others are links to it, or copies where those will do."""
    first, *others = paths
    for other in others:
        if not (first.samefile(other) or (or_copies and filecmp.cmp(first, other, shallow=False))):
            raise ValueError(f"{subject} could mean {first} or {other}. Name one in full, or move one away.")
    return first


def check_distinct(claims: Iterable[tuple[object, Path]]) -> None:
    """Refuse two entries that lead to one picture, as the labels of one are probably another picture's."""
    claimants: dict[Path, object] = {}
    for claimant, picture in claims:
        if picture in claimants:
            raise ValueError(
                f"Both {claimants[picture]} and {claimant} lead to {picture}. Give each its own picture."
            )
        claimants[picture] = claimant
