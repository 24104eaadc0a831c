"""Walking folders and globs for images and videos, with a note of all that is not taken."""

import errno
import glob
import os
import stat
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from yoloe_cache.media.exclusions import CLUTTER, Patterns
from yoloe_cache.media.kinds import IMAGE_SUFFIXES, VIDEO_SUFFIXES, looks_like_media

MISSING = "it does not exist"


class Walk:
    """Paths are kept as the user would write them."""

    def __init__(self, exclude: Sequence[str]) -> None:
        self._exclude, self._clutter = Patterns(exclude), Patterns(CLUTTER)
        self.unreadable: dict[str, str] = {}  # With the cause.
        self.other_kinds: list[str] = []  # Media that folders aren't searched for.
        self.clutter: list[str] = []
        self.excluded: list[str] = []
        self._skips = 0

    def omissions(self) -> int:
        """Count the times that something was skipped or left out."""
        return self._skips + len(self.clutter) + len(self.excluded)

    def _skip(self, path: Path, cause: str) -> None:
        self.unreadable[str(path)] = cause
        self._skips += 1

    def file(self, path: Path) -> Iterator[str]:
        if cause := why_not_a_file(path):
            self._skip(path, cause)
        else:
            yield str(path)

    def folder(self, path: Path, above: frozenset[str] = frozenset()) -> Iterator[str]:
        if (real := os.path.realpath(path)) not in above:  # Or it is a link back up.
            whole, above = Path(absolute(path)), above | {real}
            for name in self._listed(path):
                if not self._leaves_out(child := path / name, whole / name):
                    yield from self._under(child, above)

    def glob(self, pattern: Path) -> Iterator[str]:
        root = fixed_part(pattern)

        def is_wanted(match: Path) -> bool:
            steps = reversed([match, *match.parents][: len(match.parts) - len(root.parts)])
            return not any(
                self._leaves_out(step, Path(absolute(step)), is_named=step.name in pattern.parts)
                for step in steps
            )

        for above in (parent for parent in pattern.parents if parent.is_relative_to(root)):
            for folder in filter(is_wanted, _matches(f"{above}{os.sep}")):
                self._listed(folder)  # A glob passes over an unreadable folder in silence.
        for match in filter(is_wanted, _matches(str(pattern))):
            yield from self._under(match)

    def excludes(self, path: Path, below: str) -> bool:
        """Tell whether the user excluded a named path, or a folder between it and `below`."""
        if not self._exclude:
            return False
        whole = Path(absolute(path))
        steps = takewhile(lambda step: step != Path(below), (whole, *whole.parents))
        if is_excluded := any(map(self._exclude.match, steps)):
            self.excluded.append(str(path))
        return is_excluded

    def _leaves_out(self, path: Path, whole: Path, is_named: bool = False) -> bool:
        if self._exclude.match(whole):
            self.excluded.append(str(path))
        elif not is_named and self._clutter.match(whole):
            self.clutter.append(str(path))
        else:
            return False
        return True

    def _under(self, path: Path, above: frozenset[str] = frozenset()) -> Iterator[str]:
        if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises in an unreadable folder)
            yield from self.folder(path, above)
        elif (suffix := path.suffix.lower()) in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES:
            yield from self.file(path)
        elif looks_like_media(str(path)):
            self.other_kinds.append(str(path))

    def _listed(self, folder: Path) -> list[str]:
        try:
            names = os.listdir(folder)  # noqa: PTH208
            os.stat(f"{folder}{os.sep}.")  # noqa: PTH116 (it may let us list its files, but not reach them)
        except OSError as error:
            self._skip(folder, error.strerror or str(error))
            return []
        # Hidden files include the "._a.jpg" that macOS leaves beside "a.jpg".
        return sorted(name for name in names if not name.startswith("."))


def why_not_a_file(path: Path) -> str | None:
    """Look without opening it, because opening a pipe waits for a writer."""
    try:
        is_file = stat.S_ISREG(path.stat().st_mode)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):  # The last is Windows' for a glob.
            return "it is a link to nothing" if os.path.lexists(path) else MISSING
        return error.strerror or str(error)
    return None if is_file else "it is not a regular file, but a pipe, a socket or a device"


def fixed_part(pattern: Path) -> Path:
    return Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))


def _matches(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


def absolute(path: str | Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (not resolved: a link keeps its place in the tree)
