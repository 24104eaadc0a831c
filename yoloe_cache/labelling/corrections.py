"""A person's corrections: read from label files and decisions files, kept in the journal, and applied."""

import html
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from cache_core.files import user_path
from yoloe_cache.labelling.decisions import NO_ID, Decision, read_decisions
from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.inventory import follow_moves, has_changed
from yoloe_cache.labelling.journal import File, Journal, Setup, SourceEntry
from yoloe_cache.labelling.label_files import (
    LABEL_SUFFIXES,
    READERS,
    content_of,
    frame_of,
    label_digest,
    place_of,
    unread_edit,
)
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.likeness import look_alike
from yoloe_cache.labelling.merging import agree, completed, decided, rests_on, unjudged
from yoloe_cache.labelling.records import Correction, Detection, Record
from yoloe_cache.media.changes import is_gone
from yoloe_cache.media.own_files import JOURNAL


class Corrections:
    """Keeps people's edits in the journal by source, so that label files can be moved or written again."""

    def __init__(self, journal: Journal, names: Mapping[int, str]) -> None:
        self._journal, self._names = journal, names
        self._ids = {name: number for number, name in names.items()}
        self._frames = defaultdict[int, dict[int | None, Correction]](dict)
        for source, frame, correction in journal.corrections():
            self._frames[source][frame] = correction
        self.problems: dict[int, str] = {}  # By source, why it must be left as it is.
        self.strays = Counter[Path]()  # By file, the decisions about pictures that the journal lacks.
        self._just_edited: set[tuple[int, int | None]] = set()  # No page can have shown these frames' edits.

    def of(self, entry: SourceEntry) -> Mapping[int | None, Correction]:
        return self._frames.get(entry.id, {})

    def has_any(self, entry: SourceEntry) -> bool:
        return entry.id in self._frames or entry.id in self.problems

    def read_edits(self, entries: Iterable[SourceEntry]) -> None:
        """Take in the label files that were edited since a run last read or wrote them."""
        journal, setups = self._journal, self._journal.setups()
        # Classes that this run adds at the end can be used at once.
        numberings = {k: s.names for k, s in setups.items() if not s.names.items() <= self._names.items()}
        for entry in entries:
            edits = defaultdict[int | None, dict[File, bytes]](dict)
            try:
                for file in journal.files_of(entry):
                    if (content := unread_edit(journal, file)) is not None:
                        edits[frame_of(entry, file.name)][file] = content
                # After a kill a frame may have no record yet. Its file is then read when it has one.
                for record in list(journal.records(entry, entry.source())) if edits else ():
                    if record.number in edits:
                        self._take(entry, record, edits[record.number], numberings)
            except ValueError as error:
                self.problems[entry.id] = str(error)
            except OSError as error:
                self.problems[entry.id] = f"{error.filename} can't be read: {error.strerror}"

    def _take(
        self,
        entry: SourceEntry,
        record: Record,
        edits: dict[File, bytes],
        numberings: Mapping[str, dict[int, str]],
    ) -> None:
        journal, size = self._journal, (record.width, record.height)
        earlier = self.of(entry).get(record.number)
        if earlier and any(place_of(file.name) in entry.outdated for file in edits):
            edits = self._saved_files(entry, record.number, earlier) | edits  # This edit never saw that one.
        readings: dict[str, list[Detection]] = {}
        classes: set[str] = set()
        for file, content in edits.items():
            path, names = journal.folder / file.name, numberings.get(file.settings or "", self._names)
            classes.update(names.values())
            try:
                readings[str(path)] = READERS[path.suffix](content, size, names)
            except ValueError as error:
                raise ValueError(f"its edit in {path} can't be read. {error}") from error
        # VOC comes last, because it has rounded the boxes.
        first, *others = sorted(readings, key=lambda path: path.endswith(".xml"))
        if rival := next((path for path in others if not agree(readings[first], readings[path])), None):
            raise ValueError(f"the edits in {first} and {rival} disagree. Make them agree, or delete one")
        known = [one for path in others for one in readings[path]]
        known += earlier.detections if earlier else record.detections
        files = {place_of(file.name): [file.name, text.decode("latin-1")] for file, text in edits.items()}
        detections = [completed(one, known) for one in readings[first]]
        correction = Correction(
            list(size), detections, files, classes=sorted({*classes, *(one.name for one in detections)})
        )
        with journal.transaction():
            journal.put_correction(entry, record.number, correction)
            for file, content in edits.items():
                journal.put_file(file._replace(digests=label_digest(content)))
            journal.outdate(entry)
        self._frames[entry.id][record.number] = correction
        self._just_edited.add((entry.id, record.number))

    def read_decisions(self, entries: Iterable[SourceEntry]) -> None:
        """Take in the review page's decisions, each only once. Label files must have been read first."""
        journal, self.strays = self._journal, Counter()
        if not (decisions := read_decisions(journal.folder)):
            return
        by_digest, setups = defaultdict[str | None, list[SourceEntry]](list), journal.setups()
        for one in entries:
            by_digest[one.digest].append(one)
        history = sorted(journal.decisions(), key=lambda row: row[-1])
        taken = {row[1:] for row in history}
        latest = {(source, frame): time for source, frame, _, time in history}
        for decision in decisions:
            if (decision.frame, decision.digest, decision.time) in taken:
                continue
            if not (entry := _subject(decision, by_digest[decision.digest])):
                self.strays[decision.file] += decision.is_confirmed or bool(decision.verdicts)
            elif entry.id not in self.problems:
                key = entry.id, decision.frame
                with journal.transaction():
                    journal.add_decision(entry, decision.frame, decision.digest, decision.time)
                    if decision.time > latest.get(key, -1):
                        latest[key] = decision.time
                        self._decide(entry, decision, _page_classes(decision, entry, setups))

    def _decide(self, entry: SourceEntry, decision: Decision, classes: set[str]) -> None:
        journal, frame = self._journal, decision.frame
        earlier, records = self.of(entry).get(frame), journal.records(entry, entry.source())
        found = [one for record in records if record.number == frame for one in record.detections]
        correction = decided(decision, earlier, found, classes)
        if correction == earlier:
            return
        edit, is_new = earlier and earlier.edit, (entry.id, frame) in self._just_edited
        if earlier and edit and edit.covers(classes) and (is_new or not rests_on(decision, earlier)):
            name, _ = next(iter(edit.files.values()))
            warnings.warn(
                f"{decision.file} has a decision about {entry.name}, from a page that didn't show the edit "
                f"in {journal.folder / name}. The edit stays. To change it, decide again on a new page.",
                stacklevel=1,
            )
            journal.outdate(entry)  # The new page must know that this decision was read.
            return
        journal.put_correction(entry, frame, correction)
        journal.outdate(entry)
        if correction:
            self._frames[entry.id][frame] = correction
        else:
            del self._frames[entry.id][frame]
            if not self._frames[entry.id]:
                del self._frames[entry.id]

    def warn_of_strays(self) -> None:
        for file, count in (+self.strays).items():
            warnings.warn(
                f"{file} has decisions about pictures that this folder lacks, or that changed: {count:,}. "
                "Those are not used.",
                stacklevel=1,
            )

    def _saved_files(
        self, entry: SourceEntry, frame: int | None, correction: Correction
    ) -> dict[File, bytes]:
        return {
            file: content
            for file in self._journal.files_of(entry)
            if file.name.endswith(LABEL_SUFFIXES) and place_of(file.name) in correction.files
            if frame_of(entry, file.name) == frame
            if (content := content_of(self._journal, file.name)) is not None
        }

    def discard(self, entry: SourceEntry) -> None:
        """Drop a source's corrections, so that the model's labels are written over them."""
        journal = self._journal
        edits = {file: unread_edit(journal, file) for file in journal.files_of(entry)}
        if self.has_any(entry) or any(content is not None for content in edits.values()):
            with journal.transaction():
                for file, content in edits.items():
                    if content is not None:
                        journal.put_file(file._replace(digests=label_digest(content)))
                journal.clear_corrections(entry)
                journal.outdate(entry)
        self._frames.pop(entry.id, None)
        self.problems.pop(entry.id, None)

    def check_classes(self, entry: SourceEntry) -> None:
        for correction in self.of(entry).values():
            if missing := [one.name for one in correction.detections if one.name not in self._ids]:
                raise ValueError(
                    f"The labels of {entry.path} were edited by hand, and have the class {missing[0]!r}. "
                    "Keep that class, choose another folder, or give up the edits with --overwrite-edits."
                )

    def check_picture(self, entry: SourceEntry) -> None:
        """Hold back a changed file, unless it still shows what was corrected, as after a change of tags."""
        journal = self._journal
        names = [file.name for file in journal.files_of(entry)]
        labels = [name for name in names if name.endswith(LABEL_SUFFIXES)]
        places = set(map(place_of, labels))
        copies = [journal.folder / name for name in names if place_of(name) in places and name not in labels]
        if entry.source().is_video or not any(look_alike(str(copy), entry.path) for copy in copies):
            where = journal.folder / labels[0] if labels else "its label file"
            keep = f"if the labels still fit, copy it over {copies[0]}; " if len(copies) == 1 else ""
            self.problems[entry.id] = (
                f"it has changed since {where} was edited by hand. Put the earlier file back; {keep}"
                "or name it with --overwrite-edits"
            )

    def applied(self, entry: SourceEntry, record: Record) -> Record:
        """Return the model's record with a person's work in it, in this run's numbering."""
        if not (correction := self.of(entry).get(record.number)):
            return record
        correction = correction.resized([record.width, record.height])
        kept = [one for one in self._numbered(correction.detections) if one.id != NO_ID]
        boxes = [one.box for one in kept]
        rejected = [o for o in self._numbered(correction.rejected) if o.id != NO_ID and o.box not in boxes]
        record = record._replace(rejected=rejected)
        if correction.covers(self._ids):
            return record._replace(detections=kept, is_truncated=False, is_corrected=True)
        kept = [one._replace(is_judged=True) for one in kept]
        return record._replace(detections=kept + unjudged(record.detections, correction))

    def applied_to_frame(self, entry: SourceEntry, labelled: Labelled) -> Labelled:
        if labelled.frame.number not in self.of(entry):
            return labelled
        return replace(labelled, correction=self.applied(entry, labelled.record))

    def alone(self, entry: SourceEntry) -> Iterator[Record]:
        """Yield a source's corrected frames, with nothing of the model's."""
        seconds = {record.number: record.seconds for record in self._journal.records(entry, entry.source())}
        for frame, correction in sorted(self.of(entry).items(), key=lambda pair: pair[0] or 0):
            (width, height), is_whole = correction.size, correction.is_whole
            kept = [one._replace(is_judged=not is_whole) for one in self._numbered(correction.detections)]
            record = Record(entry.source(), frame, seconds.get(frame), width, height, kept, False, is_whole)
            rejected = self._numbered(correction.rejected)
            yield record._replace(
                digest=entry.digest or "", rejected=rejected, checked_classes=correction.classes
            )

    def _numbered(self, detections: Iterable[Detection]) -> list[Detection]:
        return [one._replace(id=self._ids.get(one.name, NO_ID)) for one in detections]

    def own_file(self, entry: SourceEntry, name: str) -> bytes | None:
        """Return the label file exactly as a person saved it, if it is valid under that name.

        It may hold more than we read, such as VOC's `difficult`.
        """
        correction = self.of(entry).get(frame_of(entry, name))
        if not correction or place_of(name) not in correction.files:
            return None
        former, text = correction.files[place_of(name)]
        content = text.encode("latin-1")
        if any(one.name not in self._ids for one in correction.detections):
            return None
        if name.endswith(".xml"):
            return content.replace(_filename_element(former), _filename_element(name))
        return content if all(self._ids.get(one.name) == one.id for one in correction.detections) else None


