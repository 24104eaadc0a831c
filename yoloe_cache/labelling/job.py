"""A labelling job: which sources need work, writing each one's files, and then the files about all."""

import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

from blake3 import blake3

from yoloe_cache.labelling.corrections import Corrections
from yoloe_cache.labelling.folder import OutputFolder, places_of
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.inventory import Inventory, has_changed, is_unchanged, take_inventory
from yoloe_cache.labelling.journal import Journal, SourceEntry
from yoloe_cache.labelling.label_files import place_of, unread_edit
from yoloe_cache.labelling.labelled import Labelled, Outcome, source_of
from yoloe_cache.labelling.outputs import Goal, Outputs, UnwritableError
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.updating import Updater
from yoloe_cache.media.changes import digest_of, state_of
from yoloe_cache.media.frames import Fault
from yoloe_cache.media.pictures import PIXELS_VERSION
from yoloe_cache.media.sources import Found, Source
from yoloe_cache.media.stills.outdated import is_outdated

CHANGED = "it changed while the job ran"


@dataclass(frozen=True)
class Policy:
    """How a job treats what earlier runs left."""

    resume: bool = False
    overwrite_edits: bool = False
    keeps_root: bool = True  # Sources under an earlier run's root are named from there.
    keeps_others: bool = True  # Or the folder shows this run's sources and classes alone, as after a search.


