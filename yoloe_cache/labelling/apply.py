"""Carrying out a plan: each source's files as its frames arrive, and then all else that is stale."""

import errno
import json
import secrets
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name

from blake3 import blake3

from cache_core import make_key
from yoloe_cache.labelling.edits import Review, resolve, review_of
from yoloe_cache.labelling.folder import Origin, OutputFolder
from yoloe_cache.labelling.formats import FORMATS, format_of
from yoloe_cache.labelling.intake import Intake
from yoloe_cache.labelling.journal import EditLog, Journal
from yoloe_cache.labelling.label_files import COCO_FORMATS, READERS
from yoloe_cache.labelling.labelled import Labelled, Outcome, source_of
from yoloe_cache.labelling.matching import agree
from yoloe_cache.labelling.model import Basis, Entry, Export, Prediction
from yoloe_cache.labelling.plan import Plan, Wish
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.sources import has_changed, is_unchanged, take_inventory
from yoloe_cache.labelling.writers.base import Dataset, Writer
from yoloe_cache.media.changes import digest_of, state_of
from yoloe_cache.media.frames import Fault, Frame, read_frames
from yoloe_cache.media.kinds import Clip
from yoloe_cache.media.pictures import PIXELS_VERSION, Picture
from yoloe_cache.media.sources import Found, Source

CHANGED = "it changed while the job ran"
_FOLDER_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # Every other source would fail too.


class _UnwritableError(Exception):
    """One source can't be written, and the others still may."""


