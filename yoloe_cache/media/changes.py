"""Telling whether a file has changed, moved or gone since a job last read it."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple, Protocol

from blake3 import blake3


class Seen(Protocol):
    """A job remembers this about each file that it has read."""

    @property
    def path(self) -> str: ...
    @property
    def state(self) -> str | None: ...
    @property
    def digest(self) -> str | None: ...


class Changes(NamedTuple):
    unchanged: dict[str, str]  # The present state of each file that still holds what it held, by path.
    arrivals: dict[str, dict[str, str]]  # By digest, the paths that known content came to, with their states.
    moves: dict[str, str]  # The new path, by the former one.


def state_of(path: str) -> str | None:
    """Return what the file system says of a file. While that holds, the file need not be hashed again."""
    with suppress(OSError):
        stat = Path(path).stat()
        return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
    return None


def digest_of(path: str) -> str | None:
    if os.path.isfile(path):  # noqa: PTH113 (opening a FIFO would wait for ever)
        with suppress(OSError), Path(path).open("rb") as file:
            return file_digest(file, blake3).hexdigest()  # type: ignore[type-var]
    return None


def is_gone(path: str) -> bool:
    """Tell whether nothing is at a path. A file in an unreadable folder is not known to be gone."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def state_if_unchanged(seen: Seen, digest: Callable[[str], str | None] = digest_of) -> str | None:
    """Return a file's present state if it holds what it held. It is hashed only if it was touched."""
    state = state_of(seen.path) if seen.digest else None
    return state if state and (state == seen.state or digest(seen.path) == seen.digest) else None


def find_changes(
    known: Mapping[str, Seen],
    paths: Collection[str],
    is_protected: Callable[[str], bool] = lambda path: False,
    with_copies: bool = False,
) -> Changes:
    """Compare the files at `paths` with those that were seen before.

    A file has moved if its content has left its path and come to another. A protected file has the first
    claim among equal ones, and keeps its path until it is found elsewhere. With `with_copies`, content
    counts as arrived even if it is also still where it was.
    """
    digest = cache(digest_of)
    states = {path: state_if_unchanged(entry, digest) for path, entry in known.items() if path in paths}

    def has_left(seen: Seen) -> bool:
        return not states[seen.path] if seen.path in states else is_gone(seen.path)

    sought = defaultdict[str, list[Seen]](list)
    for seen in known.values():
        if seen.digest and (with_copies or has_left(seen)):
            sought[seen.digest].append(seen)
    sizes = {_size(seen.state) for equals in sought.values() for seen in equals}
    arrivals = defaultdict[str, dict[str, str]](dict)
    for path in paths if sought else ():
        may_be_new = path not in known or (known[path].digest and not states[path])
        state = state_of(path) if may_be_new else None
        # Only a file of a known size is hashed, unless some size was not recorded.
        if state and sizes & {_size(state), ""} and (content := digest(path) or "") in sought:
            arrivals[content][path] = state
    moves: dict[str, str] = {}
    for content, places in arrivals.items():
        lost = sorted(filter(has_left, sought[content]), key=lambda seen: not is_protected(seen.path))
        moves.update(_pairs(lost, dict(places)))
    while blocked := [
        old for old, new in moves.items() if new in known and new not in moves and is_protected(new)
    ]:
        for old in blocked:
            del moves[old]
    return Changes({path: state for path, state in states.items() if state}, dict(arrivals), moves)


def _pairs(lost: list[Seen], places: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Match equal files to new paths, by the inode after a rename and otherwise by the end of the path."""
    depth = (
        max((len(Path(entry.path).parts) for entry in lost), default=0) if len(lost) + len(places) > 2 else 0
    )
    clues: list[Callable[[str, str | None], str]] = [partial(_tail, n) for n in range(depth, -1, -1)]
    waiting = {seen.path: seen.state for seen in lost}
    for clue in (_inode, *clues):
        by_clue = defaultdict[str, deque[str]](deque)
        for path, state in places.items():
            by_clue[clue(path, state)].append(path)
        for old in list(waiting):
            if matches := by_clue[clue(old, waiting[old])]:
                yield old, (new := matches.popleft())
                del waiting[old], places[new]


def _size(state: str | None) -> str:
    return (state or "").partition(" ")[0]


def _inode(path: str, state: str | None) -> str:
    """Return the inode with the time of the last write, because a deleted file's inode is soon used again."""
    return " ".join((state or "").split()[1::2])


def _tail(count: int, path: str, state: str | None) -> str:
    return "/".join(Path(path).parts[::-1][:count])
