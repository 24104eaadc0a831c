"""Finding the images and videos that a user means, and giving each a name of its own."""

import glob
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cache_core.console import printable
from cache_core.files import user_path
from yoloe_cache.media.exclusions import matches
from yoloe_cache.media.kinds import IMAGE_SUFFIXES, NAMED_VIDEO_SUFFIXES, VIDEO_SUFFIXES
from yoloe_cache.media.own_files import OwnFiles
from yoloe_cache.media.source_lists import expand_lists
from yoloe_cache.media.walk import MISSING, Walk, fixed_part, why_not_a_file
from yoloe_cache.media.walk import absolute as absolute

_MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | NAMED_VIDEO_SUFFIXES


class Source(NamedTuple):
    """Strings, because a `Path` takes several times the memory."""

    path: str  # As the user would write it.
    name: str  # Within the source tree, with forward slashes.
    stem: str  # The name less its suffix, and unlike any other source's.
    first_name: str = ""  # The name that an output folder first knew it by, if that was another.

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix

    @property
    def is_video(self) -> bool:
        return (suffix := self.suffix.lower()) in VIDEO_SUFFIXES or suffix in NAMED_VIDEO_SUFFIXES


@dataclass
class Found:
    """What files, folders, globs and lists came to."""

    root: str = ""  # Names start here. It is empty if the files are on several drives.
    files: dict[str, str] = field(default_factory=dict)  # By absolute path, as the user would write each.
    unreadable: dict[str, str] = field(default_factory=dict)  # Folders and files, with the cause.
    folders: set[str] = field(default_factory=set)
    globs: list[str] = field(default_factory=list)
    left_out: set[str] = field(default_factory=set)  # Absolute paths of files and folders.

    def names(self, root: str) -> dict[str, str]:
        """Return each file's name under `root`, by its absolute path."""
        return {path: name_under(root, path) for path in self.files}

    def sources(self) -> list[Source]:
        return named(self.files.values(), self.names(self.root).values(), {})

    def covers(self, file: str) -> bool:
        """Tell whether these folders and globs would find a file at that absolute path."""
        path = Path(file)
        return not self.folders.isdisjoint(map(str, path.parents)) or any(
            matches((*Path(pattern).parts, "**"), path.parts) for pattern in self.globs
        )

    def leaves_out(self, file: str) -> bool:
        """Tell whether the file at that absolute path was excluded, is clutter, or was written by a run."""
        return file not in self.files and not self.left_out.isdisjoint([file, *map(str, Path(file).parents)])


def common_root(paths: Iterable[str]) -> str:
    """Return the deepest folder that these absolute paths share, or "" if they are on several drives."""
    try:
        return os.path.commonpath(list(paths))
    except ValueError:
        return ""


def name_under(root: str, path: str) -> str:
    """Return a relative name, as long as the part of the path that it stands for.

    With no root the drive is part of it: C:/a.jpg gives C_/a.jpg, and //nas/a.jpg gives __nas/a.jpg.
    """
    if root:
        return path[len(root.rstrip(os.sep)) + 1 :].replace(os.sep, "/")
    return re.sub(r"^[/.?]+|:", lambda match: "_" * len(match[0]), path.replace(os.sep, "/"))


def find_sources(given: Sequence[str]) -> list[Source]:
    return search(given).sources()


def search(
    given: Sequence[str], root: Path | None = None, exclude: Sequence[str] = (), save_dir: Path | None = None
) -> Found:
    """Find the sources, and warn of what is passed over.

    Folders and globs leave out an archive's clutter, and the pictures that any run wrote. Those in
    `save_dir`, this run's output folder, are expected, and get no warning.
    """
    finder = _Finder(exclude, save_dir)
    found = finder.find(given)
    if root:
        found.root = absolute(root)
        for path, file in found.files.items():
            if not os.path.normcase(path).startswith(os.path.normcase(found.root).rstrip(os.sep) + os.sep):
                raise ValueError(f"{file} is not under --root, {root}.")
    for notice in finder.notices():
        warnings.warn(printable(notice), stacklevel=2)
    return found


