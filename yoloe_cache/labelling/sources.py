"""Matching a run's sources to those in the journal, and telling whether they have changed."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from yoloe_cache.labelling.formats import format_of
from yoloe_cache.labelling.journal import Journal
from yoloe_cache.labelling.model import Entry
from yoloe_cache.media.changes import digest_of, find_changes, is_gone, state_if_unchanged, state_of
from yoloe_cache.media.sources import Found, Source, absolute, named, search
from yoloe_cache.media.stills.outdated import PIXELS_VERSION, is_outdated
from yoloe_cache.media.walk import Walk

LIKENESS_SIDE, LIKENESS_LEVELS = 64, 12  # Saving again moves a small copy's pixels by far less than this.


class Inventory(NamedTuple):
    entries: dict[Source, Entry]  # This run's sources, in order.
    others: list[Entry]  # Of earlier runs. Their outputs stay.
    gone: list[Entry]  # They lay in this run's folders or globs, and were deleted or are now left out.
    unchanged: set[int]  # Those of `entries` that still hold what was labelled.

    @property
    def everyone(self) -> list[Entry]:
        return [*self.entries.values(), *self.others, *self.gone]


def take_inventory(
    journal: Journal,
    earlier: Sequence[Entry],
    found: Found,
    is_corrected: Callable[[Entry], bool],
    keeps_root: bool = True,
    resume: bool = True,
    exclude: Sequence[str] = (),
) -> Inventory:
    """Name this run's sources. With `keeps_root`, those under an earlier run's root are named from there."""
    known = {entry.path: entry for entry in earlier}
    seen = {path: entry for path, entry in known.items() if entry.digest}
    changes = find_changes(seen, found.files, lambda path: is_corrected(known[path]))
    followed = {known[old]: new for old, new in changes.moves.items()}
    present = [*followed, *(entry for path, entry in known.items() if path in found.files and entry.name)]
    roots = {r for r in set(map(_root, present)) if keeps_root and Path(found.root).is_relative_to(r)}
    names = found.names(min(roots, key=len, default=found.root))
    with journal.transaction():
        for path, state in changes.unchanged.items():
            _note_state(journal, known[path], state)
        gone = _move(journal, known, followed)
        missed = [entry for path, entry in known.items() if path not in names]
        namesakes = _namesakes(missed, {n: p for p, n in names.items() if p not in known}, resume)
        _move(journal, known, namesakes)
        taken, missed = {name: path for path, name in names.items()}, []
        for entry in (entry for path, entry in known.items() if path not in names):
            if entry.name in taken:
                _resolve_name_clash(journal, entry, taken[entry.name], is_corrected(entry))
            else:
                missed.append(entry)
        others, deleted = _others_and_gone(missed, found, exclude)
        gone += deleted
        staying = [*others, *filter(is_corrected, gone)]
        staying += (entry for path, entry in known.items() if names.get(path) == entry.name)
        sources = named(found.files.values(), names.values(), {entry.name: entry.stem for entry in staying})
        entries, unchanged = {}, set()
        for path, source in zip(names, sources, strict=True):
            entry = known.get(path) or journal.add(path, source.name, source.stem)
            if (entry.name, entry.stem) != (source.name, source.stem) or entry.is_gone:
                if entry.name != source.name:
                    entry.first_name = entry.first_name or entry.name
                entry.name, entry.stem, entry.is_gone = source.name, source.stem, False
                journal.put(entry)
            has_moved = entry in followed or entry in namesakes
            if is_unchanged(journal, entry) if has_moved else path in changes.unchanged:
                unchanged.add(entry.id)
                _check_decoder(journal, entry)
            entries[entry.source(source.path)] = entry
    return Inventory(entries, others, gone, unchanged)


def _others_and_gone(
    missed: list[Entry], found: Found, exclude: Sequence[str]
) -> tuple[list[Entry], list[Entry]]:
    """Divide the sources that a run didn't find. A whole folder that is missing may be an unplugged drive."""
    others, gone, unplugged = list[Entry](), list[Entry](), list[Entry]()
    walk, is_empty = Walk([exclude] if isinstance(exclude, str) else exclude), cache(_is_empty)
    for entry in missed:
        path = Path(entry.path)
        if not (found.covers(entry.path) and is_gone(entry.path)):
            (gone if found.leaves_out(entry.path) else others).append(entry)
        elif entry.is_gone or not is_empty(path.parent) or walk.excludes(path, below=found.root):
            gone.append(entry)
        else:
            unplugged.append(entry)
    if unplugged:
        warnings.warn(
            f"{Path(unplugged[0].path).parent} is empty or gone, as if its drive were unplugged, so the "
            f"outputs of {len(unplugged):,} sources stay. To remove them, give that folder to --exclude.",
            stacklevel=1,
        )
    return others + unplugged, gone


