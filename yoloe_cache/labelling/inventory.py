"""Matching a run's sources to those in the journal, and telling whether they have changed."""

import os
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from yoloe_cache.labelling.journal import Entry, Journal
from yoloe_cache.labelling.sources import Found, Source, absolute, named

CHUNK_BYTES = 2**20


class Inventory(NamedTuple):
    entries: dict[Source, Entry]  # This run's sources, in order.
    others: list[Entry]  # Of earlier runs. Their outputs stay.
    gone: list[Entry]  # They lay in this run's folders or globs, and were deleted.


def take_inventory(journal: Journal, found: Found, keeps_root: bool, resume: bool) -> Inventory:
    """With `keeps_root`, sources that lie under an earlier run's root are named from there."""
    known = {entry.path: entry for entry in journal.entries()}
    roots = {_root(entry) for path, entry in known.items() if path in found.files and entry.name}
    roots = {root for root in roots if keeps_root and Path(found.root).is_relative_to(root)}
    names = found.names(min(roots, key=len, default=found.root))
    missed = [entry for path, entry in known.items() if path not in names]
    with journal.transaction():
        for entry, path in _moves(
            missed, {n: path for path, n in names.items() if path not in known}, resume
        ):
            known[path] = known.pop(entry.path)
            entry.path = path
            journal.put(entry)
        others, gone = list[Entry](), list[Entry]()
        taken = {name: path for path, name in names.items()}
        for entry in (entry for path, entry in known.items() if path not in names):
            if entry.name in taken:
                _give_way(journal, entry, taken[entry.name])
            else:
                (gone if found.covers(entry.path) and is_gone(entry.path) else others).append(entry)
        staying = [*others, *(entry for path, entry in known.items() if names.get(path) == entry.name)]
        sources = named(found.files.values(), names.values(), {one.name: one.stem for one in staying})
        entries = {
            source: known.get(path) or journal.add(path, source.name, source.stem)
            for path, source in zip(names, sources, strict=True)
        }
    return Inventory(entries, others, gone)


def _moves(missed: list[Entry], new: dict[str, str], resume: bool) -> list[tuple[Entry, str]]:
    """Entries whose name now belongs to another path, because their tree was moved or copied."""
    by_root, moves = defaultdict[str, list[Entry]](list), []
    for entry in missed:
        if entry.name:
            by_root[_root(entry)].append(entry)
    for entries in by_root.values():
        namesakes = [entry for entry in entries if entry.name in new]
        copies = {
            one for one in namesakes if resume and one.digest and one.digest == digest_of(new[one.name])
        }
        is_copied_tree = 2 * len(copies) >= max(sum(bool(entry.digest) for entry in entries), 1)
        for entry in namesakes:
            if entry in copies:
                entry.state = state_of(new[entry.name])
            if is_copied_tree or entry in copies or is_gone(entry.path):
                moves.append((entry, new.pop(entry.name)))
    return moves


def _give_way(journal: Journal, entry: Entry, path: str) -> None:
    remedy = "Name a folder above both with --root, or save to another folder."
    if file := next(journal.files_of(entry), None):
        raise ValueError(
            f"{journal.folder / file.name} was made from {entry.path}, and {path} would replace it. {remedy}"
        )
    warnings.warn(f"{path} takes the place of {entry.path}, which has the same name. {remedy}", stacklevel=1)
    journal.forget(entry)


def is_unchanged(journal: Journal, entry: Entry) -> bool:
    """Hashes the file only if the file system says that it was touched."""
    state = state_of(entry.path)
    if not entry.digest or not state:
        return False
    if state != entry.state:
        if digest_of(entry.path) != entry.digest:
            return False
        entry.state = state
        journal.put(entry)
    return True


def state_of(path: str) -> str | None:
    with suppress(OSError):
        stat = Path(path).stat()
        return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
    return None


def digest_of(path: str) -> str | None:
    with suppress(OSError), Path(path).open("rb") as file:
        digest = blake3()
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
        return digest.hexdigest()
    return None


def _root(entry: Entry) -> str:
    return absolute(entry.path[: -len(entry.name)])


def is_gone(file: str) -> bool:
    """One in an unreadable folder is not."""
    try:
        os.lstat(file)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