def _subject(decision: Decision, equals: list[SourceEntry]) -> SourceEntry | None:
    """Choose among sources of equal content the one that has, or had, the decision's name."""
    name = decision.source
    return max(equals, key=lambda one: (one.name == name, one.first_name == name), default=None)


def _page_classes(decision: Decision, entry: SourceEntry, setups: Mapping[str, Setup]) -> set[str]:
    """Return the classes of the page that a decision came from, which a later run may have replaced."""
    judged = {one.was for one in decision.verdicts}
    own = [setups[entry.settings]] if entry.settings else []
    lists = (set(setup.names.values()) for setup in [*own, *reversed(list(setups.values()))])
    return next((names for names in lists if judged <= names), judged)


def _filename_element(name: str) -> bytes:
    return f">{html.escape(PurePosixPath(name).stem, quote=False)}.jpg<".encode("ascii", "xmlcharrefreplace")


def judged_frames(save_dir: str | os.PathLike[str]) -> Iterator[Record]:
    """Return the frames that a person has worked on, with only that person's objects.

    Edits and decisions that no run has read yet are included, and the folder is left as it is.
    A relabelled box is also among the `rejected`, under the name that it had.
    """
    folder = user_path(save_dir)
    if not (folder / JOURNAL).is_file():
        raise ValueError(f"{folder} is not a --save-dir of detect or search.")
    with Journal(folder) as journal, journal.trial():
        entries, setups = journal.entries(), list(journal.setups().values())
        corrections = Corrections(journal, setups[-1].names if setups else {})
        for entry in entries:
            OutputFolder(journal).follow_changed_sides(entry)
        corrections.read_edits(entries)
        corrections.read_decisions(entries)
        corrections.warn_of_strays()
        worked_on = sorted(filter(corrections.has_any, entries), key=lambda entry: entry.name)
        follow_moves(journal, worked_on)
        records: list[Record] = []
        for entry in worked_on:
            if entry.id not in corrections.problems and has_changed(journal, entry):
                corrections.check_picture(entry)
            if cause := corrections.problems.get(entry.id, "it is gone" if is_gone(entry.path) else ""):
                warnings.warn(f"{entry.path} is left out: {cause.removesuffix('.')}.", stacklevel=1)
            else:
                records += corrections.alone(entry)
    return iter(records)