class Job:
    """Brings an output folder up to date. The constructor checks its inputs, and changes no output."""

    def __init__(
        self, journal: Journal, found: Found, goal: Goal, policy: Policy, inputs: Iterable[str | Path] = ()
    ) -> None:
        self._journal, self._goal, self._policy = journal, goal, policy
        self._folder = folder = OutputFolder(journal)
        folder.protect([*found.files.values(), *inputs], goal.formats)
        journal.put_setup(goal.settings, goal.setup)
        self._setups = journal.setups()
        # Classes that were added at the end leave earlier labels true.
        self._fitting = {
            k for k, one in self._setups.items() if one.names.items() <= goal.setup.names.items()
        }
        self._corrections = Corrections(journal, goal.setup.names)
        self._entries, self._others, self._gone = self._take_inventory(found)
        self._outputs = outputs = Outputs(journal, folder, self._corrections, goal)
        self._updater = Updater(journal, folder, self._corrections, goal, self._setups, self._fitting)
        self._behind: set[str] = set()  # The formats that this run doesn't name, and can't update.
        self._states: dict[Source, str | None] = {}
        self.todo: dict[Source, list[str]] = {}  # Each source to detect in, with the formats that it lacks.
        with journal.transaction():
            for source, entry in self._entries.items():
                if entry.id in self._corrections.problems:
                    continue
                is_done = self._has_current_records(entry) and policy.resume
                lacking = outputs.lacking(entry) if is_done else outputs.per_source
                if lacking or not is_done:
                    self.todo[source], self._states[source] = lacking, state_of(entry.path)

    @property
    def needs_frames(self) -> bool:
        return bool(self._outputs.per_source)

    @property
    def done(self) -> int:
        """The number of this run's sources that earlier runs have finished."""
        return sum(
            s not in self.todo and e.id not in self._corrections.problems for s, e in self._entries.items()
        )

    @property
    def corrected(self) -> int:
        """The number of frames that have a person's labels."""
        return sum(len(self._corrections.of(entry)) for entry in self._folder.entries.values())

    def _take_inventory(self, found: Found) -> Inventory:
        journal, folder, corrections, policy = self._journal, self._folder, self._corrections, self._policy
        earlier = journal.entries()
        for entry in earlier:
            folder.follow_changed_sides(entry)
        corrections.read_edits(earlier)
        corrections.read_decisions(earlier)
        entries, others, gone = take_inventory(
            journal, earlier, found, corrections.has_any, policy.keeps_root, policy.resume
        )
        if not policy.keeps_others:
            others, gone = [], others + gone
        for entry in [*entries.values(), *gone] if policy.overwrite_edits else ():
            corrections.discard(entry)
        for entry in filter(corrections.of, entries.values()):
            if entry.id not in corrections.problems and has_changed(journal, entry):
                corrections.check_picture(entry)
        for entry in [*entries.values(), *(one for one in others if one.settings in self._fitting)]:
            if policy.keeps_others:
                corrections.check_classes(entry)
        held = [one for one in entries.values() if one.id in corrections.problems]
        folder.staying = {one.id: one for one in [*others, *held, *filter(self._keeps_files, gone)]}
        folder.entries = entries | {one.source(): one for one in others}
        folder.own_file = corrections.own_file
        if len(self._fitting) < len(self._setups):
            self._check_numbering([*entries.values(), *gone])
        return Inventory(entries, others, gone)

    def _keeps_files(self, gone: SourceEntry) -> bool:
        """Tell whether a source that is gone keeps its files. Its corrections stay in the journal anyway."""
        corrections = self._corrections
        if self._policy.keeps_others or gone.id in corrections.problems:
            return corrections.has_any(gone)
        # An earlier search's match keeps an edited label file, unless that would mix two class numberings.
        labels = self._folder.labels_of(gone, places_of(self._goal.formats))
        is_edited = any(one.edit for one in corrections.of(gone).values())
        return is_edited and all(file.settings in self._fitting for file in labels)

    def _check_numbering(self, rewritten: Iterable[SourceEntry]) -> None:
        folder, places = self._folder, places_of(self._goal.formats)
        for entry in [*folder.staying.values(), *rewritten]:
            for file in folder.labels_of(entry, places):
                if not file.settings or file.settings in self._fitting:
                    continue
                if entry.id in folder.staying and not self._corrections.has_any(entry):
                    raise ValueError(
                        f"{folder.path / place_of(file.name)} has other sources' labels with other classes. "
                        "Choose another folder."
                    )
                if entry.id in folder.staying or unread_edit(self._journal, file) is not None:
                    raise ValueError(
                        f"{folder.path / file.name} was edited by hand, and has other classes. "
                        "Add new classes at the end of the list, or choose another folder."
                    )

    def _has_current_records(self, entry: SourceEntry) -> bool:
        is_same = (
            entry.is_whole and entry.settings == self._goal.settings and is_unchanged(self._journal, entry)
        )
        if is_same and entry.pixels_version < PIXELS_VERSION:
            is_same = not is_outdated(entry.pixels_version, entry.path, entry.source().is_video)
            if is_same:  # So that its header is read only once.
                entry.pixels_version = PIXELS_VERSION
                self._journal.put(entry)
        if not is_same:
            entry.formats = {}
        return is_same and entry.has_masks >= self._goal.masks

    def write(self, outcomes: Iterable[Outcome]) -> Generator[Record | Fault, None, None]:
        """Take the frames of `todo`, and yield each one's record once its files are written."""
        # A kill took their records, so a format that is updated now would lose them.
        interrupted = [one for one in self._entries.values() if one.digest and not one.settings]
        has_losses = self._policy.keeps_others and any(
            one.settings or not self._keeps_files(one) for one in self._gone
        )
        if interrupted and (has_losses or any(one.outdated for one in self._folder.entries.values())):
            for entry in interrupted:
                self._journal.outdate(entry)
        # First, while the records are those that they were made from.
        self._behind = self._updater.update_other_formats(self._everyone(), has_losses)
        for source, frames in groupby(outcomes, source_of):
            yield from self._write_source(source, self._entries[source], frames)
        if interrupted or self._folder.late_edits or self._corrections.strays:
            self._corrections.read_edits(self._folder.late_edits)
            if self._corrections.strays:  # Their pictures may be new.
                self._corrections.read_decisions([*self._folder.entries.values(), *self._gone])
            self._updater.update_other_formats(self._everyone())
        self._corrections.warn_of_strays()
        for source, entry in self._entries.items():
            # COCO and CSV name the file, and must not give its labels to one that took its place.
            if self.todo and entry.settings and entry.is_whole and has_changed(self._journal, entry):
                self._forget_records(entry)
                if entry.id not in self._corrections.problems:
                    yield Fault(source, CHANGED)
        problems = self._corrections.problems
        for source, entry in [*self._folder.entries.items(), *((one.source(), one) for one in self._gone)]:
            if entry.id in problems:
                yield Fault(source, problems[entry.id].removesuffix("."))

    def _write_source(
        self, source: Source, entry: SourceEntry, frames: Iterator[Outcome]
    ) -> Iterator[Record | Fault]:
        journal, goal, formats, first = self._journal, self._goal, self.todo[source], next(frames)
        if not isinstance(first, Fault) and state_of(entry.path) != self._states[source]:
            first = Fault(source, CHANGED)  # There is no telling which of the two files the model saw.
        if isinstance(first, Fault):
            if has_changed(journal, entry):
                self._forget_records(entry)
            yield first
            return
        self._forget_records(entry)
        is_whole = True
        last: Record | Fault | None = None
        try:
            with self._outputs.writing(source, formats) as write:
                for outcome in chain([first], frames):
                    if isinstance(outcome, Fault):
                        is_whole, last = False, outcome
                    else:
                        record = outcome.record if isinstance(outcome, Labelled) else outcome
                        journal.add_record(entry, record)
                        if isinstance(outcome, Labelled):
                            write(self._corrections.applied_to_frame(entry, outcome))
                        last = self._corrections.applied(entry, record)
                    if source.is_video:
                        yield last
                        last = None
            # A photo's bytes are at hand, unless a Ray worker read them.
            data = first.frame.picture.file_bytes if isinstance(first, Labelled) else None
            digest = digest_of(entry.path) if data is None else blake3(data).hexdigest()
            if state_of(entry.path) != self._states[source]:
                raise UnwritableError(CHANGED)
        except UnwritableError as error:
            if not self._corrections.has_any(entry):  # An image with no label file would train as background.
                self._folder.remove_files(entry, lambda file: place_of(file.name) in places_of(formats))
            entry.formats = {}
            journal.put(entry)
            yield Fault(source, str(error))
            return
        if is_whole:
            self._outputs.remove_stale(entry, formats)
        entry.digest, entry.state, entry.is_whole = digest, self._states[source], is_whole
        entry.settings, entry.has_masks, entry.pixels_version = goal.settings, goal.masks, PIXELS_VERSION
        entry.formats |= dict.fromkeys(formats, goal.split)
        journal.put(entry)
        if last:  # An image is reported only now, so a resumed job never does a reported one again.
            yield last

    def _forget_records(self, entry: SourceEntry) -> None:
        entry.settings = None
        with self._journal.transaction():
            self._journal.put(entry)
            self._journal.clear_records(entry)

    def _everyone(self) -> list[tuple[Source, SourceEntry]]:
        """List the sources whose records can stand together: in the order given, or else by name."""
        everyone = [pair for pair in self._folder.entries.items() if pair[1].settings in self._fitting]
        if self._others:
            everyone.sort(key=lambda pair: pair[0].name.split("/"))  # The same, whichever run did each.
        return everyone

    def finish(self) -> None:
        """Remove the outputs of sources that are gone, and write the files about all that are left."""
        journal, folder, outputs = self._journal, self._folder, self._outputs
        for entry in self._gone:
            self._remove_outputs(entry)
        everyone = self._everyone()
        earlier = {entry for entry in self._others if entry.settings or not entry.name}
        for name in self._goal.formats:
            self._updater.write_again(outputs, name, everyone)
            covered = [(source, entry) for source, entry in everyone if outputs.has(entry, name)]
            outputs.finish(name, covered, len(earlier - {entry for _, entry in covered}), bool(self.todo))
        if len(self._fitting) < len(self._setups) or any(file.run == 0 for file in journal.files_of(None)):
            entries, places = [None, *folder.entries.values(), *self._gone], places_of(self._goal.formats)
            files = (file for entry in entries for file in folder.labels_of(entry, places))
            if doubtful := sum(file.settings not in self._fitting for file in files):
                warnings.warn(
                    f"{doubtful:,} label files of earlier runs remain, and may number the classes otherwise.",
                    stacklevel=1,
                )

    def _remove_outputs(self, entry: SourceEntry) -> None:
        journal, keeps_others = self._journal, self._policy.keeps_others
        places = places_of(FORMATS.keys() - self._behind if keeps_others else self._goal.formats)
        entry.settings = None
        journal.put(entry)
        if self._keeps_files(entry):
            if not keeps_others and not any(journal.files_of(entry)):
                return
            warnings.warn(
                f"{entry.path} is no longer among the sources. Its labels were edited by hand, so they and "
                "its copy stay, until it is back or you give --overwrite-edits.",
                stacklevel=1,
            )
            return
        self._folder.remove_files(entry, lambda file: place_of(file.name) in places)
        # An earlier search's match is remembered, because decisions about it may still come.
        if keeps_others and not any(journal.files_of(entry)):
            journal.forget(entry)
