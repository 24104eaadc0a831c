"""A folder that is being labelled. It joins the journal, the classes, the teacher and the scanner."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cache_core import make_key
from cache_core.console import printable
from yoloe_cache.detection.detections import Detections
from yoloe_cache.labelling.edits import Edit, resolve
from yoloe_cache.labelling.formats import FORMATS, checked_formats
from yoloe_cache.labelling.labelled import record_of
from yoloe_cache.labelling.model import Setup
from yoloe_cache.labelling.project import Project, undo_and_redo
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.run import Report, label
from yoloe_cache.media.sources import absolute
from yoloe_cache.server.classes import CheckedClasses, Class, ClassFile, next_id
from yoloe_cache.server.detection import FollowedFile
from yoloe_cache.server.engine import Engine
from yoloe_cache.server.scanning import Photo, Query, Scanner
from yoloe_cache.teaching.taught import ORIGINAL, Lesson, Taught
from yoloe_cache.teaching.teacher import Teacher
from yoloe_cache.teaching.truth import Truth, judged_truth, unjudged_truths
from yoloe_cache.vocabulary.prompts import Classes
from yoloe_cache.vocabulary.vocabulary import Vocabulary

NEAR_MISS = 0.1  # The share of `conf` down to which finds are kept.
WATCH_SECONDS = 1  # Between looks for other processes' edits.


class Export(threading.Thread):
    """Calls `label` with the formats and a `progress`. `status` is what the page shows of it."""

    def __init__(
        self,
        label: Callable[..., Report],
        formats: Sequence[str],
        folder: Path,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__()
        self._label, self._formats, self._folder = label, checked_formats(formats), folder
        self._is_cancelled, self._on_change = False, on_change
        self.status: dict[str, Any] = {"running": True, "done": 0, "total": 0, "error": None, "files": []}
        self._tell(folder=printable(str(folder.absolute())))

    def run(self) -> None:
        try:
            skipped = self._label(formats=self._formats, progress=self._progress).skipped
            roots = (root for name in self._formats for root in FORMATS[name].output_roots)
            self._tell(files=[root for root in roots if (self._folder / root).exists()])
            for path, cause in islice(skipped.items(), 1):
                self._tell(
                    error=printable(f"Written without {len(skipped):,} files, such as {path}: {cause}.")
                )
        except Exception as error:  # Only the page is there to be told.
            self._tell(error=printable(str(error)))
        self._tell(running=False)

    def cancel(self) -> None:
        self._is_cancelled = True
        self.join()

    def _progress(self, done: int, total: int) -> None:
        if self._is_cancelled:
            raise InterruptedError("The server was stopped.")
        self._tell(done=done, total=total)

    def _tell(self, **news: object) -> None:
        self.status = self.status | news
        self._on_change()


class Session:
    """Any thread may call it. Hold `lock` to read several attributes that belong together.

    Attributes:
        version: Grows with every change that a page might show.
        taught: The classes as taught so far, or None while there are none.
        thresholds: Each class's `conf` as it is in force.
    """

    def __init__(
        self, engine: Engine, given: Sequence[str], save_dir: Path, exclude: Sequence[str] = ()
    ) -> None:
        self.engine, self.given, self.save_dir, self._exclude = engine, given, save_dir, exclude
        self.lock, self.version = threading.Condition(), 0
        self.taught: Taught | None = None
        self.thresholds: dict[str, float] = {}
        self.export: Export | None = None
        self.problem: str | None = None
        self.is_teaching = self._is_closed = False
        self._settings = {name: value for name, value in engine.settings.items() if name != "class_conf"}
        self._followed = None
        if isinstance(engine.given, Path):
            self._followed = FollowedFile(engine.given, lambda _: ClassFile(engine, save_dir))
        self._file = self._followed.current() if self._followed else ClassFile(engine, save_dir)
        if (saved := self._file.embeddings) and saved.taught_from:  # As `detect` does.
            self._settings.setdefault("imgsz", saved.taught_from[-1].get("imgsz"))
        self.conf = engine.detector.settings(**self._settings).conf
        self._history: list[tuple[Photo, Edit]] = []
        self._last_edit, self._uncounted, self._counts = 0, set[Photo](), Counter[tuple[str, str]]()
        self.truths: dict[str, Truth] = {}  # By absolute path.
        self._fitted_to: dict[str, object] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._project = stack.enter_context(Project(self.save_dir))
            sources = self._project.register(self.given, exclude=self._exclude)
            stills = {absolute(source.path): source for source in sources if not source.is_video}
            if not stills:
                raise ValueError(
                    "The page labels photos, and these sources have none. For videos, use detect."
                )
            self.by_path = {
                path: Photo(make_key(ascii(path))[:16], source) for path, source in stills.items()
            }
            self.photos = {photo.id: photo for photo in self.by_path.values()}
            used = (
                box.name
                for frame in self._project.judged_frames(reads_files=False)
                for box in frame.detections
            )
            classes = self._file.load(dict.fromkeys(used))
            self.scanner = Scanner(self.engine, [*self.photos.values()], self._note_change)
            stack.callback(self.scanner.close)
            with self.lock:
                self._use(classes)
                self._catch_up()
            self._teaching = threading.Thread(target=self._teach)
            self._teaching.start()
            self._closing = stack.pop_all()
        self.engine.own = self.own_classes
        return self

    def __exit__(self, *error: object) -> None:
        with self._closing:
            with self.lock:
                self._is_closed = True
                self.lock.notify_all()
            self._teaching.join()
            if self.export:
                self.export.cancel()

    def own_classes(self) -> tuple[Vocabulary, dict[str, Any]]:
        """Return the classes as taught so far, with the settings under which they give the page's boxes."""
        with self.lock:
            if not self.taught:
                raise ValueError("There are no classes yet. Add one on the page.")
            own = {name: conf for name, conf in self.thresholds.items() if conf != self.conf}
            return self.taught, self._settings | {"class_conf": own}

    def lesson(self, name: str) -> Lesson | None:
        return self.taught.lessons.get(name) if self.taught else None

    def is_taught(self, name: str) -> bool:
        return bool((lesson := self.lesson(name)) and lesson.method != ORIGINAL)

    def labels(self, photo: Photo) -> Record:
        """Return what `detect` would write for a photo, as far as it has been scanned."""
        if (scan := photo.scan) and not scan.error:
            found = scan.found
            is_cut = found.is_truncated and found.scores[-1] > min(self.thresholds.values(), default=1)
            prediction = record_of(photo.source, None, None, found[self._passes(found)])
            prediction = prediction._replace(is_truncated=bool(is_cut))
        else:
            size = photo.edits[-1].size if photo.edits else (0, 0)
            prediction = Record(photo.source, None, None, *size, [])
        return resolve(prediction, photo.edits, self.setup)

    def counts(self) -> Counter[tuple[str, str]]:
        """Bring each photo's `counts` and `is_finished` up to date, and return the folder's counts."""
        with self.lock:
            while self._uncounted:
                photo = self._uncounted.pop()
                self._counts.subtract(photo.counts)
                if photo.edits:
                    labels = self.labels(photo)
                    photo.counts = Counter((box.name, state) for box, state in states(labels))
                    photo.is_finished = labels.is_corrected
                elif photo.scan:
                    names = photo.scan.found.names[self._passes(photo.scan.found)]
                    photo.counts = Counter((name, "suggested") for name in names)
                self._counts.update(photo.counts)
            return self._counts

    def edit(self, photo: Photo, seen: list[Detection], action: Callable[[Project, Record], int]) -> int:
        """Do one of `Project`'s actions on the boxes that a person saw. It is on disk when this returns."""
        height, width = self.engine.detector.read(photo.source.path).shape
        for left, top, right, bottom in (box.box for box in seen):
            if not (0 <= left <= right <= width + 1 and 0 <= top <= bottom <= height + 1):
                raise ValueError(f"The box {[left, top, right, bottom]} is not inside the picture.")
        with self.lock:
            edit_id = action(self._project, Record(photo.source, None, None, width, height, seen))
            self._catch_up()
        return edit_id

    def undo(self, redo: bool) -> tuple[Photo, int]:
        """Undo the folder's last edit, or else the last undo."""
        with self.lock:
            self._catch_up()
            if not (edit_id := self.undoable[redo]):
                raise ValueError(f"There is nothing to {'redo' if redo else 'undo'}.")
            photo = next(photo for photo, edit in reversed(self._history) if edit.id == edit_id)
            return photo, self.edit(photo, [], lambda project, shown: project.undo(shown, edit_id))

    def named(self, name: str) -> Class:
        if name not in self.classes.by_name:
            raise ValueError(f"There is no class {name!r}.")
        return self.classes.by_name[name]

    def add_class(self, name: str, prompts: list[str]) -> None:
        with self.lock, self.engine.urgent():
            listed = self.classes.by_name.values()
            classes = self._file.checked([*listed, Class(name, next_id(listed), prompts)])
            self._project.restore_class(name)
            self._save(classes)

    def change_class(
        self, name: str, rename: str | None, prompts: list[str] | None, conf: float | None
    ) -> None:
        with self.lock, self.engine.urgent():
            old = self.named(name)
            new = replace(old, name=name if rename is None else rename)
            if prompts is not None:  # The page shows only texts, so a class file's example boxes stay.
                new = replace(new, prompts=[*prompts, *(p for p in old.prompts if not isinstance(p, str))])
            if conf is not None:
                new = replace(new, taught_conf=conf) if self.lesson(name) else replace(new, conf=conf)
            classes = self._file.checked(
                new if entry is old else entry for entry in self.classes.by_name.values()
            )
            if new.name != name:
                self._project.rename_class(name, new.name)
            self._save(classes)

    def remove_class(self, name: str) -> None:
        with self.lock:
            old = self.named(name)
            others = (entry for entry in self.classes.by_name.values() if entry is not old)
            classes = self._file.checked(
                replace(entry, id=entry.id - (entry.id > old.id)) for entry in others
            )
            self._project.remove_class(name)
            self._save(classes)

    def settled(self) -> tuple[Vocabulary, dict[str, Any]]:
        """Return `own_classes` once they have learnt from every edit."""
        with self.lock:
            self._catch_up()
            self.lock.wait_for(lambda: self._is_closed or not self.is_teaching)
            return self.own_classes()

    def start_export(self, formats: Sequence[str], only_finished: bool) -> None:
        with self.lock:
            self.own_classes()
            if self.export and self.export.status["running"]:
                raise ValueError("An export is under way. Wait for it.")
            label_all = partial(self._label, only_reviewed=only_finished)
            self.export = Export(label_all, formats, self.save_dir, self._note_change)
            self.export.start()

    def _label(self, **options: Any) -> Report:
        with self.lock:
            vocabulary, settings = self.settled()
            classes: Classes | Vocabulary = vocabulary
            if not (self._file.embeddings or any(map(self.is_taught, vocabulary.labels))):
                # Given as prompts, they are named in the outputs' provenance.
                classes, options["template"] = self.classes.classes, self.engine.template
        options |= settings | {"save_dir": self.save_dir, "exclude": self._exclude, "resume": True}
        with self.engine.urgent():
            return label(self.engine.detector, self.given, classes, **options)

    def _note_change(self, photo: Photo | None = None) -> None:
        if photo:
            self._uncounted.add(photo)
        self.version += 1

    def _passes(self, found: Detections) -> NDArray[np.bool_]:
        return found.scores > np.array([self.thresholds.get(name, 1) for name in found.names], np.float32)

    def _catch_up(self) -> None:
        """Take in the journal's new edits, whoever made them."""
        if not (new := self._project.history(self._last_edit)):
            return
        for path, frame, edit in new:
            if frame is None and (photo := self.by_path.get(path)):
                photo.edits.append(edit)
                self._history.append((photo, edit))
                self._uncounted.add(photo)
        self._last_edit = new[-1][2].id
        self._outdate()

    @property
    def undoable(self) -> tuple[int | None, int | None]:
        """The ids of the edits that an undo and a redo would take back."""
        return undo_and_redo(edit for _, edit in self._history)

    def _follow_class_file(self) -> None:
        if self._followed and (file := self._followed.current()) is not self._file:
            self._file, self._fitted_to = file, {}
            try:
                self._use(file.load())
            except (ValueError, OSError) as error:
                warnings.warn(f"The former classes stay in use. {error}", stacklevel=1)

    def _save(self, classes: CheckedClasses) -> None:
        self._file.save(classes)
        self._use(classes)
        self._catch_up()

    def _use(self, classes: CheckedClasses) -> None:
        vocabulary = classes.vocabulary
        self._teacher = Teacher(self.engine.detector, vocabulary, **self._settings) if vocabulary else None
        if self._teacher and self.taught:
            self._teacher.start_from(self.taught)
        self.classes = classes
        self._fitted_to = {name: facts for name, facts in self._fitted_to.items() if name in classes.by_name}
        self.setup = Setup({entry.id: name for name, entry in classes.by_name.items()}, False, {})
        self._publish()
        self._outdate()

    def _outdate(self) -> None:
        self.is_teaching = self._is_outdated = True
        self.version += 1
        self.lock.notify_all()

    def _publish(self) -> None:
        """Put the teacher's classes in force."""
        self.taught = self._teacher.taught(self.save_dir.absolute().name) if self._teacher else None
        listed = self.classes.by_name.items()
        own = {name: entry.taught_conf if self.lesson(name) else entry.conf for name, entry in listed}
        former = self.thresholds
        self.thresholds = {name: self.conf if conf is None else conf for name, conf in own.items()}
        settings = {name: value for name, value in self._settings.items() if name != "conf"}
        if "tile" in settings:  # Where tiles are merged, a near miss could change another box.
            settings["class_conf"] = self.thresholds
        untaught, lowest = self.classes.vocabulary, min(self.thresholds.values(), default=1)
        taught = self.taught if any(map(self.is_taught, own)) else untaught
        self.scanner.ask(Query(taught, untaught, settings, lowest, min(NEAR_MISS * self.conf, lowest)))
        has_moved = not former.items() <= self.thresholds.items()
        self._uncounted.update(photo for photo in self.photos.values() if has_moved or photo.edits)
        self.version += 1

    def _teach(self) -> None:
        """Fit after each change. Edits that come meanwhile are learnt together in the next round."""
        for turn in count():
            with self.lock:
                self.lock.wait_for(lambda: self._is_closed or self._is_outdated, WATCH_SECONDS)
                if self._is_closed:
                    return
                self._follow_class_file()
                self._catch_up()
                if not self._is_outdated:
                    continue
                teacher, classes, self._is_outdated = self._teacher, self.classes.classes, False
            try:
                with self.engine.urgent():
                    fitted_to, problem = self._fit(teacher, classes, not turn) if teacher else {}, None
            except Exception as error:  # Labelling goes on with the classes as they were.
                fitted_to, problem = {}, f"Teaching failed: {error}"
            with self.lock:
                if teacher is self._teacher:
                    self._fitted_to, self.problem = fitted_to, problem
                    self._publish()
                self.is_teaching = self._is_outdated
                self.lock.notify_all()

    def _fit(self, teacher: Teacher, classes: Classes, is_start: bool) -> dict[str, object]:
        """Fit the classes whose labels or rivals have changed, and return what each now rests on."""
        truths = [judged_truth(frame) for frame in self._project.judged_frames(reads_files=False)]
        self.truths = {truth.path: truth for truth in truths if truth.frame is None}
        unjudged = unjudged_truths(self._project, truths) if truths else []
        if not is_start:  # A person is waiting, so the network isn't run for photos that only give context.
            scanned = {path for path, photo in self.by_path.items() if photo.scan}
            unjudged = [truth for truth in unjudged if truth.path in scanned]
        teacher.update(truths + unjudged)
        facts: dict[str, object] = {
            name: (classes.prompts, classes.thresholds.get(name), [*_said_of(name, truths)])
            for name in teacher.labelled
        }
        if facts and not self._fitted_to:  # So that after a start, the classes are those that `teach` gives.
            teacher.fit_all()
        else:
            for name in (name for name in facts if facts[name] != self._fitted_to.get(name)):
                teacher.fit(name)
        return facts


def states(labels: Record) -> list[tuple[Detection, str]]:
    shown = [(box, "accepted" if labels.is_persons(box) else "suggested") for box in labels.detections]
    return [*shown, *((box, "rejected") for box in labels.rejected)]


def _said_of(name: str, truths: Iterable[Truth]) -> Iterator[object]:
    for truth in truths:
        boxes = [[box for box in kind if box.name == name] for kind in (truth.objects, truth.rejected)]
        if any(boxes) or truth.is_complete_for(name):
            yield truth.path, boxes, truth.is_complete_for(name)