def _is_empty(folder: Path) -> bool:
    with suppress(OSError), os.scandir(folder) as files:
        return all(file.name.startswith(".") for file in files)
    return True


def _check_decoder(journal: Journal, entry: Entry) -> None:
    """Keep a resumed run from reusing what was found in pixels that are read otherwise today."""
    if entry.pixels_version < PIXELS_VERSION:
        if is_outdated(entry.pixels_version, entry.path, entry.source().is_video):
            entry.latest = entry.latest and entry.latest._replace(is_reusable=False)
            for name, export in entry.exports.items():
                entry.exports[name] = export._replace(
                    prediction=export.prediction._replace(is_reusable=False)
                )
        entry.pixels_version = PIXELS_VERSION
        journal.put(entry)


def _move(journal: Journal, known: dict[str, Entry], moves: dict[Entry, str]) -> list[Entry]:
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
        entry.digest, entry.is_gone = None, True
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
        copies = {e for e in namesakes if resume and e.digest and e.digest == digest_of(new[e.name])}
        is_copied_tree = 2 * len(copies) >= max(sum(bool(entry.digest) for entry in entries), 1)
        for entry in namesakes:
            if entry in copies:
                entry.state = state_of(new[entry.name])
            if is_copied_tree or entry in copies or is_gone(entry.path):
                moves[entry] = new.pop(entry.name)
    return moves


def _resolve_name_clash(journal: Journal, entry: Entry, path: str, is_corrected: bool) -> None:
    remedy = "Name a folder above both with --root, or save to another folder."
    if files := journal.files_of(entry):
        file = journal.folder / files[0].name
        raise ValueError(f"{file} was made from {entry.path}, and {path} would replace it. {remedy}")
    if is_corrected:
        raise ValueError(f"The labels of {entry.path} were edited by hand, and {path} has its name. {remedy}")
    warnings.warn(f"{path} takes the place of {entry.path}, which has the same name. {remedy}", stacklevel=1)
    journal.forget(entry)


def follow_moves(journal: Journal, entries: list[Entry]) -> None:
    """Look in the sources' tree for the photos that were renamed since the last run. Nothing is stored."""
    lost = {entry.path: entry for entry in entries if entry.name and not state_if_unchanged(entry)}
    paths: list[str] = []
    for root in {root for root in map(_root, lost.values()) if root and Path(root).is_dir()}:
        with suppress(ValueError):  # No source is left there.
            paths += search([root], None, (), journal.folder).files
    for old, new in find_changes(lost, dict.fromkeys(paths)).moves.items():
        lost[old].path = new


def note_content(journal: Journal, entry: Entry) -> None:
    entry.state, entry.digest = state_of(entry.path), digest_of(entry.path)
    journal.put(entry)


def is_unchanged(journal: Journal, entry: Entry) -> bool:
    """Tell whether a source still holds the content that was labelled."""
    if state := state_if_unchanged(entry):
        _note_state(journal, entry, state)
    return bool(state)


def _note_state(journal: Journal, entry: Entry, state: str) -> None:
    if state != entry.state:
        entry.state = state
        journal.put(entry)


def has_changed(entry: Entry) -> bool:
    """Tell whether other content is at its path. A file that can't be read is not known to have changed."""
    return bool(entry.digest) and not state_if_unchanged(entry) and digest_of(entry.path) is not None


def looks_like_a_copy(journal: Journal, entry: Entry, form: str) -> bool:
    """Tell whether a photo shows what its copy in that format does, as when it was only saved again."""
    import cv2

    from yoloe_cache.media.pictures import Picture

    copies = [
        file.name for file in journal.files_of(entry) if format_of(file.name) == form and not file.versions
    ]
    with suppress(ValueError, OSError):
        if copies and not entry.source().is_video:
            pictures = [Picture(path) for path in (journal.folder / copies[0], entry.path)]
            size = LIKENESS_SIDE, LIKENESS_SIDE
            small = [cv2.resize(picture.pixels, size, interpolation=cv2.INTER_AREA) for picture in pictures]
            greys = [cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY) for pixels in small]  # JPEG blurs colours.
            return pictures[0].shape == pictures[1].shape and bool(
                cv2.absdiff(*greys).max() <= LIKENESS_LEVELS
            )
    return False


def _root(entry: Entry) -> str:
    root = entry.path[: -len(entry.name)]
    return root and absolute(root)  # Sources on several drives have none.
