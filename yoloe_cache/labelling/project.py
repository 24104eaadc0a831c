"""An output folder for programs that correct labels, or learn from them, while runs go on in it."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any, Self

from cache_core.files import user_path
from yoloe_cache.labelling.edits import NO_ID, Edit, in_force, judging, resolve, review_of, stated
from yoloe_cache.labelling.intake import Intake
from yoloe_cache.labelling.journal import EditLog, FolderBusyError, Journal
from yoloe_cache.labelling.matching import SAME_OBJECT_IOU, iou
from yoloe_cache.labelling.model import Entry, Setup
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.sources import follow_moves, has_changed, note_content, take_inventory
from yoloe_cache.media.changes import is_gone, state_if_unchanged
from yoloe_cache.media.own_files import JOURNAL
from yoloe_cache.media.sources import Source, absolute, search
from yoloe_cache.network.identity import ModelIdentity

AnyPath = str | os.PathLike[str]


class Project:
    """A --save-dir that stays open. Threads may share one, and other processes may use the folder meanwhile.

    Each edit takes the picture's labels as the person saw them, which `labels` returns. It is on disk when
    the call returns its id. To export, call `label` with this folder.
    """

    def __init__(self, save_dir: AnyPath) -> None:
        self._closing, self._lock = ExitStack(), threading.RLock()
        self._journal = self._closing.enter_context(Journal(user_path(save_dir), is_run=False))
        self._log = EditLog(self._journal)
        self._ids: dict[str, int] = {}  # Of sources, by absolute path.
        self._intake = Intake(self._journal, self._log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.__exit__(*error)  # type: ignore[arg-type]

    def register(
        self, sources: Sequence[AnyPath], root: AnyPath | None = None, exclude: Sequence[str] = ()
    ) -> list[Source]:
        """Name the sources as `label` would, but with no model. No run may be at work."""
        journal = self._journal
        found = search(
            [os.fspath(path) for path in sources], user_path(root) if root else None, exclude, journal.folder
        )
        with self._lock, journal.locked():
            self._read_files(earlier := journal.entries())
            entries = take_inventory(
                journal, earlier, found, self._is_corrected, not root, True, exclude
            ).entries
            self._ids |= {entry.path: entry.id for entry in entries.values()}
        return list(entries)

    def sources(self) -> list[Source]:
        """List the sources that runs and `register` have named."""
        with self._lock:
            return [entry.source() for entry in self._journal.entries() if entry.name and not entry.is_gone]

    def edits(self, source: Source, frame: int | None = None) -> list[Edit]:
        """List a picture's edits, with those that other processes have appended."""
        with self._lock:
            self._log.catch_up()
            return list(self._log.of(self._id_of(source), frame))

    def labels(self, prediction: Record, names: Mapping[int, str]) -> Record:
        """Return a picture's labels, given what any model found in it with those classes."""
        edits = self.edits(prediction.source, prediction.number)
        return resolve(prediction, edits, Setup(dict(names), False, {}))

    def add(self, shown: Record, name: str, box: Sequence[float]) -> int:
        return self._judge(shown, [Detection(name, NO_ID, 1.0, _checked(box, shown))])

    def accept(self, shown: Record, detection: Detection) -> int:
        return self._judge(shown, [detection])

    def reject(self, shown: Record, detection: Detection) -> int:
        return self._judge(shown, [], [detection])

    def relabel(self, shown: Record, detection: Detection, name: str) -> int:
        return self._judge(shown, [detection._replace(name=name)], [detection] * (name != detection.name))

    def move(self, shown: Record, detection: Detection, box: Sequence[float]) -> int:
        """Move or resize a box. A place that the model's box leaves far behind counts as rejected."""
        moved = detection._replace(box=_checked(box, shown), polygon=None)
        was_wrong = not shown.is_persons(detection) and iou(moved, detection) < SAME_OBJECT_IOU
        return self._judge(shown, [moved], [detection] * was_wrong, [detection])

    def delete(self, shown: Record, detection: Detection) -> int:
        """Take back a person's object, which says nothing against the model's boxes. Reject one of those."""
        return (
            self._judge(shown, [], [], [detection])
            if shown.is_persons(detection)
            else self.reject(shown, detection)
        )

    def finish(self, shown: Record, classes: Iterable[str]) -> int:
        """State that the boxes in view are all the objects of these classes."""
        finished = set(classes)
        objects = [
            stated(found)
            for found in shown.detections
            if found.name in finished and not shown.is_persons(found)
        ]
        return self._append(shown, Edit((shown.width, shown.height), objects, finished=sorted(finished)))

    def reopen(self, shown: Record, classes: Iterable[str]) -> int:
        return self._append(shown, Edit((shown.width, shown.height), reopened=sorted(classes)))

    def undo(self, shown: Record, edit_id: int | None = None) -> int:
        """Undo an edit, by default the picture's last. To redo, undo the id that this returns."""
        with self._lock:
            edits = self.edits(shown.source, shown.number)
            undoable = edits if edit_id else [e for e in in_force(edits) if e.is_decision or not e.undoes]
            if not (ids := [edit.id for edit in undoable if edit_id in (None, edit.id)]):
                raise ValueError(f"{shown.source.name} has no such edit to undo.")
            return self._append(shown, Edit((shown.width, shown.height), undoes=ids[-1:]))

    def history(self, after: int = 0) -> list[tuple[str, int | None, Edit]]:
        """List the registered sources' edits after that id, in order, each with its path and frame."""
        with self._lock:
            self._log.catch_up()
            newer = [
                (path, frame, edit)
                for path, source in self._ids.items()
                if self._log.last(source) > after
                for frame, edits in self._log.frames(source).items()
                for edit in edits
                if edit.id > after
            ]
        return sorted(newer, key=lambda row: row[2].id)

    def rename_class(self, old: str, new: str) -> None:
        """Undo all edits and state them again with the new name, so that each can still be undone."""

        def renamed(edit: Edit) -> Edit:
            lists = edit.objects, edit.rejected, edit.removed, edit.neighbours
            boxes = [[box._replace(name=new) if box.name == old else box for box in kind] for kind in lists]
            names = [
                [new if name == old else name for name in kind] for kind in (edit.finished, edit.reopened)
            ]
            if old in {*edit.finished, *edit.reopened, *(box.name for box in chain(*lists))}:
                return Edit(edit.size, *boxes, *names)  # type: ignore[arg-type]
            return edit

        with self._lock, self._journal.transaction():
            frames = list(self._frames())
            kept = [(edit, source, frame) for source, frame, edits in frames for edit in in_force(edits)]
            if all(renamed(edit) is edit for edit, _, _ in kept):
                return
            for source, frame, edits in frames:
                self._log.append(source, frame, Edit(edits[-1].size, undoes=[edit.id for edit in edits]))
            for edit, source, frame in sorted(kept, key=lambda row: row[0].id):
                if (again := renamed(edit)._replace(undoes=(), id=0)) != Edit(edit.size):
                    self._log.append(source, frame, again)

    def remove_class(self, name: str) -> None:
        """Take back a person's objects of a class, until `restore_class`."""
        with self._lock, self._journal.transaction():
            for source, frame, edits in self._frames():
                if objects := [known for known in review_of(edits).objects if known.name == name]:
                    self._log.append(source, frame, Edit(edits[-1].size, removed=objects, reopened=[name]))

    def restore_class(self, name: str) -> None:
        with self._lock, self._journal.transaction():
            for source, frame, edits in self._frames():
                if ids := [
                    edit.id for edit in in_force(edits) if _is_removal(edit) and name in edit.reopened
                ]:
                    self._log.append(source, frame, Edit(edits[-1].size, undoes=ids))

    def _frames(self) -> Iterator[tuple[int, int | None, list[Edit]]]:
        self._log.catch_up()
        for entry in self._journal.entries():
            for frame, edits in self._log.frames(entry.id).items():
                yield entry.id, frame, list(edits)

    def judged_frames(self, reads_files: bool = True) -> list[Record]:
        """Return the frames that a person has worked on, with only that person's objects.

        A frame `is_corrected` for its `checked_classes`. A relabelled box is also among the `rejected`, under
        the name that it had. With `reads_files`, edited files are taken in first. No output changes.
        """
        with self._lock:
            if reads_files:
                with suppress(FolderBusyError), self._journal.locked():  # A run at work has taken them in.
                    self._read_files(self._journal.entries())
            self._log.catch_up()
            entries = sorted(
                filter(self._is_corrected, self._journal.entries()), key=lambda entry: entry.name
            )
            follow_moves(self._journal, entries)
            return [record for entry in entries for record in self._judged(entry)]

    def _judged(self, entry: Entry) -> Iterator[Record]:
        problems = self._intake.problems
        if entry.id not in problems and has_changed(entry):
            self._intake.check_picture(entry)
        if cause := problems.get(entry.id, "it is gone" if is_gone(entry.path) else ""):
            warnings.warn(f"{entry.path} is left out: {cause.removesuffix('.')}.", stacklevel=1)
            return
        for frame, edits in sorted(self._log.frames(entry.id).items(), key=lambda pair: pair[0] or 0):
            if review := review_of(edits):
                record = Record(entry.source(), frame, None, *edits[-1].size, list(review.objects))
                yield record._replace(
                    is_corrected=bool(review.finished),
                    digest=entry.digest or "",
                    rejected=list(review.rejected),
                    checked_classes=sorted(review.finished) or None,
                )

    def _read_files(self, entries: list[Entry]) -> None:
        self._log.catch_up()
        self._intake = Intake(self._journal, self._log)
        self._intake.read_files(entries)
        self._intake.read_decisions(entries)
        for name, cause in self._intake.unread.items():
            warnings.warn(f"{self._journal.folder / name} is not used: {cause}.", stacklevel=1)

    def _is_corrected(self, entry: Entry) -> bool:
        return entry.id in self._intake.problems or self._log.is_corrected(entry.id)

    def _id_of(self, source: Source) -> int:
        if (path := absolute(source.path)) not in self._ids:
            self._ids |= {entry.path: entry.id for entry in self._journal.entries()}
        if path not in self._ids:
            raise ValueError(f"{source.path} is not among the sources of {self._journal.folder}.")
        return self._ids[path]

    def _judge(
        self,
        shown: Record,
        objects: list[Detection],
        rejected: Sequence[Detection] = (),
        removed: Sequence[Detection] = (),
    ) -> int:
        found = [detection for detection in shown.detections if not shown.is_persons(detection)]
        edit = judging((shown.width, shown.height), found, objects, rejected)
        return self._append(shown, edit._replace(removed=[stated(old) for old in removed]))

    def _append(self, shown: Record, edit: Edit) -> int:
        with self._lock, self._journal.transaction():
            entry = self._journal.entry(self._id_of(shown.source))
            if not entry or is_gone(entry.path):
                raise ValueError(f"{shown.source.path} is gone.")
            if not state_if_unchanged(entry):  # Edits follow the content, so that must be known.
                if entry.digest and self._log.is_corrected(entry.id):
                    raise ValueError(f"{shown.source.path} has changed since it was corrected.")
                note_content(self._journal, entry)
            return self._log.append(entry.id, shown.number, edit)


