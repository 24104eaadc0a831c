"""Finding the images and videos that a user means, and giving each a name of its own."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from cache_core.files import user_path
from yoloe_cache.labelling.media import IMAGE_SUFFIXES, NAMED_VIDEO_SUFFIXES, VIDEO_SUFFIXES, looks_like_media
from yoloe_cache.labelling.source_lists import expand_lists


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
        return (suffix := self.suffix.lower()) in VIDEO_SUFFIXES or suffix in NAMED_VIDEO_SUFFIXES


@dataclass
class Found:
    """What files, folders, globs and lists came to."""

    root: str = ""  # Names start here.
    files: dict[str, str] = field(default_factory=dict)  # By absolute path, as the user would write each.
    unreadable: dict[str, str] = field(default_factory=dict)  # Folders and listed files, with the cause.
    passed_over: list[str] = field(default_factory=list)  # Media of kinds that folders aren't searched for.
    folders: set[str] = field(default_factory=set)
    globs: list[str] = field(default_factory=list)

    def names(self, root: str) -> dict[str, str]:
        """By absolute path."""
        start = len(root.rstrip(os.sep)) + 1
        return {path: path[start:].replace(os.sep, "/") for path in self.files}

    def sources(self) -> list[Source]:
        return named(self.files.values(), self.names(self.root).values(), {})

    def covers(self, file: str) -> bool:
        """Whether these folders and globs would find a file at that absolute path."""
        path = Path(file)
        return not self.folders.isdisjoint(map(str, path.parents)) or any(
            _matches(Path(pattern).parts, path.parts) for pattern in self.globs
        )


def find_sources(given: Sequence[str], is_output: Callable[[str], bool]) -> list[Source]:
    return search(given, is_output).sources()


def search(given: Sequence[str], is_output: Callable[[str], bool], root: Path | None = None) -> Found:
    """Folders and globs leave out what `is_output`, or a second run would label the first one's pictures."""
    found, roots = Found(), set()
    for text in expand_lists(given, found.unreadable.__setitem__):
        path = user_path(text)
        if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises in an unreadable folder)
            folder, files = path.parent, [str(path)]
        else:
            folder, files = _search(path, found)
            files = [file for file in files if not is_output(file)] or files
            if not files and text in given and str(path) not in found.unreadable:
                raise ValueError(f"There are no images or videos in {text}.{_hint(found)}")
        roots.add(absolute(folder))
        for file in files:
            found.files.setdefault(absolute(file), file)
    if not found.files:
        raise ValueError(f"There are no images or videos in {', '.join(given)}.{_hint(found)}")
    found.root = absolute(root) if root else os.path.commonpath(list(roots))
    if outside := [file for file in found.files if not file.startswith(found.root.rstrip(os.sep) + os.sep)]:
        raise ValueError(f"{found.files[outside[0]]} is not under --root, {root}.")
    found.passed_over = [
        file for file in dict.fromkeys(found.passed_over) if absolute(file) not in found.files
    ]
    return found


def _hint(found: Found) -> str:
    for path, cause in found.unreadable.items():
        return f" {path} was skipped: {cause}."
    return f" {found.passed_over[0]} is of a kind that isn't looked for." if found.passed_over else ""


def _matches(pattern: tuple[str, ...], parts: tuple[str, ...]) -> bool:
    """Whether a glob matches a path, or a folder above it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or _matches(pattern, parts[1:])
    return fnmatch(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])


def absolute(path: str | Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (not resolved: a link keeps its place in the tree)


def _search(path: Path, found: Found) -> tuple[Path, list[str]]:
    if not _is_missing(path):
        found.folders.add(absolute(path))
        return path, list(_walk(path, found))
    root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
    for above in (one for one in path.parents if one.is_relative_to(root)):
        for folder in glob.iglob(f"{above}{os.sep}", recursive=True):  # noqa: PTH207
            _listed(Path(folder), found)  # A glob passes over an unreadable folder in silence.
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise FileNotFoundError(f"{path} does not exist, and matches nothing.{_hint(found)}")
    found.globs.append(absolute(path))
    return root, [file for match in matches for file in _under(match, found)]


def _is_missing(path: Path) -> bool:
    try:
        return not path.exists()
    except PermissionError:
        return False


def _listed(folder: Path, found: Found) -> list[str]:
    try:
        names = os.listdir(folder)  # noqa: PTH208
        os.stat(f"{folder}{os.sep}.")  # noqa: PTH116 (it may let us list its files, but not reach them)
    except OSError as error:
        found.unreadable[str(folder)] = error.strerror or str(error)
        return []
    # Hidden files include the "._a.jpg" that macOS leaves beside "a.jpg".
    return sorted(name for name in names if not name.startswith("."))


def _walk(folder: Path, found: Found, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    if (real := folder.resolve()) not in above:  # Or it is a link back up.
        for name in _listed(folder, found):
            yield from _under(folder / name, found, above | {real})


def _under(path: Path, found: Found, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    if os.path.isdir(path):  # noqa: PTH112
        yield from _walk(path, found, above)
    elif (suffix := path.suffix.lower()) in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES:
        yield str(path)
    elif looks_like_media(str(path)):
        found.passed_over.append(str(path))


def named(paths: Iterable[str], names: Iterable[str], earlier: Mapping[str, str]) -> list[Source]:
    """a.jpg beside a.png gets the stem a_jpg, unless it has an `earlier` one.

    Case is ignored, as some file systems do.
    """
    plain = {name: name.removesuffix(Path(name).suffix) for name in names}
    stems = {**plain, **earlier}
    taken = Counter(stem.casefold() for stem in stems.values())
    for name, stem in plain.items():
        if name not in earlier and taken[stem.casefold()] > 1:
            stem = f"{stem}_{Path(name).suffix[1:]}"
            while taken[stem.casefold()]:
                stem += "_"
            stems[name], taken[stem.casefold()] = stem, 1
    return [Source(path, name, stems[name]) for path, name in zip(paths, plain, strict=True)]