class Job:
    """Brings an output folder up to date. The constructor takes in edits and plans, and changes no output."""

    def __init__(self, journal: Journal, found: Found, wish: Wish, inputs: Iterable[str | Path] = ()) -> None:
        self._journal, self._wish = journal, wish
        self._folder, self._log = folder, log = OutputFolder(journal), EditLog(journal)
        folder.protect([*found.files.values(), *inputs], wish.formats)
        self._intake = intake = Intake(journal, log, dict.fromkeys(wish.formats, wish.setup))
        intake.read_files(earlier := journal.entries())
        intake.read_decisions(earlier, are_all=False)

        def is_corrected(entry: Entry) -> bool:
            return entry.id in intake.problems or log.is_corrected(entry.id)

        options = wish.keeps_root, wish.resume, wish.exclude
        self._inventory = inventory = take_inventory(journal, earlier, found, is_corrected, *options)
        intake.read_decisions(inventory.everyone)
        if wish.overwrite_edits:
            intake.overwrite([*inventory.entries.values(), *inventory.gone], inventory.everyone)
        for entry in inventory.entries.values():
            is_doubtful = entry.id not in inventory.unchanged and entry.id not in intake.problems
            if is_doubtful and log.is_corrected(entry.id) and has_changed(entry):
                intake.check_picture(entry)
        self.plan = plan = Plan(journal, folder, log, inventory, intake.problems, wish)
        folder.staying = plan.staying
        self._writers = {name: self._new_writer(name) for name in wish.formats}
        self._states = {source: state_of(inventory.entries[source].path) for source in plan.detect}
        self._failed: set[int] = set()
        self._changed: dict[int, Source] = {}  # Those that no longer hold what was labelled.
        self.removed: set[int] = set()

    @property
    def needs_frames(self) -> bool:
        return any(self.plan.detect.values())

    @property
    def already_done(self) -> int:
        entries, held = self._inventory.entries.items(), self._intake.problems
        return sum(source not in self.plan.detect and entry.id not in held for source, entry in entries)

    def count_frames(self) -> tuple[int, int, int]:
        """Count the folder's frames: those with a person's work, those that are finished, and all."""
        entries = [entry for _, entry in self._members(self._wish.formats[0])]
        reviews = [review for entry in entries for review in self._reviews(entry)]
        classes = set(self._wish.setup.ids)
        finished = sum(review.finished >= classes for review in reviews)
        return (
            sum(map(bool, reviews)),
            finished,
            sum(entry.latest.frames for entry in entries if entry.latest),
        )

    def _reviews(self, entry: Entry) -> list[Review]:
        """List a source's reviews, but not of frames that today's stride, start or end leave out."""
        edits = self._log.frames(entry.id)
        if edits and entry.latest and (source := entry.source()).is_video:
            labelled = {record.number for record in self._journal.records(entry.latest.id, source)}
            return [review_of(edits[frame]) for frame in edits if frame in labelled]
        return list(map(review_of, edits.values()))

    def _new_writer(self, name: str) -> Writer:
        target, setup = self.plan.targets[name], self.plan.setup_of(name)
        dataset = Dataset(
            setup.names, setup.provenance, target.split, setup.placeholders, target.only_reviewed
        )
        writer: Writer = resolve_name(f"yoloe_cache.labelling.writers.{FORMATS[name].writer}")(
            self._folder, dataset
        )
        return writer

    def _writer(self, name: str) -> Writer:
        if name not in self._writers:
            self._writers[name] = self._new_writer(name)
        return self._writers[name]

    def run(self, outcomes: Iterable[Outcome]) -> Generator[Record | Fault, None, None]:
        """Take the frames of `plan.detect`, and yield each one's labels once its files are written."""
        journal, plan, entries, intake = self._journal, self.plan, self._inventory.entries, self._intake
        with journal.transaction():
            journal.put_setup(self._wish.settings, self._wish.setup)
            for name in self._wish.formats:
                if (
                    FORMATS[name].has_source_files
                    and journal.formats().get(name, [None])[0] != plan.targets[name]
                ):
                    journal.put_format(name, plan.targets[name], "")
        for source, frames in groupby(outcomes, source_of):
            yield from self._write_detected(source, entries[source], frames)
        # COCO and CSV name the file, and must not give its labels to one that took its place.
        doubtful = [
            pair for pair in entries.items() if plan.detect or pair[1].id not in self._inventory.unchanged
        ]
        self._changed = {entry.id: source for source, entry in doubtful if has_changed(entry)}
        for id_ in self._changed.keys() - self._failed - intake.problems.keys():
            yield Fault(self._changed[id_], CHANGED)
        for is_last in (False, True):
            if self._folder.late_edits:
                self._folder.late_edits.clear()
                intake.read_files(self._inventory.everyone)
            self._log.catch_up()
            notices = [*self._remove_leaving(), *chain.from_iterable(map(self._update, plan.targets))]
            if is_last or not self._folder.late_edits:
                break
        for notice in [*notices, *self._notices()]:
            warnings.warn(notice, stacklevel=1)
        self._forget_unused_predictions()
        sources = {entry.id: source for source, entry in entries.items()}
        for entry in self._inventory.everyone:
            if cause := intake.problems.get(entry.id):
                yield Fault(sources.get(entry.id) or entry.source(), cause.removesuffix("."))
        for name, cause in intake.unread.items():
            yield Fault(Source(str(journal.folder / name), name, name), cause)

    def _write_detected(
        self, source: Source, entry: Entry, frames: Iterator[Outcome]
    ) -> Iterator[Record | Fault]:
        journal, wish, first, state = self._journal, self._wish, next(frames), self._states[source]
        self._failed.add(entry.id)
        # A photo's bytes are at hand, unless a Ray worker read them.
        data = first.frame.picture.file_bytes if isinstance(first, Labelled) else None
        digest = not isinstance(first, Fault) and (
            digest_of(entry.path) if data is None else blake3(data).hexdigest()
        )
        # There is no telling which of two files the model saw.
        if not digest or state_of(entry.path) != state:
            yield first if isinstance(first, Fault) else Fault(source, CHANGED)
            return
        # First, so that files that a kill leaves can follow it.
        if (entry.digest, entry.state) != (digest, state):
            entry.digest, entry.state = digest, state
            journal.put(entry)
        prediction = Prediction(secrets.randbits(62) + 2**62, digest, wish.settings, wish.masks, 0)
        formats, count = self.plan.detect[source], 0
        last: Record | Fault | None = None
        try:
            with self._writing(source, entry, formats, prediction) as write:
                for outcome in chain([first], frames):
                    if isinstance(outcome, Fault):
                        prediction, last = prediction._replace(is_reusable=False), outcome
                    else:
                        record = outcome.record if isinstance(outcome, Labelled) else outcome
                        count += 1
                        journal.add_record(prediction.id, record)
                        last = resolve(record, self._log.of(entry.id, record.number), wish.setup)
                        if isinstance(outcome, Labelled):
                            write(outcome if last is record else replace(outcome, correction=last))
                    if source.is_video:
                        yield last
                        last = None
            if state_of(entry.path) != state:
                raise _UnwritableError(CHANGED)
        except _UnwritableError as error:
            if not self._log.is_corrected(entry.id):  # An image with no label file would train as background.
                self._remove(entry, formats)
            yield Fault(source, str(error))
            return
        entry.latest, entry.pixels_version = prediction._replace(frames=count), PIXELS_VERSION
        self._note_exports(entry, formats, entry.latest)
        self._failed.discard(entry.id)
        if last:  # An image is reported only now, so a resumed job never does a reported one again.
            yield last

    @contextmanager
    def _writing(
        self, source: Source, entry: Entry, formats: Sequence[str], prediction: Prediction
    ) -> Iterator[Callable[[Labelled], None]]:
        """Yield a function that writes a frame. A writer's failure becomes an `_UnwritableError`."""
        origins, targets = self._folder.origins, self.plan.targets
        self._folder.written.clear()
        for name in formats:
            export = self.plan.export(entry, name, prediction)
            origins[name] = Origin(entry, export.key, targets[name].settings, [_basis(entry, export)])

        def write(labelled: Labelled) -> None:
            record = labelled.record
            edits = self._log.of(entry.id, record.number)
            saved = review_of(edits).files if edits else {}
            for name, function in functions.items():
                if record.is_corrected or not targets[name].only_reviewed:
                    own = saved.get(name)
                    is_true = own and _says(*own, record, self.plan.setup_of(name).names)
                    origins[name] = origins[name]._replace(saved=own if is_true else None)
                    with _blaming_the_source():
                        function(labelled)

        with ExitStack() as stack:
            with _blaming_the_source():
                functions = {name: stack.enter_context(self._writer(name).source(source)) for name in formats}
            yield write
            with _blaming_the_source():
                stack.close()

    def _note_exports(self, entry: Entry, formats: Sequence[str], prediction: Prediction) -> None:
        """Delete the files that a source had under another name or split, or for frames that it has lost."""
        journal, written = self._journal, self._folder.written
        stale = [f for f in journal.files_of(entry) if format_of(f.name) in formats and f.name not in written]
        if prediction.is_reusable or not entry.source().is_video:  # What lies after a break stays.
            self._folder.remove_files(stale)
        for name in formats:
            files = sum(format_of(file) == name for file in written)
            entry.exports[name] = self.plan.export(entry, name, prediction)._replace(files=files)
        journal.put(entry)

    def _replay(self, source: Source, entry: Entry, name: str, prediction: Prediction) -> bool:
        """Write a source's files in one format from a prediction in the journal. Tell whether that worked."""
        is_same = prediction.digest == entry.digest and is_unchanged(self._journal, entry)
        if entry.id in self._failed or entry.id in self._intake.problems or not is_same:
            return False
        records = {record.number: record for record in self._labels(source, entry, name, prediction)}
        if prediction.is_lost and not (records and all(record.is_corrected for record in records.values())):
            return False
        provenance = self.plan.setups[prediction.settings].provenance
        clip = Clip(**{key: provenance[key] for key in ("stride", "start", "end") if key in provenance})
        with suppress(_UnwritableError):  # A run that names the format reports the cause.
            with self._writing(source, entry, [name], prediction) as write:
                for frame in read_frames([source], Picture, clip):
                    if isinstance(frame, Frame) and frame.number in records:
                        write(Labelled.of(frame, records.pop(frame.number)))
                if records:
                    raise _UnwritableError
            self._note_exports(entry, [name], prediction)
            return True
        return False

    def _labels(self, source: Source, entry: Entry, name: str, prediction: Prediction) -> Iterator[Record]:
        for record in self._journal.records(prediction.id, source):
            edits = self._log.of(entry.id, record.number)
            yield resolve(record._replace(digest=prediction.digest), edits, self.plan.setup_of(name))

    def _remove(self, entry: Entry, formats: Iterable[str]) -> None:
        for name in formats:
            entry.exports.pop(name, None)
        self._journal.put(entry)
        self._folder.remove_files(f for f in self._journal.files_of(entry) if format_of(f.name) in formats)

    def _remove_leaving(self) -> Iterator[str]:
        journal, wish = self._journal, self._wish
        for entry in self.plan.leaving:
            entry.is_gone |= not wish.setup.is_search
            if self.plan.keeps_files(entry):
                journal.put(entry)
                if not wish.setup.is_search or journal.files_of(entry):
                    yield (
                        f"{entry.path} is no longer among the sources. Its labels were edited by hand, so "
                        "they and its copy stay, until it is back or you give --overwrite-edits."
                    )
            elif wish.setup.is_search:  # A match is remembered, because decisions about it may still come.
                self._remove(entry, wish.formats)
            else:
                self._remove(entry, [name for name in FORMATS if not self._is_frozen(name, [entry])])
                if not journal.files_of(entry):
                    journal.forget(entry)
                    self.removed.add(entry.id)

    def _is_frozen(self, name: str, entries: Iterable[Entry]) -> bool:
        """Tell whether only a run that names a format can write its files about all sources."""
        if name in self._wish.formats or name not in self.plan.targets:
            return False
        lost = (name in entry.exports and entry.exports[name].prediction.is_lost for entry in entries)
        return FORMATS[name].lists_objects and any(lost)

    def _members(self, name: str) -> list[tuple[Source, Entry]]:
        """List the sources that a format may hold: in the order given, or else by name."""
        members = list(self._inventory.entries.items())
        is_searched = self._wish.setup.is_search and name in self._wish.formats
        if others := [entry for entry in self._inventory.others if not entry.is_gone and not is_searched]:
            members += [(entry.source(), entry) for entry in others]
            members.sort(key=lambda pair: pair[0].name.split("/"))  # The same, whichever run did each.
        return members

    def _update(self, name: str) -> Iterator[str]:
        """Write what is stale in a format. Yield a notice of whatever can't be."""
        plan, is_named = self.plan, name in self._wish.formats
        stored_key = self._journal.formats().get(name, (None, ""))[1]
        listed, left_out, is_behind = [], 0, False
        for source, entry in self._members(name):
            is_in_run = source in self._inventory.entries
            export = plan.wanted(entry, name, is_in_run)
            if export and FORMATS[name].has_source_files:
                is_fresh = self._refresh(source, entry, name, export)
                is_behind |= not is_fresh and entry.id not in self._intake.problems
                export = entry.exports[name] if is_fresh or plan.is_intact(entry, name) else None
            elif entry.id in self._changed:
                continue
            if export:
                listed.append((source._replace(name=export.name, stem=export.stem), entry, export))
            else:
                left_out += not is_in_run
                is_behind |= name in entry.exports
        if not (is_named or stored_key):  # Its last run was killed, so it may mix the labels of two.
            is_behind = True
        elif self._is_frozen(name, (entry for _, entry, _ in listed)):
            is_behind |= any(name in entry.exports for entry in plan.leaving)
            is_behind |= any(not entry.exports[name].is_like(export) for _, entry, export in listed)
        elif name not in map(format_of, self._intake.unread):
            self._write_whole_files(name, listed, stored_key)
        place = self._journal.folder / FORMATS[name].output_roots[0]
        remedy = f"Add --format {name} to write it again."
        if is_named and left_out and (files := self._writer(name).whole_files):
            yield (
                f"{files[0]} leaves out {left_out:,} sources of earlier runs, which had other classes, "
                "formats or another split. Name them too, with --resume."
            )
        elif is_behind and not is_named:
            yield f"{place} lacks changes that this run can't carry over. {remedy}"
        elif plan.targets[name].settings not in plan.fitting and not self._wish.setup.is_search:
            yield f"{place} still has the classes that it was made with, in their order. {remedy}"

    def _refresh(self, source: Source, entry: Entry, name: str, wanted: Export) -> bool:
        """Write a source's files in a format again if they are stale. Tell whether they are fresh now."""
        is_planned = name in self._wish.formats and source in self._inventory.entries
        if is_planned and entry.exports[name].is_like(wanted):  # The plan has looked at its files.
            return True
        if not self.plan.is_stale(entry, name, wanted, self._journal.files_of(entry)):
            return True
        fits = self.plan.setups[wanted.prediction.settings].fits(self.plan.setup_of(name))
        return fits and self._replay(source, entry, name, wanted.prediction)

    def _write_whole_files(
        self, name: str, listed: list[tuple[Source, Entry, Export]], stored_key: str
    ) -> None:
        """Write a format's files about all sources, unless nothing that goes into them has changed."""
        journal, folder = self._journal, self._folder
        target, setups = self.plan.targets[name], self.plan.setups
        bases = [
            _basis(entry, export._replace(last_edit=self._log.last(entry.id))) for _, entry, export in listed
        ]
        inputs = make_key(json.dumps([target, setups[target.settings][:-1], bases]))

        def key() -> str:
            files = sorted(file.name for file in journal.files_of(None) if format_of(file.name) == name)
            return make_key(inputs, *(str(state_of(f"{folder.path}/{file}")) for file in files))

        if key() == stored_key:
            return
        writer, provenance = self._writer(name), setups[target.settings].provenance
        if earlier := {export.prediction.settings for *_, export in listed} - {target.settings}:
            provenance = {**provenance, "earlier": [setups[key].provenance for key in sorted(earlier)]}
        writer.dataset = replace(writer.dataset, provenance=provenance)
        folder.origins[name] = Origin(None, inputs, target.settings, bases if name in COCO_FORMATS else [])
        folder.written.clear()

        def records() -> Iterator[Record]:
            for source, entry, export in listed:
                labels = self._labels(source, entry, name, export.prediction)
                yield from (record for record in labels if record.is_corrected or not target.only_reviewed)

        writer.finish(_Repeatable(records))
        own = (file for file in journal.files_of(None) if format_of(file.name) == name and file.key)
        # A loader would read them.
        folder.remove_files(file for file in own if file.name not in folder.written)
        with journal.transaction():
            journal.put_format(name, target, "edited" if folder.late_edits & folder.written else key())
            exports = {entry.id: export for _, entry, export in listed}
            for entry in () if FORMATS[name].has_source_files else self._inventory.everyone:
                if entry.exports.get(name) != (export := exports.get(entry.id)) and not entry.is_gone:
                    if export:
                        entry.exports[name] = export
                    else:
                        del entry.exports[name]
                    journal.put(entry)

    def _notices(self) -> Iterator[str]:
        for name in sorted(self._folder.late_edits):
            yield f"{self._journal.folder / name} was edited during the run. The next run takes that in."
        entries = self._inventory.everyone if len(self.plan.fitting) < len(self.plan.setups) else []
        if doubtful := sum(len(self.plan.misnumbered(entry)) for entry in entries):
            yield f"{doubtful:,} label files of earlier runs remain, and may number the classes otherwise."

    def _forget_unused_predictions(self) -> None:
        entries = (entry for entry in self._inventory.everyone if entry.id not in self.removed)
        used = {prediction.id for entry in entries for prediction in entry.predictions}
        versions = (version for file in self._journal.files_of(None) for version in file.versions)
        self._journal.keep_predictions(
            used.union(b.prediction for version in versions for b in version.bases)
        )


@dataclass(frozen=True)
class _Repeatable:
    make: Callable[[], Iterator[Record]]

    def __iter__(self) -> Iterator[Record]:
        return self.make()


def _basis(entry: Entry, export: Export) -> Basis:
    prediction = 0 if export.prediction.is_lost else export.prediction.id
    return Basis(entry.id, prediction, export.last_edit, export.name, export.stem)


def _says(name: str, text: str, labels: Record, names: Mapping[int, str]) -> bool:
    """Tell whether a label file that a person saved has just these labels, with these class numbers."""
    with suppress(ValueError):
        size, read = (labels.width, labels.height), READERS.get(PurePosixPath(name).suffix)
        return read is not None and agree(read(text.encode("latin-1"), size, names), labels.detections)
    return False


@contextmanager
def _blaming_the_source() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _UnwritableError(str(error).removesuffix(".")) from error
    except OSError as error:
        if error.errno in _FOLDER_ERRORS:
            raise
        raise _UnwritableError(
            f"{error.filename or 'its output'} can't be written: {error.strerror}"
        ) from error
