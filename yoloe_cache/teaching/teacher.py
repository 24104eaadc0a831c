"""`teach`: better embeddings for classes, from labelled pictures."""

import json
import os
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from cache_core import Budget
from yoloe_cache.detection.detector import Detector, check_is_detector
from yoloe_cache.detection.image_cache import ImageCache
from yoloe_cache.detection.settings import Settings
from yoloe_cache.messages import quoted
from yoloe_cache.teaching.course import Course
from yoloe_cache.teaching.evaluation import sized_vocabulary
from yoloe_cache.teaching.folds import limited
from yoloe_cache.teaching.taught import ORIGINAL, Lesson, Taught, TooFewExamplesError
from yoloe_cache.teaching.truth import Truth, read_truth
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.vocabulary.vocabulary import Vocabulary

MIN_OBJECTS = 3
MIN_GROUPS = 2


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

    A class stays as it is if it has too few labels, or if nothing beats it on held-out pictures. One that
    has several prompts or a `conf` of its own always becomes one row, which is all that stock can use.

    Args:
        detector: With `cache_images`, pictures that it has seen skip the network.
        dataset: A --save-dir with corrections, a YOLO data.yaml, a COCO file or a VOC folder.
        classes: As for `Detector.detect`. Give all that will be used together, because they compete.
        split: "train", "val", "test" or "all". By default "train", if the data set has one.
        template: Wraps each text, as in "a photo of a {}".
        settings: `imgsz`, `tile` and the other fields of `Settings` with which the classes will be used.
    """
    check_is_detector(detector)
    chosen = detector.settings(**settings)
    if not 0 < chosen.conf < 1 or chosen.class_conf:
        raise ValueError("teach fits every class to one conf, above 0 and below 1. Leave it at its default.")
    original, settings["imgsz"] = sized_vocabulary(detector, classes, template, chosen.imgsz, dataset)
    chosen = detector.settings(**settings)
    if namesakes := _repeated(original.labels):
        raise ValueError(f"Several classes are named {quoted(namesakes)}, so labels can't tell them apart.")
    with _caching_images(detector) as detector:
        if isinstance(dataset, str | os.PathLike):
            truths = limited(read_truth(dataset, original.names, split, read=detector.read))
        else:
            truths = limited(dataset)
        course = Course(detector, truths, original, _teachable(truths, original.labels), settings)
        result, lessons = _keep_gains(course, {*_repeated(original.prompt_names), *original.thresholds})
    if several := _repeated(result.prompt_names):
        warnings.warn(
            f"{quoted(several)}: too few labels to make one row of several prompts. Stock Ultralytics "
            "will number their further rows apart, after all the classes.",
            stacklevel=2,
        )
    taught = Taught(result.prompt_names, result.embeddings, True, result.ids.tolist(), result.thresholds)
    taught.lessons = lessons
    changed = [label for label, lesson in lessons.items() if lesson.method != ORIGINAL]
    records = [_record(dataset, truths, changed, chosen)] if changed else []
    return taught.made_with(detector.model.head.fingerprint, [*original.taught_from, *records])


def _keep_gains(course: Course, must_change: Collection[str]) -> tuple[Vocabulary, dict[str, Lesson]]:
    """Drop the candidates that don't beat their originals. That changes the others' rivals, so look again."""
    before, chosen = course.check({}), course.candidates()
    while True:
        after = course.check(chosen) if chosen else before
        winners = {
            label: one
            for label, one in chosen.items()
            if label in must_change or after[label].f1 > before[label].f1
        }
        if len(winners) == len(chosen):
            break
        chosen = winners
    methods = {label: chosen[label].method if label in chosen else ORIGINAL for label in before}
    lessons = {
        name: Lesson(methods[name], before[name], after[name], course.proposed[name]) for name in before
    }
    return course.vocabulary(chosen), lessons


def _teachable(truths: Sequence[Truth], labels: Sequence[str]) -> list[str]:
    """Return the labels that have enough examples, and warn of those that have some but too few."""
    groups, rejected = defaultdict(list), {one.name for truth in truths for one in truth.rejected}
    for truth in truths:
        for one in truth.objects:
            groups[one.name].append(truth.group)
    enough = [n for n in labels if len(groups[n]) >= MIN_OBJECTS and len(set(groups[n])) >= MIN_GROUPS]
    short = [name for name in labels if name not in enough and (groups[name] or name in rejected)]
    counts = [f"{name!r} has {len(groups[name])} in {len(set(groups[name]))}" for name in short or labels]
    message = (
        f"Too few examples: a class needs {MIN_OBJECTS} labelled or accepted objects in {MIN_GROUPS} "
        f"pictures or videos, and {', '.join(counts[:5])}{', among others' * (len(counts) > 5)}. Label more."
    )
    if not enough:
        raise TooFewExamplesError(message)
    if short:
        warnings.warn(message, stacklevel=3)
    return enough


@contextmanager
def _caching_images(detector: Detector) -> Iterator[Detector]:
    """Lend a detector that has no image cache a temporary one, because each picture is read four times."""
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


def _record(
    dataset: object, truths: Sequence[Truth], labels: list[str], settings: Settings
) -> dict[str, Any]:
    """Describe the teaching for the NPZ. The file will be passed on, so it gets no folder's path."""
    facts = sorted(repr(one._replace(path="")) for one in truths)
    return {
        "dataset": Path(dataset).absolute().name if isinstance(dataset, str | os.PathLike) else None,
        "digest": blake3(json.dumps(facts).encode()).hexdigest(16),
        "pictures": len(truths),
        "objects": sum(len(one.objects) for one in truths),
        "rejected": sum(len(one.rejected) for one in truths),
        "labels": labels,
        "conf": float(settings.conf),
        "imgsz": None if settings.imgsz is None else np.asarray(settings.imgsz).tolist(),
        "tile": settings.tile and int(settings.tile),
    }
