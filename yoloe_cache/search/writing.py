"""Changing an index, in steps after any of which a kill loses only work that the next run does again."""

import os
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from yoloe_cache.media.changes import find_changes, is_gone
from yoloe_cache.media.pictures import PIXELS_VERSION
from yoloe_cache.media.sources import Found, Source, absolute, common_root
from yoloe_cache.media.stills.outdated import is_outdated
from yoloe_cache.search.extraction import Extracted, Recipe
from yoloe_cache.search.folder import DamagedIndexWarning, IndexFolder, Manifest
from yoloe_cache.search.objects import Objects
from yoloe_cache.search.segments import DamagedSegmentError, FrameRun, Segment
from yoloe_cache.search.tables import Table

COMMIT_SECONDS = 30
SEGMENT_OBJECTS = 2**16  # About 800 of YOLOE's photos.

Placed = list[tuple[Segment, FrameRun]]  # One source's entries, in order.


@dataclass
class Update:
    """An indexing run reports how many files it treated in each way."""

    indexed: int = 0
    unchanged: int = 0
    moved: int = 0  # Or copied: the index knew their content under another path.
    removed: int = 0  # Deleted, or now left out.
    skipped: dict[str, str] = field(default_factory=dict)  # The cause, by path.


class IndexWriter:
    """Adds, moves and drops an index's photos. The caller must have locked its folder."""

    def __init__(self, folder: IndexFolder, manifest: Manifest, levels: int) -> None:
        self._folder, self._manifest, self._levels = folder, manifest, levels
        self._place = folder.segments_folder(manifest.weights)
        self._entries: dict[Segment, list[FrameRun]] = {}
        self._sizes: dict[Segment, tuple[int, int]] = {}  # Frames and objects, dead ones included.
        self._by_path = defaultdict[str, Placed](list)
        self._unconverted: set[Segment] = set()
        damaged = []
        for segment in folder.segments(manifest):
            try:
                self._admit(segment, table := segment.table(), segment.entries())
                if not table.is_in_blocks:
                    self._unconverted.add(segment)
            except DamagedSegmentError as error:
                damaged.append(segment)
                message = f"{error}. Those of its photos that are among these sources are indexed again."
                warnings.warn(message, DamagedIndexWarning, stacklevel=1)
        self._delete(damaged)
        Segment.sweep(self._place)
        self._drop_duplicates()

    def follow(self, found: Found, recipe: Recipe, update: Update) -> list[Source]:
        """Take in changed, moved, deleted and left-out files. Return the sources that need the network."""
        whole = {path: placed for path, placed in self._by_path.items() if _is_whole(placed)}
        by_digest = defaultdict[str, list[Placed]](list)
        for placed in whole.values():
            by_digest[placed[0][1].digest].append(placed)
        files = find_changes(
            {path: placed[0][1] for path, placed in whole.items()}, found.files, with_copies=True
        )
        known = {path: (state, [whole[path]]) for path, state in files.unchanged.items()}
        for digest, places in files.arrivals.items():
            known |= {path: (state, by_digest[digest]) for path, state in places.items()}
        settings = {is_video: recipe.stored(is_video) for is_video in (False, True)}
        changes: dict[str, Placed] = {}
        todo = []
        for path, source in zip(found.files, found.sources(), strict=True):
            (state, alike), is_same = known.get(path, ("", [])), path in files.unchanged
            if placed := next(
                (candidate for candidate in alike if _serves(candidate, path, settings[source.is_video])), []
            ):
                first = placed[0][1]
                # The version of the pixels is noted too, so that an old file's header is read only once.
                if not is_same or first.state != state or first.pixels_version < PIXELS_VERSION:
                    changes[path] = _adopted(placed, path, state)
                update.unchanged += is_same
                update.moved += not is_same
            else:
                todo.append(source)
                # Objects from other settings serve until they are replaced, and so do an unreadable file's.
                if path in self._by_path and not is_same and os.access(path, os.R_OK):
                    changes[path] = []
        for path in self._by_path.keys() - found.files.keys():
            if path in files.moves or found.leaves_out(path) or (found.covers(path) and is_gone(path)):
                changes[path] = []
                update.removed += path not in files.moves
        self._reassign(changes)
        self._manifest.root = common_root({found.root, *map(os.path.dirname, self._by_path)})
        self._save()
        return todo

    def add(self, extracted: Iterable[Extracted]) -> None:
        """Store the frames. Those that have come are committed even if an error or Ctrl-C ends the rest."""
        waiting, objects, since = list[Extracted](), 0, time.monotonic()
        try:
            for frame in extracted:
                waiting.append(frame)
                objects += len(frame.objects.boxes)
                if objects >= SEGMENT_OBJECTS or time.monotonic() - since > COMMIT_SECONDS:
                    self._commit(waiting)
                    waiting, objects, since = [], 0, time.monotonic()
        finally:
            self._commit(waiting)

    def drop_outdated(self, skipped: Iterable[str]) -> None:
        """Forget files that were once misread, and are now refused. One that we may not open stays."""
        known = [
            path for path in map(absolute, skipped) if self._by_path.get(path) and os.access(path, os.R_OK)
        ]
        self._reassign({path: [] for path in known if _is_outdated(self._by_path[path][0][1], path)})

    def merge(self) -> None:
        """Rewrite segments that are small or mostly dead. The old ones go only once the new one is whole."""
        for group in list(self._groups()):
            self._rewrite(group)
            self._delete(group)

    def upgrade(self) -> None:
        """Put an earlier release's segments in today's layout. Both can be searched, so this may stop."""
        try:
            for segment in self._entries:
                if segment in self._unconverted:
                    segment.upgrade()
        except (OSError, DamagedSegmentError) as error:
            message = f"A part of the index keeps its older, slower layout until the next run: {error}"
            warnings.warn(message, stacklevel=1)

    def _rewrite(self, group: list[Segment]) -> None:
        frames, entries = list[tuple[int | None, Objects]](), []
        for segment in group:
            table = segment.table()
            for entry in self._entries[segment]:
                entries.append(replace(entry, first=len(frames)))
                frames += map(table.frame, entry.places)
                self._by_path[entry.path].remove((segment, entry))
        if frames:
            self._write(frames, entries)

    def _groups(self) -> Iterator[list[Segment]]:
        group, total, has_dead = list[Segment](), 0.0, False
        for segment, (frames, objects) in self._sizes.items():
            share = sum(entry.count for entry in self._entries[segment]) / frames
            if share <= 0.5 or share * objects < SEGMENT_OBJECTS / 2:
                group.append(segment)
                total, has_dead = total + share * objects, has_dead or share <= 0.5
            if total >= SEGMENT_OBJECTS:
                yield group
                group, total, has_dead = [], 0.0, False
        if len(group) > 1 or has_dead:
            yield group

    def _commit(self, waiting: list[Extracted]) -> None:
        if not waiting:
            return
        entries = list[FrameRun]()
        for place, (entry, _, _) in enumerate(waiting):
            if entry.offset and entries:  # A video goes on.
                entries[-1].count += 1
                entries[-1].seconds += entry.seconds
                entries[-1].is_last = entry.is_last
            else:
                entries.append(replace(entry, first=place, seconds=list(entry.seconds)))
        self._reassign({entry.path: [] for entry in entries if not entry.offset})
        self._write([(frame.number, frame.objects) for frame in waiting], entries)

    def _write(self, frames: list[tuple[int | None, Objects]], entries: list[FrameRun]) -> None:
        table = Table.of(frames, self._levels)
        self._admit(Segment.write(self._place, table, entries), table, entries)
        self._save()

    def _admit(self, segment: Segment, table: Table, entries: list[FrameRun]) -> None:
        self._entries[segment] = entries
        self._sizes[segment] = len(table.frames), sum(len(level.frames) for level in table.levels)
        for entry in entries:
            self._by_path[entry.path].append((segment, entry))

    def _drop_duplicates(self) -> None:
        """A kill in the middle of a merge leaves entries in two segments. The newer one keeps them."""
        changes = {}
        for path, placed in self._by_path.items():
            newest = {entry.offset: (segment, entry) for segment, entry in placed}
            if (ordered := [newest[offset] for offset in sorted(newest)]) != placed:
                changes[path] = ordered
        self._reassign(changes)

    def _reassign(self, changes: dict[str, Placed]) -> None:
        """Give these paths exactly these entries."""
        added = defaultdict[Segment, list[FrameRun]](list)
        touched = {segment for path in changes for segment, _ in self._by_path.pop(path, [])}
        for path, placed in changes.items():
            for segment, entry in placed:
                added[segment].append(entry)
                self._by_path[path].append((segment, entry))
        for segment in touched | added.keys():
            kept = [entry for entry in self._entries[segment] if entry.path not in changes]
            self._entries[segment] = kept + added[segment]
            segment.set_entries(self._entries[segment])

    def _delete(self, segments: list[Segment]) -> None:
        for segment in segments:
            self._entries.pop(segment, None)
            self._sizes.pop(segment, None)
        self._save()  # First, or a search would take them for lost.
        for segment in segments:
            segment.delete()

    def _save(self) -> None:
        self._manifest.segments = [segment.name for segment in self._entries]
        self._folder.write(self._manifest)


def _is_whole(placed: Placed) -> bool:
    """Tell whether all of a source is there. After a kill or damage, a video may lack parts."""
    last = placed[-1][1]
    is_one_file = len({entry.digest for _, entry in placed}) == 1
    return is_one_file and last.is_last and last.offset == sum(entry.count for _, entry in placed[:-1])


def _serves(placed: Placed, path: str, settings: dict[str, Any]) -> bool:
    """Tell whether indexing that content again would give the same objects."""
    return placed[0][1].settings == settings and not _is_outdated(placed[0][1], path)


def _is_outdated(entry: FrameRun, path: str) -> bool:
    return is_outdated(entry.pixels_version, path, bool(entry.seconds))


def _adopted(placed: Placed, path: str, state: str) -> Placed:
    return [
        (where, replace(entry, path=path, state=state, pixels_version=PIXELS_VERSION))
        for where, entry in placed
    ]
