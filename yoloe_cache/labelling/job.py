"""A labelling job: which sources need work, writing each one's files, and then the files about all."""

import json
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import chain, groupby

from cache_core import make_key
from yoloe_cache.labelling.detections import Labelled, Outcome, source_of
from yoloe_cache.labelling.folder import OutputFolder, place_of, places_of
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.frames import Fault
from yoloe_cache.labelling.inventory import Inventory, digest_of, is_unchanged, state_of
from yoloe_cache.labelling.journal import Entry, File, Journal, Setup
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.sources import Source
from yoloe_cache.labelling.writers.base import Dataset, Writer


@dataclass(frozen=True)
class Goal:
    """What each source should have when the job is done."""

    settings: str  # The key of all that decides the detections.
    setup: Setup
    masks: bool
    formats: Sequence[str]
    split: float | None
    placeholders: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Records:
    journal: Journal
    entries: list[tuple[Source, Entry]]

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(self.journal.records(entry, source) for source, entry in self.entries)


class Job:
    """The constructor refuses what can't succeed, and changes no output."""

    def __init__(
        self, journal: Journal, folder: OutputFolder, inventory: Inventory, goal: Goal, resume: bool
    ) -> None:
        self._journal, self._folder, self._inventory, self._goal = journal, folder, inventory, goal
        journal.put_setup(goal.settings, goal.setup)
        self._setups = journal.setups()
        # Classes that were added at the end leave earlier labels true.
        self._fitting = {
            k for k, one in self._setups.items() if one.names.items() <= goal.setup.names.items()
        }
        folder.expect(goal.settings, inventory.entries, inventory.others)
        self._check_numbering()
        dataset = Dataset(goal.setup.names, goal.setup.provenance, goal.split, goal.placeholders)
        self._writers = {name: _writer_class(name)(folder, dataset) for name in goal.formats}
        self._per_source = [n for n, one in self._writers.items() if type(one).source is not Writer.source]
        self._states: dict[Source, str | None] = {}
        self.todo: dict[Source, list[str]] = {}  # Each source to detect in, with the formats that it lacks.
        with journal.transaction():
            for source, entry in inventory.entries.items():
                is_current = self._has_current_records(source, entry)
                lacking = self._lacking(entry) if resume and is_current else self._per_source
                if lacking or not (resume and is_current):
                    self.todo[source], self._states[source] = lacking, state_of(entry.path)
                if not is_current:
                    entry.formats = {}

    @property
    def needs_frames(self) -> bool:
        return bool(self._per_source)

    def _has_current_records(self, source: Source, entry: Entry) -> bool:
        is_same = (entry.name, entry.stem, entry.settings) == (source.name, source.stem, self._goal.settings)
        return is_same and entry.has_masks >= self._goal.masks and is_unchanged(self._journal, entry)

    def _lacking(self, entry: Entry) -> list[str]:
        holed = {place_of(file) for file in self._journal.files_of(entry) if not self._folder.has(file)}
        return [n for n in self._per_source if not self._has_format(entry, n) or holed & places_of([n])]

    def _has_format(self, entry: Entry, name: str) -> bool:
        return name in entry.formats and entry.formats[name] == self._goal.split

    def _check_numbering(self) -> None:
        folder, (entries, others, gone) = self._folder, self._inventory
        if len(self._fitting) == len(self._setups):
            return
        for file in self._misnumbered(others):
            raise ValueError(
                f"{folder.path / place_of(file)} has other sources' labels with other classes. "
                "Choose another folder."
            )
        for file in filter(folder.is_kept_edit, self._misnumbered([*entries.values(), *gone])):
            raise ValueError(
                f"{folder.path / file.name} was edited by hand, and has other classes. "
                "Add new classes at the end of the list, or choose another folder."
            )

    def _misnumbered(self, entries: Iterable[Entry]) -> Iterator[File]:
        files = chain.from_iterable(map(self._folder.labels_of, entries))
        return (file for file in files if file.settings and file.settings not in self._fitting)

    def write(self, outcomes: Iterable[Outcome]) -> Generator[Record | Fault, None, None]:
        """Takes the frames of `todo`, and yields each one's record once its files are written."""
        for source, frames in groupby(outcomes, source_of):
            entry, first = self._inventory.entries[source], next(frames)
            if not isinstance(first, Fault):
                yield from self._write_source(source, entry, chain([first], frames))  # noqa: B031
                continue
            if digest_of(entry.path) not in (None, entry.digest):  # Its records are of another picture.
                entry.settings = None
                self._journal.put(entry)
            yield first

    def _write_source(
        self, source: Source, entry: Entry, frames: Iterable[Outcome]
    ) -> Iterator[Record | Fault]:
        journal, goal, formats = self._journal, self._goal, self.todo[source]
        former_digest = entry.digest
        entry.name, entry.stem, entry.settings, entry.digest = source.name, source.stem, None, None
        with journal.transaction():
            journal.put(entry)
            journal.clear_records(entry)
        is_whole, last = True, None
        with ExitStack() as stack:
            functions = [stack.enter_context(self._writers[name].source(source)) for name in formats]
            for outcome in frames:
                if isinstance(outcome, Labelled):
                    for function in functions:
                        function(outcome)
                last = outcome.record if isinstance(outcome, Labelled) else outcome
                if isinstance(last, Fault):
                    is_whole = False
                else:
                    journal.add_record(entry, last)
                if source.is_video:
                    yield last
                    last = None
        if is_whole:
            self._folder.remove_stale(entry, places_of(formats))
            digest, entry.state = digest_of(entry.path), self._states[source]
            entry.digest = digest if state_of(entry.path) == entry.state else None  # Or it changed meanwhile.
            if former_digest not in (None, digest):
                self._warn_of_edits(entry)
        entry.settings, entry.has_masks = goal.settings, goal.masks
        entry.formats |= dict.fromkeys(formats, goal.split)
        journal.put(entry)
        if last:  # An image is reported only now, so a resumed job never does a reported one again.
            yield last

    def _warn_of_edits(self, changed: Entry) -> None:
        if file := next(filter(self._folder.is_kept_edit, self._folder.labels_of(changed)), None):
            warnings.warn(
                f"{changed.path} has changed since {self._folder.path / file.name} was edited by hand. "
                "The edit is kept: check it, or delete it to get the model's labels.",
                stacklevel=1,
            )

    def finish(self, keeps_order: bool = False) -> int:
        """Write the files about all sources, in the order given.

        If they cover earlier runs' sources too, the order is by name, unless it `keeps_order`.
        Returns the number of edited label files that were kept.
        """
        journal, folder, (entries, others, gone) = self._journal, self._folder, self._inventory
        for entry in gone:
            entry.settings = entry.digest = None
            journal.put(entry)
            folder.remove_stale(entry, folder.places)
            if not any(journal.files_of(entry)):
                journal.forget(entry)
        everyone = [*entries.items(), *((Source(one.path, one.name, one.stem), one) for one in others)]
        if others and not keeps_order:
            everyone.sort(key=lambda pair: pair[0].name.split("/"))  # The same, whichever run did each.
        for name in self._writers:
            self._finish_format(name, everyone)
        kept = doubtful = 0
        for file in chain.from_iterable(map(folder.labels_of, [None, *entries.values(), *others, *gone])):
            if file.settings in self._fitting:
                kept += file.source is not None and folder.is_kept_edit(file)
            else:
                doubtful += 1
        if doubtful:
            message = (
                f"{doubtful:,} label files of earlier runs remain, and may number the classes otherwise."
            )
            warnings.warn(message, stacklevel=1)
        return kept

    def _finish_format(self, name: str, everyone: list[tuple[Source, Entry]]) -> None:
        journal, goal, writer = self._journal, self._goal, self._writers[name]
        covered = [
            (source, entry)
            for source, entry in everyone
            if entry.settings in self._fitting
            if name not in self._per_source or self._has_format(entry, name)
        ]
        earlier = [entry for entry in self._inventory.others if entry.settings or not entry.name]
        if writer.whole_files and (count := len(set(earlier) - {entry for _, entry in covered})):
            warnings.warn(
                f"{writer.whole_files[0]} leaves out {count:,} sources of earlier runs, which had other "
                "classes, formats or another split. Name them too, with --resume.",
                stacklevel=1,
            )
        if keys := sorted({str(entry.settings) for _, entry in covered} - {goal.settings}):
            provenance = {**goal.setup.provenance, "earlier": [self._setups[key].provenance for key in keys]}
            writer.dataset = replace(writer.dataset, provenance=provenance)
        contents = [(*source, entry.settings, entry.digest, entry.has_masks) for source, entry in covered]
        inputs = json.dumps([goal.setup.provenance, goal.settings, goal.split, goal.placeholders, contents])
        # Reading every record again would be most of the time of a run that had nothing to do.
        if self.todo or journal.whole_key(name) != self._whole_key(name, inputs):
            writer.finish(_Records(journal, covered))
            journal.put_whole_key(name, self._whole_key(name, inputs))

    def _whole_key(self, name: str, inputs: str) -> str:
        files = sorted(one.name for one in self._journal.files_of(None) if place_of(one) in places_of([name]))
        return make_key(inputs, *(str(state_of(f"{self._folder.path}/{file}")) for file in files))


def _writer_class(format_name: str) -> type[Writer]:
    module, _, name = FORMATS[format_name].writer.partition(".")
    found: type[Writer] = getattr(import_module(f"yoloe_cache.labelling.writers.{module}"), name)
    return found
