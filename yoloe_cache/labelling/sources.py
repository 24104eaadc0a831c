"""Finding the images and videos that a user means, and giving each a name of its own."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from cache_core.files import user_path

WRITABLE_SUFFIXES = {".avif", ".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES = {*WRITABLE_SUFFIXES, ".dng", ".heic", ".heif", ".jfif", ".mpo"}
VIDEO_SUFFIXES = {".asf", ".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}


class Source(NamedTuple):
    """Strings, because a `Path` takes several times the memory."""

    path: str  # As the user would write it.
    name: str  # Within the source tree, with forward slashes.
    stem: str  # The name less its suffix, and unlike any other source's.

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix

    @property
    def is_video(self) -> bool:
        # Folders aren't searched for .ts, which is also TorchScript and TypeScript.
        return self.suffix.lower() in {*VIDEO_SUFFIXES, ".ts"}


def find_sources(given: Sequence[str], is_output: Callable[[str], bool]) -> list[Source]:
    """Folders and globs leave out what `is_output`, or a second run would label the first one's pictures."""
    paths: dict[str, str] = {}
    roots = []
    for text in given:
        path = user_path(text)
        if path.is_file():
            root, files = path.parent, [str(path)]
        else:
            root, files = _search(path)
            files = [file for file in files if not is_output(file)] or files
            if not files:
                raise ValueError(f"There are no images or videos in {text}.")
        roots.append(absolute(root))
        for file in files:
            paths.setdefault(absolute(file), file)
    tree = os.path.commonpath(roots)
    names = [Path(file).relative_to(tree).as_posix() for file in paths]
    return [Source(*fields) for fields in zip(paths.values(), names, _stems(names), strict=True)]


def lies_under(given: Sequence[str], file: str) -> bool:
    """Whether these folders and globs would find a file at that absolute path."""
    for text in given:
        path = user_path(text)
        pattern = glob.escape(absolute(path)) if path.exists() else absolute(path)
        if _matches(Path(pattern).parts, Path(file).parts):
            return True
    return False


def _matches(pattern: tuple[str, ...], parts: tuple[str, ...]) -> bool:
    """Whether a glob matches a path, or a folder above it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or _matches(pattern, parts[1:])
    return fnmatch(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])


def absolute(path: str | Path) -> str:
    return os.path.normpath(Path(path).absolute())  # Not resolved: a link keeps its place in the tree.


def _search(path: Path) -> tuple[Path, list[str]]:
    if path.is_dir():
        return path, list(_walk(path))
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise FileNotFoundError(f"{path} does not exist, and matches nothing.")
    root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
    return root, [file for match in matches for file in (_walk(match) if match.is_dir() else _media([match]))]


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # A link back up.
        return
    # Hidden files include the "._a.jpg" that macOS leaves beside "a.jpg".
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):  # noqa: PTH208
        path = folder / name
        yield from _walk(path, above | {real}) if path.is_dir() else _media([path])


def _media(paths: list[Path]) -> list[str]:
    return [str(path) for path in paths if path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES]


def _stems(names: list[str]) -> Iterator[str]:
    """a.jpg beside a.png becomes a_jpg. Case is ignored, as some file systems do."""
    plain = [name.removesuffix(Path(name).suffix) for name in names]
    taken = Counter(stem.casefold() for stem in plain)
    for name, stem in zip(names, plain, strict=True):
        if taken[stem.casefold()] > 1:
            stem = f"{stem}_{Path(name).suffix[1:]}"
            while taken[stem.casefold()]:
                stem += "_"
            taken[stem.casefold()] = 1
        yield stem
