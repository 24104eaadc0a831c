"""Matching a run's sources to those in the journal, and telling whether they have changed."""

import os
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from yoloe_cache.labelling.journal import Entry, Journal
from yoloe_cache.media.sources import Found, Source, absolute, named

CHUNK_BYTES = 2**20


class Inventory(NamedTuple):
    entries: dict[Source, Entry]  # This run's sources, in order.
    others: list[Entry]  # Of earlier runs. Their outputs stay.
    gone: list[Entry]  # They lay in this run's folders or globs, and were deleted or are now left out.


def take_inventory(
    journal: Journal,
    earlier: Iterable[Entry],
    found: Found,
    is_corrected: Callable[[Entry], bool],
    keeps_root: bool,
    resume: bool,
) -> Inventory:
    """With `keeps_root`, sources that lie under an earlier run's root are named from there."""
    known = {entry.path: entry for entry in earlier}
    with journal.transaction():
        followed = _followed(journal, known, found.files, is_corrected)
    present = [*followed, *(entry for path, entry in known.items() if path in found.files and entry.name)]
    roots = {
        root for root in set(map(_root, present)) if keeps_root and Path(found.root).is_relative_to(root)
    }
    names = found.names(min(roots, key=len, default=found.root))
    with journal.transaction():
        gone = _move(journal, known, followed)
        missed = [entry for path, entry in known.items() if path not in names]
        _move(journal, known, _namesakes(missed, {n: p for p, n in names.items() if p not in known}, resume))
        others, taken = list[Entry](), {name: path for path, name in names.items()}
        for entry in (entry for path, entry in known.items() if path not in names):
            if entry.name in taken:
                _resolve_name_clash(journal, entry, taken[entry.name], is_corrected(entry))
            else:
                is_missing = found.covers(entry.path) and is_gone(entry.path)
                (gone if is_missing or found.leaves_out(entry.path) else others).append(entry)
        staying = [*others, *filter(is_corrected, gone)]
        staying += (entry for path, entry in known.items() if names.get(path) == entry.name)
        sources = named(found.files.values(), names.values(), {one.name: one.stem for one in staying})
        entries = {}
        for path, source in zip(names, sources, strict=True):
            entry = known.get(path) or journal.add(path, source.name, source.stem)
            if (entry.name, entry.stem) != (source.name, source.stem):
                entry.first_name = entry.first_name or entry.name
                entry.name, entry.stem = source.name, source.stem
                journal.outdate(entry)
            entries[entry.source(source.path)] = entry
    return Inventory(entries, others, gone)


def _followed(
    journal: Journal, known: dict[str, Entry], paths: Collection[str], is_corrected: Callable[[Entry], bool]
) -> dict[Entry, str]:
    """Find the entries whose content has left its path for another of `paths`."""
    lost = defaultdict[str, list[Entry]](list)
    for path, entry in known.items():
        if entry.digest and (not is_unchanged(journal, entry) if path in paths else is_gone(path)):
            lost[entry.digest].append(entry)
    left = {entry.path for entries in lost.values() for entry in entries}
    sizes = {_size(entry.state) for entries in lost.values() for entry in entries}
    arrivals = defaultdict[str | None, dict[str, str | None]](dict)
    for path in (path for path in paths if lost and (path in left or path not in known)):
        if _size(state := state_of(path)) in sizes:
            arrivals[digest_of(path)][path] = state
    moves = {}
    for digest, entries in lost.items():
        places = arrivals[digest]
        # Among copies, a renamed file still has its inode, and one that went to another disk the end of
        # its path.
        depth = max(len(Path(entry.path).parts) for entry in entries) if len(entries) + len(places) > 2 else 0
        clues: list[Callable[[str, str | None], str]] = [partial(_tail, n) for n in range(depth, -1, -1)]
        for clue in (_inode, *clues):
            by_clue = defaultdict[str, deque[str]](deque)
            for path, state in places.items():
                by_clue[clue(path, state)].append(path)
            for entry in sorted(entries, key=is_corrected, reverse=True):
                if entry not in moves and (matches := by_clue[clue(entry.path, entry.state)]):
                    moves[entry] = matches.popleft()
                    del places[moves[entry]]
    # A corrected source keeps its path until it is found elsewhere.
    while blocked := [
        entry
        for entry, path in moves.items()
        if path in known and known[path] not in moves and is_corrected(known[path])
    ]:
        for entry in blocked:
            del moves[entry]
    return moves


def _size(state: str | None) -> str:
    return (state or "").partition(" ")[0]


def _inode(path: str, state: str | None) -> str:
    """Add the time of the last write, because a deleted file's inode is soon used again."""
    return " ".join((state or "").split()[1::2])


def _tail(count: int, path: str, state: str | None) -> str:
    return "/".join(Path(path).parts[::-1][:count])


def _move(journal: Journal, known: dict[str, Entry], moves: dict[Entry, str]) -> list[Entry]:
    """Return the entries whose files were written over."""
    for entry in moves:
        del known[entry.path]
    replaced = [known[path] for path in moves.values() if path in known]
    for entry, path in moves.items():
        known[path], entry.path = entry, path
        journal.put(entry)
    for entry in replaced:  # No later run may take it for the file that is there now.
        mark = f" (replaced {entry.id})"
        entry.path, entry.name, entry.stem = entry.path + mark, entry.name + mark, entry.stem + mark
        entry.digest = entry.settings = None
        journal.put(entry)
    return replaced


def _namesakes(missed: list[Entry], new: dict[str, str], resume: bool) -> dict[Entry, str]:
    """Find the entries whose name now belongs to another path, because their tree was moved or copied."""
    by_root, moves = defaultdict[str, list[Entry]](list), {}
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
                moves[entry] = new.pop(entry.name)
    return moves


def _resolve_name_clash(journal: Journal, entry: Entry, path: str, is_corrected: bool) -> None:
    remedy = "Name a folder above both with --root, or save to another folder."
    if file := next(journal.files_of(entry), None):
        raise ValueError(
            f"{journal.folder / file.name} was made from {entry.path}, and {path} would replace it. {remedy}"
        )
    if is_corrected:
        raise ValueError(f"The labels of {entry.path} were edited by hand, and {path} has its name. {remedy}")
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


def has_changed(journal: Journal, entry: Entry) -> bool:
    """Tell whether other content is at its path. A file that can't be read is not known to have changed."""
    return bool(entry.digest) and not is_unchanged(journal, entry) and digest_of(entry.path) is not None


def state_of(path: str) -> str | None:
    with suppress(OSError):
        stat = Path(path).stat()
        return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
    return None


def digest_of(path: str) -> str | None:
    if not os.path.isfile(path):  # noqa: PTH113 (opening a FIFO would wait for ever)
        return None
    with suppress(OSError), Path(path).open("rb") as file:
        digest = blake3()
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
        return digest.hexdigest()
    return None


def _root(entry: Entry) -> str:
    root = entry.path[: -len(entry.name)]
    return root and absolute(root)  # Sources on several drives have none.


def is_gone(file: str) -> bool:
    """One in an unreadable folder is not."""
    try:
        os.lstat(file)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
