"""`Teacher` and `teach`: better embeddings for classes, from labelled pictures."""

import json
import math
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from cache_core import Budget
from yoloe_cache.detection.detector import Detector, check_is_detector
from yoloe_cache.detection.image_cache import ImageCache
from yoloe_cache.media.pictures import Picture, UnreadableImageError
from yoloe_cache.messages import quoted
from yoloe_cache.teaching import sampling
from yoloe_cache.teaching.evaluation import sized_vocabulary
from yoloe_cache.teaching.fitting import Matrix
from yoloe_cache.teaching.targets import ClassTargets
from yoloe_cache.teaching.taught import ORIGINAL, Lesson, Taught, TooFewExamplesError
from yoloe_cache.teaching.truth import Truth, pictures_of, read_truth
from yoloe_cache.teaching.validation import ClassFit
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.vocabulary.vocabulary import Vocabulary, unit_rows

MIN_TO_MERGE = 3  # With fewer objects, one row finds less than a class's several prompts do.
PROMPTS_AT_ONCE = 64  # That are scored on the whole sample, which bounds the memory.


def teach(
    detector: Detector,
    dataset: str | os.PathLike[str] | Sequence[Truth],
    classes: AnyClasses | None = None,
    *,
    split: str | None = None,
    template: str | None = None,
    **settings: Any,
) -> Taught:
    """Fit each class that has labels to them, so that `conf` is its right threshold.

    A class stays as it is if it has no labels, or if nothing beats it on held-out finished pictures. One that
    has a `conf` of its own, or several prompts and three objects, becomes one row, as stock needs.

    Args:
        detector: With `cache_images`, pictures that it has seen skip the network.
        dataset: A --save-dir with corrections, a YOLO data.yaml, a COCO file, or a YOLO, COCO or VOC folder.
        classes: As for `Detector.detect`. Give all that will be used together, because they compete.
        split: "train", "val", "test" or "all". By default "train", if the data set has one.
        template: Wraps each text, as in "a photo of a {}".
        settings: `imgsz`, `tile` and the other fields of `Settings` with which the classes will be used.
    """
    check_is_detector(detector)
    imgsz = detector.settings(**settings).imgsz
    original, settings["imgsz"] = sized_vocabulary(detector, classes, template, imgsz, dataset)
    with _caching_images(detector) as detector:
        teacher, name = Teacher(detector, original, **settings), None
        if isinstance(dataset, str | os.PathLike):
            name = Path(dataset).absolute().name  # The NPZ will be passed on, so it gets no folder's path.
            dataset = read_truth(
                dataset, teacher.original.names, split, read=detector.read, with_unjudged=True
            )
        teacher.update(dataset)
        if not teacher.labelled:
            raise TooFewExamplesError(
                f"Too few examples of {quoted(teacher.original.labels)}. Draw or judge at least one box."
            )
        teacher.fit_all()
    taught = teacher.taught(name)
    if several := _repeated(taught.prompt_names):
        warnings.warn(
            f"{quoted(several)}: too few labels to make one row of several prompts. Stock Ultralytics "
            "will number their further rows apart, after all the classes.",
            stacklevel=2,
        )
    return taught


