"""Telling the files that a run wrote, into any output folder, from a user's own files beside them."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

JOURNAL = ".yoloe-cache-journal"
LOCK = ".yoloe-cache-lock"
FORMER_RECORD = ".yoloe-cache-outputs"
# The folders that output formats take under an output folder.
FORMAT_FOLDERS = {"images", "yolo", "yolo-seg", "yolo-flat", "yolo-seg-flat", "cvat", "voc", "review"}


class OwnFiles:
    """Each output folder's journal is read once, and is not changed."""

    def __init__(self) -> None:
        self._output_folders = cache(self._find_output_folders)
        self._wrote = cache(_what_was_written)

    def output_folder_of(self, file: str) -> Path | None:
        """Return the real path of the output folder that this file was written to, if a run wrote it."""
        is_link = os.path.islink(file)  # noqa: PTH114 (pathlib's raises in an unreadable folder)
        for path in (file, os.path.realpath(file)) if is_link else (file,):
            parent, name = os.path.split(path)
            for folder, within in self._output_folders(parent):
                if self._wrote(folder)((within / name).as_posix()):
                    return folder
        return None

    @staticmethod
    def _find_output_folders(parent: str) -> list[tuple[Path, Path]]:
        """List those at or above a folder, each with the way down from it. Links may lead in or out."""
        return [
            (Path(os.path.realpath(folder)), path.relative_to(folder))
            for path in map(Path, {os.path.abspath(parent), os.path.realpath(parent)})  # noqa: PTH100
            for folder in (path, *path.parents)
            if any(os.path.isfile(folder / name) for name in (JOURNAL, FORMER_RECORD))  # noqa: PTH113
        ]


def _what_was_written(folder: Path) -> Callable[[str], bool]:
    try:
        journal = folder / JOURNAL
        names = _journal_names(journal) if journal.is_file() else dict(read_former_record(folder))
    except (OSError, sqlite3.Error):  # With no list, whatever lies where a format writes counts as ours.
        return lambda name: name.partition("/")[0] in FORMAT_FOLDERS
    return names.__contains__


def _journal_names(journal: Path) -> set[str]:
    # Only SQLite may open it: to close the file in any other way would lift this process's lock on it.
    # While it is in use, or after a kill, its latest rows are in the log, which `immutable` ignores.
    mode = "mode=ro" if Path(f"{journal}-wal").is_file() else "immutable=1"
    with closing(sqlite3.connect(f"{journal.as_uri()}?{mode}", uri=True)) as db:
        return {os.fsdecode(name) for (name,) in db.execute("SELECT name FROM files")}


def read_former_record(folder: Path) -> Iterator[tuple[str, str | None]]:
    """Yield each file's name and its source, if known, from the JSON lines that preceded the journal."""
    with (folder / FORMER_RECORD).open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # A killed run may have left half a line.
                fields = json.loads(line)
                name, source = fields if isinstance(fields, list) else (fields, None)
                yield str(name), source
