"""Taking in what people did outside the journal: edited files and decisions files become edits."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from yoloe_cache.labelling.decisions import Decision, edit_of, read_decisions
from yoloe_cache.labelling.edits import Edit, resolve, stated, with_outline
from yoloe_cache.labelling.formats import format_of
from yoloe_cache.labelling.journal import EditLog, Journal
from yoloe_cache.labelling.label_files import (
    CLASS_LIST,
    READERS,
    as_meant,
    content_of,
    digest_of_labels,
    frame_of,
    is_label_file,
    read_coco,
    unread_edit,
)
from yoloe_cache.labelling.matching import BoxSet, agree
from yoloe_cache.labelling.model import Basis, Entry, File, Setup, Version
from yoloe_cache.labelling.readers import has_area, naming
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.sources import looks_like_a_copy, note_content
from yoloe_cache.media.sources import Source

_OTHER_SIDE = {"train": "val", "val": "train"}


class _Change(NamedTuple):
    """A picture's objects in a file that was edited."""

    source: int
    file: str
    content: bytes  # Empty for a file about all sources.
    objects: list[Detection]
    shown: Record  # The labels that the file had before.
    prediction: Record
    setup: Setup


class Intake:
    """Its user holds the folder's lock. `named` has the setup that a run is about to give to some formats."""

    def __init__(self, journal: Journal, log: EditLog, named: Mapping[str, Setup] = {}) -> None:
        self._journal, self._log, self._named = journal, log, named
        self.problems: dict[int, str] = {}  # By source, why it must be left as it is.
        self.unread: dict[str, str] = {}  # The same for files about all sources, by name.
        self._decisions: list[tuple[Path, Decision]] | None = None
        self._records = lru_cache(8)(self._read_records)

    def read_files(self, entries: Iterable[Entry]) -> None:
        """Take in the files that were edited since a run last read or wrote them."""
        journal, self._setups, self.unread = self._journal, self._journal.setups(), {}
        self._entries = {entry.id: entry for entry in entries}
        read: dict[str, tuple[File, list[_Change]]] = {}
        for entry in [*self._entries.values(), None]:
            for file in journal.files_of(entry):
                try:
                    if change := self._read(self._followed_across_split(file), entry):
                        read[change[0].name] = change
                except (ValueError, OSError) as error:
                    cause = error.strerror if isinstance(error, OSError) else error
                    if entry:
                        self.problems[entry.id] = (
                            f"its edit in {journal.folder / file.name} can't be read. {cause}"
                        )
                    else:
                        self.unread[file.name] = (
                            f"it was edited, and can't be read. {cause} Mend or delete it"
                        )
        for first, *others in _by_picture(read.values()):
            if rival := next((other for other in others if not agree(first.objects, other.objects)), None):
                paths = f"{journal.folder / first.file} and {journal.folder / rival.file}"
                self.problems[first.source] = f"the edits in {paths} disagree. Make them agree, or delete one"
        for name, (file, changes) in list(read.items()):
            if held := next((change.source for change in changes if change.source in self.problems), None):
                del read[name]
                if not file.source:
                    self.unread[name] = f"its edit of {self._entries[held].name} can't be taken in yet"
        with journal.transaction():
            for changes in _by_picture(read.values()):
                self._log.append(changes[0].source, changes[0].shown.number, self._edit_of(changes))
            for file, _ in read.values():
                journal.put_file(file)

    def _followed_across_split(self, file: File) -> File:
        """Follow a YOLO file that a person moved to the other side, so that it won't be on both."""
        journal, parts = self._journal, file.name.split("/", 3)
        if len(parts) == 4 and parts[2] in _OTHER_SIDE and not (journal.folder / file.name).exists():
            name = "/".join([*parts[:2], _OTHER_SIDE[parts[2]], parts[3]])
            if file.source and (journal.folder / name).exists() and not journal.file(name):
                with journal.transaction():
                    journal.forget_file(file.name)
                    journal.put_file(file := file._replace(name=name, key=""))
        return file

    def _read(self, file: File, entry: Entry | None) -> tuple[File, list[_Change]] | None:
        """Return an edited file's changes, and its row once they are taken in."""
        is_coco = file.name.endswith(".json")
        if not (entry or is_coco) or (content := unread_edit(self._journal.folder, file)) is None:
            return None
        readings, errors = [], []
        for version in reversed(file.versions):  # After a kill there are two, and the nearer was edited.
            try:
                if is_coco:
                    readings.append((list(self._coco_changes(file.name, content, version)), version))
                elif entry and (change := self._label_change(entry, file.name, content, version)):
                    readings.append(([change], version))
            except ValueError as error:
                errors.append(error)
        if not readings:
            if errors:
                raise errors[0]
            return None
        changes, version = min(readings, key=lambda reading: sum(map(_distance, reading[0])))
        return file._replace(key="", versions=[version._replace(digest=digest_of_labels(content))]), changes

    def _label_change(self, entry: Entry, name: str, content: bytes, version: Version) -> _Change | None:
        frame, form = frame_of(name) if entry.source().is_video else None, format_of(name)
        # Without a record there is no size. The file is then read when its source has been labelled.
        if not version.bases or not (prediction := self._prediction(entry, version.bases[0], frame)):
            return None
        export = entry.exports.get(form)
        if (
            export
            and export.prediction.digest != entry.digest
            and not looks_like_a_copy(self._journal, entry, form)
        ):
            raise ValueError("It is about a picture that another has replaced. Delete it.")
        names = self._names(form, version)
        numbering = self._class_list(name) or names
        objects = READERS[PurePosixPath(name).suffix](
            content, (prediction.width, prediction.height), numbering
        )
        if unknown := {known.name for known in objects}.difference(names.values()):
            raise ValueError(
                f"{CLASS_LIST} beside it names {min(unknown)!r}, which is not among the classes."
            )
        shown, setup = self._shown(entry, form, version, version.bases[0], prediction)
        return _Change(entry.id, name, content, objects, shown, prediction, setup)

    def _class_list(self, name: str) -> dict[int, str] | None:
        """Return the numbering that labelImg gave a YOLO file, if it has written its own list beside it."""
        journal, beside = self._journal, str(PurePosixPath(name).with_name(CLASS_LIST))
        ours = journal.file(beside)
        if name.endswith(".xml") or (ours and ours.source):
            return None
        content = unread_edit(journal.folder, ours) if ours else content_of(journal.folder, beside)
        return dict(enumerate(map(str.strip, (content or b"").decode("utf-8-sig", "replace").splitlines())))

    def _coco_changes(self, name: str, content: bytes, version: Version) -> Iterator[_Change]:
        from yoloe_cache.labelling.writers.coco import image_name

        form = format_of(name)
        images = {
            (image.file_name, image.frame if form == "coco" else None): (image, objects)
            for image, objects in read_coco(content, self._names(form, version))
        }
        for basis in version.bases:
            if not basis.prediction:
                raise ValueError("An earlier release wrote it, and kept no record of what it held.")
            source = Source("", basis.name, basis.stem)
            for frame, record in self._records(basis.prediction).items():
                key = image_name(form, record._replace(source=source)), frame if form == "coco" else None
                if key not in images:
                    continue
                (image, objects), entry = images.pop(key), self._entries.get(basis.source)
                if image.width and (image.width, image.height) != (record.width, record.height):
                    raise ValueError(f"It gives {image.file_name} another size than the picture has.")
                if entry:
                    shown, setup = self._shown(entry, form, version, basis, record)
                    with naming(f"An object in {image.file_name}"):
                        objects = as_meant(objects, shown)
                    if not agree(objects, filter(has_area, shown.detections)):
                        yield _Change(entry.id, name, b"", objects, shown, record, setup)
        if unlisted := [image.file_name for image, objects in images.values() if objects]:
            raise ValueError(f"It has labels for {unlisted[0]!r}, which we didn't list in it.")

    def _names(self, form: str, version: Version) -> dict[int, str]:
        """Return a file's classes. Those that this run appends to them can be used at once."""
        own, named = self._setups[version.settings], self._named.get(form)
        return named.names if named and own.fits(named) else own.names

    def _read_records(self, prediction: int) -> dict[int | None, Record]:
        return {record.number: record for record in self._journal.records(prediction, Source("", "", ""))}

    def _prediction(self, entry: Entry, basis: Basis, frame: int | None) -> Record | None:
        if record := self._records(basis.prediction).get(frame):
            return record
        others = (self._records(prediction.id).get(frame) for prediction in entry.predictions)
        return next((record._replace(detections=[]) for record in others if record), None)

    def _shown(
        self, entry: Entry, form: str, version: Version, basis: Basis, prediction: Record
    ) -> tuple[Record, Setup]:
        edits, setup = self._log.of(entry.id, prediction.number), self._setups[version.settings]
        shown = resolve(prediction, [edit for edit in edits if edit.id <= basis.last_edit], setup)
        for edit in edits:
            if edit.id > basis.last_edit and form in edit.files:  # It was read, but not written again.
                shown = shown._replace(detections=list(edit.objects))
        return shown, setup

    def _edit_of(self, changes: list[_Change]) -> Edit:
        """State a file's objects, but not those that it merely kept while another edit took them away."""
        source, _, _, objects, shown, prediction, setup = changes[0]
        edits = self._log.of(source, shown.number)
        before, saved = BoxSet(shown.detections), BoxSet(objects)
        now = BoxSet(resolve(prediction, edits, setup).detections)
        known = BoxSet([*(other for change in changes[1:] for other in change.objects), *now, *before])
        kept = [stated(with_outline(new, known)) for new in objects if now.at(new) or not before.at(new)]
        return Edit(
            (shown.width, shown.height),
            kept,
            removed=[stated(old)._replace(polygon=None) for old in before if not saved.at(old)],
            finished=sorted({*setup.ids, *(new.name for new in objects)}),
            files={
                format_of(change.file): (change.file, change.content.decode("latin-1")) for change in changes
            },
        )

    def read_decisions(self, entries: list[Entry], are_all: bool = True) -> None:
        """Take in the review page's decisions, each only once. Edited files must have been read first.

        Unless the entries `are_all`, decisions about other pictures wait for another call.
        """
        journal, history = self._journal, self._journal.decisions()
        taken = {row[1:] for row in history}
        latest = {(source, frame): time for source, frame, _, time in history}
        if self._decisions is None:
            self._decisions = list(read_decisions(journal.folder))
        if not (new := [(f, d) for f, d in self._decisions if (d.frame, d.digest, d.time) not in taken]):
            return
        if are_all and {decision.digest for _, decision in new} - {entry.digest for entry in entries}:
            for entry in entries:  # Their pictures may be new.
                if not entry.digest:
                    note_content(journal, entry)
        by_digest = defaultdict[str | None, list[Entry]](list)
        unmatched_decisions, setups = Counter[Path](), journal.setups()
        for entry in entries:
            by_digest[entry.digest].append(entry)
        by_name = {(e.digest, e.first_name): e for e in entries} | {(e.digest, e.name): e for e in entries}
        with journal.transaction():
            for file, decision in sorted(new, key=lambda pair: (pair[1].digest, -pair[1].time)):
                if not (equals := by_digest[decision.digest]):
                    unmatched_decisions[file] += are_all and (decision.confirmed or bool(decision.objects))
                    continue
                entry, frame = by_name.get((decision.digest, decision.source), equals[0]), decision.frame
                if entry.id in self.problems:
                    continue
                journal.add_decision(entry.id, frame, decision.digest, decision.time)
                if decision.time <= latest.get((entry.id, frame), -1):
                    continue
                latest[entry.id, frame] = decision.time
                page = entry.exports["html"].prediction if "html" in entry.exports else entry.latest
                record = self._records(page.id).get(frame) if page else None
                # A later run may have replaced the page.
                judged = {verdict.was for verdict in decision.objects}
                likely = [
                    *([setups[page.settings]] if page else []),
                    *self._named.values(),
                    *reversed(setups.values()),
                ]
                classes = next((set(setup.ids) for setup in likely if judged <= setup.ids.keys()), judged)
                found = record.detections if record else []
                edit, is_overruled = edit_of(decision, self._log.of(entry.id, frame), found, classes)
                self._log.append(entry.id, frame, edit)
                if is_overruled:
                    warnings.warn(
                        f"{file} has a decision about {entry.name}, from a page that didn't show the edit of "
                        "its label file. The edit stays. To change it, decide again on a new page.",
                        stacklevel=1,
                    )
        for file, count in (+unmatched_decisions).items():
            warnings.warn(
                f"{file} has decisions about pictures that this folder lacks, or that changed: {count:,}. "
                "Those are not used.",
                stacklevel=1,
            )

    def check_picture(self, entry: Entry) -> None:
        """Hold back a changed file, unless it still shows what was corrected, as after a change of tags."""
        journal = self._journal
        names = [file.name for file in journal.files_of(entry)]
        labels = [name for name in names if is_label_file(name)]
        formats = {*map(format_of, labels), "cvat"}
        if not any(looks_like_a_copy(journal, entry, form) for form in formats):
            copies = [name for name in names if format_of(name) in formats and name not in labels]
            copy = journal.folder / copies[0] if len(copies) == 1 else None
            keep = f"if the labels still fit, copy it over {copy}; " if copy else ""
            where = journal.folder / labels[0] if labels else "its label file"
            self.problems[entry.id] = (
                f"it has changed since {where} was edited by hand. Put the earlier file back; {keep}"
                "or name it with --overwrite-edits"
            )

    def overwrite(self, entries: list[Entry], everyone: list[Entry]) -> None:
        """Undo these sources' edits, read or not, so that the model's labels are written over them."""
        journal = self._journal

        def pass_over(files: Iterable[File | None]) -> None:
            for file in files:
                if file and (content := unread_edit(journal.folder, file)) is not None:
                    version = file.versions[-1]._replace(digest=digest_of_labels(content))
                    journal.put_file(file._replace(key="", versions=[version]))

        for entry in entries:
            pass_over(journal.files_of(entry))
            self.problems.pop(entry.id, None)
        if self.unread:
            self.read_files(everyone)
        if self.unread and len(entries) == len(everyone):
            pass_over(map(journal.file, self.unread))
            self.unread = {}
        with journal.transaction():
            for entry in entries:
                for frame, edits in (
                    self._log.frames(entry.id).items() if self._log.is_corrected(entry.id) else ()
                ):
                    self._log.append(
                        entry.id, frame, Edit(edits[-1].size, undoes=[edit.id for edit in edits])
                    )


def _by_picture(read: Iterable[tuple[File, list[_Change]]]) -> Iterable[list[_Change]]:
    pictures = defaultdict[tuple[int, int | None], list[_Change]](list)
    # VOC comes last, because it has rounded the boxes.
    for _, changes in sorted(read, key=lambda pair: pair[0].name.endswith(".xml")):
        for change in changes:
            pictures[change.source, change.shown.number].append(change)
    return pictures.values()


def _distance(change: _Change) -> int:
    before = BoxSet(change.shown.detections)
    return len(before) + sum(-1 if before.at(new) else 1 for new in change.objects)
