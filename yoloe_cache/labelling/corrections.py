"""A person's corrections: read back from edited label files, kept in the journal, and applied."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from xml.sax.saxutils import escape

import numpy as np

from yoloe_cache.labelling.journal import Correction, File, Journal, SourceEntry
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
from yoloe_cache.labelling.records import Detection, Record

SAME_BOX_PIXELS = 1.01  # VOC holds only whole pixels.
LIKENESS_SIDE, LIKENESS_LEVELS = 64, 12  # Saving again moves a small copy's pixels by far less than this.


class Corrections:
    """Keeps people's edits in the journal by source, so that label files can be moved or written again."""

    def __init__(self, journal: Journal, names: Mapping[int, str]) -> None:
        self._journal, self._names = journal, names
        self._ids = {name: number for number, name in names.items()}
        self._frames = defaultdict[int, dict[int | None, Correction]](dict)
        for source, frame, correction in journal.corrections():
            self._frames[source][frame] = correction
        self.problems: dict[int, str] = {}  # By source, why it must be left as it is.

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
        for file, content in edits.items():
            path, names = journal.folder / file.name, numberings.get(file.settings or "", self._names)
            try:
                readings[str(path)] = READERS[path.suffix](content, size, names)
            except ValueError as error:
                raise ValueError(f"its edit in {path} can't be read. {error}") from error
        # VOC comes last, because it has rounded the boxes.
        first, *others = sorted(readings, key=lambda path: path.endswith(".xml"))
        if rival := next((path for path in others if not _agree(readings[first], readings[path])), None):
            raise ValueError(f"the edits in {first} and {rival} disagree. Make them agree, or delete one")
        known = [one for path in others for one in readings[path]]
        known += earlier.detections if earlier else record.detections
        files = {place_of(file.name): [file.name, text.decode("latin-1")] for file, text in edits.items()}
        correction = Correction(list(size), [_completed(one, known) for one in readings[first]], files)
        with journal.transaction():
            journal.put_correction(entry, record.number, correction)
            for file, content in edits.items():
                journal.put_file(file._replace(digests=label_digest(content)))
            journal.outdate(entry)
        self._frames[entry.id][record.number] = correction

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
        if entry.source().is_video or not any(_look_alike(str(copy), entry.path) for copy in copies):
            where = journal.folder / labels[0] if labels else "its label file"
            keep = f"if the labels still fit, copy it over {copies[0]}; " if len(copies) == 1 else ""
            self.problems[entry.id] = (
                f"it has changed since {where} was edited by hand. Put the earlier file back; {keep}"
                "or name it with --overwrite-edits"
            )

    def labels(self, entry: SourceEntry, record: Record) -> list[Detection] | None:
        """Return a person's labels for that frame, in this run's numbering, if there are any."""
        if not (correction := self.of(entry).get(record.number)):
            return None
        scale = record.width / correction.size[0], record.height / correction.size[1]

        def scaled(points: list[float]) -> list[float]:
            return [point * scale[place % 2] for place, point in enumerate(points)]

        return [
            one._replace(
                id=self._ids[one.name], box=scaled(one.box), polygon=one.polygon and scaled(one.polygon)
            )
            for one in correction.detections
        ]

    def applied(self, entry: SourceEntry, record: Record) -> Record:
        labels = self.labels(entry, record)
        if labels is None:
            return record
        return record._replace(detections=labels, is_truncated=False, is_corrected=True)

    def applied_to_frame(self, entry: SourceEntry, labelled: Labelled) -> Labelled:
        labels = self.labels(entry, labelled.record)
        return labelled if labels is None else labelled.corrected(labels)

    def own_file(self, entry: SourceEntry, name: str) -> bytes | None:
        """Return the label file exactly as a person saved it, if it is valid under that name.

        It may hold more than we read, such as VOC's `difficult`.
        """
        correction = self.of(entry).get(frame_of(entry, name))
        if not correction or place_of(name) not in correction.files:
            return None
        former, text = correction.files[place_of(name)]
        content = text.encode("latin-1")
        if name.endswith(".xml"):
            return content.replace(_filename_element(former), _filename_element(name))
        return content if all(self._ids[one.name] == one.id for one in correction.detections) else None


def _filename_element(name: str) -> bytes:
    return f">{escape(PurePosixPath(name).stem)}.jpg<".encode("ascii", "xmlcharrefreplace")


def _is_same_box(one: Detection, other: Detection) -> bool:
    return all(abs(a - b) <= SAME_BOX_PIXELS for a, b in zip(one.box, other.box, strict=True))


def _is_same(one: Detection, other: Detection) -> bool:
    if one.name != other.name or not _is_same_box(one, other):
        return False
    if not one.polygon or not other.polygon:
        return True
    return len(one.polygon) == len(other.polygon) and np.allclose(one.polygon, other.polygon, atol=1)


def _agree(some: Sequence[Detection], others: Sequence[Detection]) -> bool:
    left = list(others)
    for one in some:
        if not (twin := next((other for other in left if _is_same(one, other)), None)):
            return False
        left.remove(twin)
    return not left


def _completed(one: Detection, known: Iterable[Detection]) -> Detection:
    """Give a box that was left in place the polygon and the track that its file couldn't hold."""
    for other in known:
        if _is_same_box(one, other):
            track = other.track if one.track is None else one.track
            one = one._replace(polygon=one.polygon or other.polygon, track=track)
    return one


def _look_alike(first: str, second: str) -> bool:
    import cv2

    from yoloe_cache.media.pictures import Picture

    with suppress(ValueError, OSError):
        pictures = [Picture(path) for path in (first, second)]
        size = LIKENESS_SIDE, LIKENESS_SIDE
        small = [cv2.resize(one.pixels, size, interpolation=cv2.INTER_AREA) for one in pictures]
        greys = [cv2.cvtColor(one, cv2.COLOR_BGR2GRAY) for one in small]  # JPEG blurs colours.
        return pictures[0].shape == pictures[1].shape and bool(cv2.absdiff(*greys).max() <= LIKENESS_LEVELS)
    return False