class _Finder:
    def __init__(self, exclude: Sequence[str], save_dir: Path | None) -> None:
        self._walk, self._own_files = Walk([exclude] if isinstance(exclude, str) else exclude), OwnFiles()
        self._save_dir = save_dir and Path(os.path.realpath(save_dir))
        self._found = Found(unreadable=self._walk.unreadable)
        self._outputs: dict[str, Path] = {}  # The output folder of each file that was left out as ours.

    def find(self, given: Sequence[str]) -> Found:
        found, walk, typed = self._found, self._walk, set(given)
        starts = {text: _start(user_path(text)) for text in expand_lists(given, found.unreadable.__setitem__)}
        found.root = common_root({start for start in starts.values() if start})
        typed_paths = {Path(absolute(user_path(text))) for text in typed}
        for text, start in starts.items():
            path, omissions = user_path(text), walk.omissions()
            # The shell may have expanded a glob, so --exclude holds for named paths too. But what is named
            # besides a folder that holds it is meant as an exception.
            is_exception = text in typed and not typed_paths.isdisjoint(Path(absolute(path)).parents)
            if not is_exception and walk.excludes(path, below=found.root):
                continue
            files = self._files(path)
            is_complete = omissions == walk.omissions()
            if not files and text in typed and is_complete:
                raise self._nothing_in([text])
            if start and files != [str(path)]:
                files = self._without_outputs(files, start, is_all=is_complete and start == absolute(path))
            for file in files:
                found.files.setdefault(absolute(file), file)
        if not found.files:
            raise self._nothing_in(given)
        found.left_out = set(map(absolute, [*walk.clutter, *walk.excluded, *self._outputs]))
        return found

    def _files(self, path: Path) -> list[str]:
        if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises in an unreadable folder)
            self._found.folders.add(absolute(path))
            return list(self._walk.folder(path))
        if why_not_a_file(path) == MISSING:
            if next(glob.iglob(str(path), recursive=True), None):  # noqa: PTH207
                self._found.globs.append(absolute(path))
                return list(self._walk.glob(path))
            if set(str(path)) & set("*?") or path.suffix.lower() not in _MEDIA_SUFFIXES:
                list(self._walk.glob(path))  # An unreadable folder may be the cause.
                raise FileNotFoundError(f"{path} does not exist, and matches nothing.{self._hint()}")
        return list(self._walk.file(path))

    def _without_outputs(self, files: list[str], start: str, is_all: bool) -> list[str]:
        """Drop what runs wrote, unless nothing else was found and the user pointed at it.

        That is so if the search starts inside the output folder, or `is_all` of one that isn't this run's.
        """
        outputs = {file: folder for file in files if (folder := self._own_files.output_folder_of(file))}
        if len(outputs) == len(files):
            real = Path(os.path.realpath(start))
            meant = {*real.parents, *([real] if is_all and real != self._save_dir else [])}
            outputs = {file: folder for file, folder in outputs.items() if folder not in meant}
        self._outputs |= outputs
        return [file for file in files if file not in outputs]

    def _nothing_in(self, given: Sequence[str]) -> Exception:
        for text in given:
            if self._found.unreadable.get(str(user_path(text))) == MISSING:
                return FileNotFoundError(f"{text} does not exist, and matches nothing.")
        return ValueError(f"There are no images or videos in {', '.join(given)}.{self._hint()}")

    def _hint(self) -> str:
        walk = self._walk
        hints = [
            *(f" {path} was skipped: {cause}." for path, cause in walk.unreadable.items()),
            *(f" {path} is left out by --exclude." for path in walk.excluded),
            *(f" {path} is of a kind that isn't looked for." for path in walk.other_kinds),
            *(f" {path} is read only if you name it." for path in [*walk.clutter, *self._outputs]),
        ]
        return hints[0] if hints else ""

    def notices(self) -> list[str]:
        def not_named(paths: Iterable[str]) -> list[str]:
            return [
                path
                for whole, path in {absolute(path): path for path in paths}.items()
                if whole not in self._found.files and whole not in self._found.folders
            ]

        notices = [
            f"Passed over {path}: folders aren't searched for this kind."
            for path in not_named(self._walk.other_kinds)
        ]
        if clutter := not_named(self._walk.clutter):
            more = f" and {len(clutter) - 1:,} more" if len(clutter) > 1 else ""
            notices.append(
                f"Passed over {clutter[0]}{more}: thumbnails, previews, snapshots and recycle bins "
                "are read only if you name them."
            )
        folders = {self._outputs[file] for file in not_named(self._outputs)}
        return notices + [
            f"Passed over what was saved to {folder}: it is an output folder. Name those files to read them."
            for folder in sorted(folders)
            if folder != self._save_dir
        ]


def _start(path: Path) -> str | None:
    """Return the folder that names start from. A file that will be skipped has no say in that."""
    if not why_not_a_file(path):
        return absolute(path.parent)
    if os.path.isdir(path):  # noqa: PTH112
        return absolute(path)
    return absolute(fixed_part(path)) if glob.has_magic(str(path)) else None


def named(paths: Iterable[str], names: Iterable[str], earlier: Mapping[str, str]) -> list[Source]:
    """Give each source its own stem: a.jpg beside a.png gets a_jpg, unless it has an `earlier` one.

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