class Teacher:
    """Keeps a sample of labelled pictures' anchors, so that a class can be fitted again after each edit.

    Call `update`, then `fit`, then `taught`, from one thread at a time. The arguments are those of `teach`.

    Attributes:
        original: The classes as they were given. Every fit starts from them.
        labelled: The classes that have enough labels to be fitted.
    """

    def __init__(self, detector: Detector, classes: AnyClasses | None = None, **settings: Any) -> None:
        self._detector, self._given, self._settings = detector, settings, detector.settings(**settings)
        if not 0 < self._settings.conf < 1 or self._settings.class_conf:
            raise ValueError(
                "teach fits every class to one conf, above 0 and below 1. Leave it at its default."
            )
        self.original = detector.vocabulary(classes, self._settings.template, self._settings.imgsz)
        if namesakes := _repeated(self.original.labels):
            raise ValueError(
                f"Several classes are named {quoted(namesakes)}, so labels can't tell them apart."
            )
        self._floor = _logit(self._settings.conf)
        self._pictures: dict[str, sampling.SampledPicture] = {}  # By all that is known of each.
        self._sample: sampling.Sample | None = None
        self._prompts = {label: _rows_of(self.original, label) for label in self.original.labels}
        self._rows: dict[str, Matrix] = {}  # That take the place of a class's prompts.
        self._lessons: dict[str, Lesson] = {}
        self._objects = Counter[str]()
        self._firing: dict[str, tuple[NDArray[np.intp], Matrix]] = {}  # Each class's anchors and logits.
        self.labelled: list[str] = []

    def start_from(self, taught: Taught) -> None:
        """Take over another teacher's fits of the classes that both have, until they are fitted again."""
        for label in taught.lessons.keys() & self.original.labels:
            self._lessons[label] = taught.lessons[label]
            if self._lessons[label].method != ORIGINAL:
                self._use(label, _rows_of(taught, label))

    def update(self, truths: Sequence[Truth]) -> None:
        """Take all that is known now. Only the pictures whose labels changed are read.

        Give the unjudged pictures too. They show what the text finds, and so what there is to lose.
        """
        wanted = {repr(truth): truth for truth in sampling.chosen_pictures(truths)}
        guides, pictures = [self.original, *([self._vocabulary()] if self._rows else [])], {}
        for key, truth in wanted.items():
            # A picture that was sampled as one of a few has more than its share when there are many.
            known = self._pictures.get(key)
            if known and len(known.anchors.boxes) <= 2 * sampling.quota(truth, len(wanted)):
                pictures[key] = known
        changed = [truth for key, truth in wanted.items() if key not in pictures]
        for truth, picture in self._read(changed):
            count = sampling.quota(truth, len(wanted))
            sampled = sampling.sample_picture(self._detector, truth, picture, count, guides, self._given)
            pictures[repr(truth)] = sampled
        self._pictures = {key: pictures[key] for key in wanted if key in pictures}
        self._sample, self._firing = None, {}
        if wanted:
            self._sample = sampling.Sample(
                [*self._pictures.values()], self._detector.model.backbone.projections
            )
        names = {box.name for truth in wanted.values() for box in (*truth.objects, *truth.rejected)}
        self._objects = Counter(box.name for truth in wanted.values() for box in truth.objects)
        self.labelled = [label for label in self.original.labels if label in names]
        for label in self._lessons.keys() - names:
            self.fit(label)

    def fit(self, label: str) -> Lesson | None:
        """Fit one class against the others as they stand. One that has no labels returns to its original."""
        if label not in self.original.labels:
            raise ValueError(f"{label!r} is not among the classes.")
        if label not in self.labelled:
            self._use(label, None)
            self._lessons.pop(label, None)
            return None
        class_fit, others = self._class_fit(label)
        row, self._lessons[label] = class_fit.best()
        self._use(label, None if row is None else np.vstack([row, others]))
        return self._lessons[label]

    def fit_all(self) -> None:
        """Fit every labelled class twice. The first fits show which anchors the sample has to hold."""
        for label in self.labelled:
            class_fit, others = self._class_fit(label)
            self._use(label, np.vstack([class_fit.draft(), others]))
        truths = [picture.truth for picture in self._pictures.values()]
        self._pictures = {}
        self.update(truths)
        for label in self.labelled:
            self.fit(label)

    def taught(self, dataset: str | None = None) -> Taught:
        """Return the classes as they stand, with a record of their teaching that names the `dataset`."""
        taught = self._vocabulary()
        truths = [picture.truth for picture in self._pictures.values() if picture.truth.is_judged]
        taught.lessons = dict(self._lessons)
        facts = sorted(repr(truth._replace(path="")) for truth in truths)
        imgsz, tile = self._settings.imgsz, self._settings.tile
        record = {
            "dataset": dataset,
            "digest": blake3(json.dumps(facts).encode()).hexdigest(16),
            "pictures": len(truths),
            "objects": sum(len(truth.objects) for truth in truths),
            "rejected": sum(len(truth.rejected) for truth in truths),
            "labels": [label for label in self.original.labels if label in self._rows],
            "conf": float(self._settings.conf),
            "imgsz": None if imgsz is None else np.asarray(imgsz).tolist(),
            "tile": tile and int(tile),
        }
        records = [*self.original.taught_from, *([record] if self._rows else [])]
        return taught.made_with(self._detector.model.head.fingerprint, records)

    def _read(self, truths: Sequence[Truth]) -> Iterator[tuple[Truth, Picture]]:
        yield from pictures_of([truth for truth in truths if truth.is_judged], self._detector.read)
        for truth in truths:
            if not truth.is_judged:
                with suppress(OSError, UnreadableImageError):  # Nobody's work is lost without it.
                    yield from pictures_of([truth], self._detector.read)

    def _use(self, label: str, rows: Matrix | None) -> None:
        self._firing.pop(label, None)
        self._rows.pop(label, None)
        if rows is not None:
            self._rows[label] = rows

    def _vocabulary(self) -> Taught:
        """Put the fitted rows in the place of their labels' prompts. A label's further prompts come last."""
        original, rows = self.original, self._prompts | self._rows
        further = [label for label, own in rows.items() for _ in own[1:]]
        embeddings = np.vstack([*(own[:1] for own in rows.values()), *(own[1:] for own in rows.values())])
        folded = {label for label, own in self._rows.items() if len(own) == 1}
        thresholds = {label: conf for label, conf in original.thresholds.items() if label not in folded}
        return Taught([*rows, *further], embeddings, True, original.ids.tolist(), thresholds)

    def _class_fit(self, label: str) -> tuple[ClassFit, Matrix]:
        """Return the fit of a class, and those of its prompts that stay beside the fitted row."""
        assert self._sample is not None
        number, prompts = self.original.labels.index(label), unit_rows(self._prompts[label])
        logits, pairs = self._sample.design.logits(prompts), self._sample.pairs
        is_fitted = np.ones(len(prompts), bool)
        if self._objects[label] < MIN_TO_MERGE:  # Only the prompt that is nearest to the labels learns.
            nearest = logits[:, pairs.anchors[pairs.ids == number]].sum(1).argmax()
            is_fitted = np.arange(len(prompts)) == nearest
        own_floor = _logit(self.original.thresholds.get(label, self._settings.conf))
        former = logits[is_fitted].max(0) - own_floor
        rivals, has_nms = self._rivals(label, self._sample), not self._detector.model.backbone.without_nms
        targets = ClassTargets(self._sample, label, number, former, rivals, self._settings, has_nms)
        start = unit_rows(prompts[is_fitted].mean(0, keepdims=True))
        if not is_fitted.all():  # The class keeps its `conf` for the others' sake.
            return ClassFit(targets, start, own_floor, must_change=False), prompts[~is_fitted]
        must_change = len(prompts) > 1 or label in self.original.thresholds
        return ClassFit(targets, start, self._floor, must_change), prompts[:0]

    def _rivals(self, label: str, sample: sampling.Sample) -> Matrix:
        """Return by how much the best of the other classes exceeds the threshold at each anchor."""
        current = self._vocabulary()
        stale = [
            n for n, name in enumerate(current.prompt_names) if name not in self._firing and name != label
        ]
        for start in range(0, len(stale), PROMPTS_AT_ONCE):
            prompts = stale[start : start + PROMPTS_AT_ONCE]
            block = sample.design.logits(unit_rows(current.embeddings[prompts])) - np.float32(self._floor)
            for prompt, logits in zip(prompts, block, strict=True):
                if (name := current.prompt_names[prompt]) in self._firing:  # From another of its prompts.
                    np.maximum.at(logits, *self._firing[name])
                self._firing[name] = np.flatnonzero(logits > 0), logits[logits > 0]
        best = np.zeros(len(sample.boxes), np.float32)
        for name, firing in self._firing.items():
            if name != label:
                np.maximum.at(best, *firing)
        return best


def _rows_of(classes: Vocabulary, label: str) -> Matrix:
    return classes.embeddings.compress(classes.label_of_prompt == classes.labels.index(label), 0)


def _logit(score: float) -> float:
    score = min(max(score, 1e-6), 1 - 1e-6)
    return math.log(score / (1 - score))


@contextmanager
def _caching_images(detector: Detector) -> Iterator[Detector]:
    """Lend a detector that has no image cache a temporary one, because each picture is read twice."""
    if detector.image_cache is not None:
        yield detector
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cache = ImageCache(folder, Budget(0, None))
        try:
            yield detector.with_image_cache(cache)
        finally:
            cache.flush()


def _repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
