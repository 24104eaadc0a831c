"""Matching a run's sources to those in the journal, and telling whether they have changed."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from yoloe_cache.labelling.journal import Journal, SourceEntry
from yoloe_cache.media.changes import digest_of, find_changes, is_gone, state_if_unchanged, state_of
from yoloe_cache.media.sources import Found, Source, absolute, named, search


class Inventory(NamedTuple):
    entries: dict[Source, SourceEntry]  # This run's sources, in order.
    others: list[SourceEntry]  # Of earlier runs. Their outputs stay.
    gone: list[SourceEntry]  # They lay in this run's folders or globs, and were deleted or are now left out.


def take_inventory(
    journal: Journal,
    earlier: Iterable[SourceEntry],
    found: Found,
    is_corrected: Callable[[SourceEntry], bool],
    keeps_root: bool,
    resume: bool,
) -> Inventory:
    """Name this run's sources. With `keeps_root`, those under an earlier run's root are named from there."""
    known = {entry.path: entry for entry in earlier}
    changes = find_changes(known, found.files, lambda path: is_corrected(known[path]))
    with journal.transaction():
        for path, state in changes.unchanged.items():
            _note_state(journal, known[path], state)
    followed = {known[old]: new for old, new in changes.moves.items()}
    present = [*followed, *(entry for path, entry in known.items() if path in found.files and entry.name)]
    roots = {
        root for root in set(map(_root, present)) if keeps_root and Path(found.root).is_relative_to(root)
    }
    names = found.names(min(roots, key=len, default=found.root))
    with journal.transaction():
        gone = _move(journal, known, followed)
        missed = [entry for path, entry in known.items() if path not in names]
        _move(journal, known, _namesakes(missed, {n: p for p, n in names.items() if p not in known}, resume))
        others, taken = list[SourceEntry](), {name: path for path, name in names.items()}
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


def _move(
    journal: Journal, known: dict[str, SourceEntry], moves: dict[SourceEntry, str]
) -> list[SourceEntry]:
    """Give entries their new paths, and return those whose files were written over."""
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


def _namesakes(missed: list[SourceEntry], new: dict[str, str], resume: bool) -> dict[SourceEntry, str]:
    """Find the entries whose name now belongs to another path, because their tree was moved or copied."""
    by_root, moves = defaultdict[str, list[SourceEntry]](list), {}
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


def _resolve_name_clash(journal: Journal, entry: SourceEntry, path: str, is_corrected: bool) -> None:
    remedy = "Name a folder above both with --root, or save to another folder."
    if file := next(journal.files_of(entry), None):
        raise ValueError(
            f"{journal.folder / file.name} was made from {entry.path}, and {path} would replace it. {remedy}"
        )
    if is_corrected:
        raise ValueError(f"The labels of {entry.path} were edited by hand, and {path} has its name. {remedy}")
    warnings.warn(f"{path} takes the place of {entry.path}, which has the same name. {remedy}", stacklevel=1)
    journal.forget(entry)


def follow_moves(journal: Journal, entries: list[SourceEntry]) -> None:
    """Look in the sources' tree for the photos that were renamed since the last run."""
    lost = {entry.path: entry for entry in entries if entry.name and not is_unchanged(journal, entry)}
    paths: list[str] = []
    for root in {root for root in map(_root, lost.values()) if root and Path(root).is_dir()}:
        with suppress(ValueError):  # No source is left there.
            paths += search([root], None, (), journal.folder).files
    for old, new in find_changes(lost, dict.fromkeys(paths)).moves.items():
        lost[old].path = new


def is_unchanged(journal: Journal, entry: SourceEntry) -> bool:
    """Tell whether a source still holds the content that its outputs were made from."""
    if state := state_if_unchanged(entry):
        _note_state(journal, entry, state)
    return bool(state)


def _note_state(journal: Journal, entry: SourceEntry, state: str) -> None:
    if state != entry.state:
        entry.state = state
        journal.put(entry)


def has_changed(journal: Journal, entry: SourceEntry) -> bool:
    """Tell whether other content is at its path. A file that can't be read is not known to have changed."""
    return bool(entry.digest) and not is_unchanged(journal, entry) and digest_of(entry.path) is not None


def _root(entry: SourceEntry) -> str:
    root = entry.path[: -len(entry.name)]
    return root and absolute(root)  # Sources on several drives have none.