def _is_removal(edit: Edit) -> bool:
    """Tell whether `remove_class` made it. Nothing else both takes objects back and reopens a class."""
    return bool(edit.removed and edit.reopened and not edit.files)


def undo_and_redo(edits: Iterable[Edit]) -> tuple[int | None, int | None]:
    """Return the edits that an undo and a redo would each take back, given a folder's edits in order."""
    done, undone = dict[int, None](), dict[int, None]()
    for edit in edits:
        only = edit.undoes[0] if len(edit.undoes) == 1 else None
        if only in done:
            undone[edit.id] = done.pop(only)
        elif only in undone:
            done[edit.id] = undone.pop(only)
        else:
            undone.clear()
            if edit.undoes or _is_removal(edit):  # What came before may name a class that is gone.
                done.clear()
            else:
                done[edit.id] = None
    return next(reversed(done), None), next(reversed(undone), None)


def _checked(box: Sequence[float], shown: Record) -> list[float]:
    sides = [shown.width, shown.height] * 2
    inside = [float(min(max(n, 0), side)) for n, side in zip(box, sides, strict=False)]
    if len(box) != 4 or not (inside[0] < inside[2] and inside[1] < inside[3]):
        raise ValueError(f"A box is left, top, right and bottom in the picture's pixels, not {list(box)}.")
    return inside


def judged_frames(save_dir: AnyPath) -> list[Record]:
    """See `Project.judged_frames`."""
    if not (user_path(save_dir) / JOURNAL).is_file():
        raise ValueError(f"{user_path(save_dir)} is not a --save-dir of detect or search.")
    with Project(save_dir) as project:
        return project.judged_frames()


def latest_setup(save_dir: object) -> Setup | None:
    """Return what a folder was last labelled with, or None for anything that is no output folder."""
    if not isinstance(save_dir, str | os.PathLike) or not (user_path(save_dir) / JOURNAL).is_file():
        return None
    with Journal(user_path(save_dir), is_run=False) as journal:
        return next(reversed(journal.setups().values()), None)


def labelled_size(save_dir: object, model: AnyPath) -> Any:
    """Return the `imgsz` that a folder was last labelled at, if that was with this model."""
    provenance = setup.provenance if (setup := latest_setup(save_dir)) else {}
    is_same_model = "imgsz" in provenance and provenance["model"] == ModelIdentity(model).name
    return provenance["imgsz"] if is_same_model else None
