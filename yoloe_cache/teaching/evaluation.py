"""`evaluate`: score classes on labelled pictures."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cache_core import Budget
from cache_core.files import replacing, user_path
from cache_core.installs import needing_extra
from yoloe_cache import bundled
from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.detector import Detector, check_is_detector
from yoloe_cache.detection.image_cache import ImageCache
from yoloe_cache.detection.settings import Settings, TooManyObjectsWarning
from yoloe_cache.labelling.labelled import rows_of
from yoloe_cache.labelling.project import labelled_size
from yoloe_cache.labelling.records import Detection
from yoloe_cache.labelling.writers.mistakes import Compared, write_mistakes
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.media.frames import Frame
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source, common_root, name_under
from yoloe_cache.teaching import matching
from yoloe_cache.teaching.scores import ClassScores, Scores
from yoloe_cache.teaching.truth import Truth, pictures_of, read_truth
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.vocabulary.vocabulary import Vocabulary

LOWEST_CONF = 0.001  # AP needs the weak detections too. Ultralytics' `val` goes as low.

File = str | os.PathLike[str]

CURVE_SUFFIXES = (".png", ".svg", ".pdf")
MAX_NAMED_CURVES = 10  # As many as there are colours. Classes with fewer objects than these are grey.


def evaluate(
    detector: Detector,
    dataset: File | Iterable[Truth],
    classes: AnyClasses | None = None,
    *,
    split: str | None = None,
    curves: File | None = None,
    mistakes: File | None = None,
    cache_images: bool = True,
    progress: Callable[[int, int], None] | None = None,
    **settings: Any,
) -> Scores:
    """Score each class on labelled pictures, with all the classes competing as they do in `detect`.

    Args:
        dataset: A --save-dir with corrections, a YOLO data.yaml, a COCO file or a Pascal VOC folder.
        classes: As for `Detector.detect`. They are paired with the data set's by name.
        split: "train", "val", "test" or "all". By default "val" if there is one, and otherwise all.
        curves: A .png, .svg or .pdf file for the precision-recall curves.
        mistakes: A folder for a review page of what was right, wrong and missed.
        cache_images: Use the image cache even if the detector has none, so that another try is quick.
        progress: Gets the number of pictures done, and that of all.
        settings: `conf`, `imgsz`, `tile` and the others of `Detector.detect`.
    """
    check_is_detector(detector)
    chosen = detector.settings(**settings)
    if curves is not None:
        check_can_draw(user_path(curves))
    vocabulary, size = sized_vocabulary(detector, classes, chosen.template, chosen.imgsz, dataset)
    chosen = replace(chosen, imgsz=size)
    chosen.rules(vocabulary)  # It refuses a threshold for an unknown class.
    if cache_images and detector.image_cache is None:
        cache = ImageCache(detector.identity.location, Budget(0, None))
        detector = detector.with_image_cache(cache)
    if isinstance(dataset, str | os.PathLike):
        if mistakes is not None and user_path(mistakes).resolve() == user_path(dataset).resolve():
            raise ValueError("The mistakes can't go in the data set's own folder. Choose another.")
        dataset = read_truth(dataset, vocabulary.names, split, default_split="val", read=detector.read)
    truths = list(dataset)
    tally = _Tally(detector, vocabulary, replace(chosen, template=None, masks=False))
    compared = tally.compare_all(truths, progress)
    if mistakes is None:
        for _ in compared:
            pass
    else:
        provenance = {"model": detector.identity.name, "conf": chosen.conf, "class_conf": tally.own_conf}
        write_mistakes(user_path(mistakes), vocabulary.names, compared, provenance)
    if detector.image_cache:  # It writes behind, and the next try may be another detector's.
        detector.image_cache.flush()
    with_recall = {box.name for truth in truths for box in truth.objects}
    whole = sum(truth.is_complete and all(map(truth.is_complete_for, with_recall)) for truth in truths)
    scores = Scores(tally.scores(), len(truths), len(truths) - whole)
    if curves is not None:
        draw_curves(scores, user_path(curves))
    return scores


def sized_vocabulary(
    detector: Detector, classes: AnyClasses | None, template: str | None, imgsz: Any, dataset: object
) -> tuple[Vocabulary, Any]:
    """Return the classes and `imgsz`. By default it is what they were taught at, or `dataset` labelled at."""
    name = detector.identity.name
    model = name if name == bundled.MODEL_NAME else detector.identity.path
    size = labelled_size(dataset, model) if imgsz is None else imgsz
    vocabulary = detector.vocabulary(classes, template, size)
    if imgsz is None and vocabulary.taught_from:
        size = vocabulary.taught_from[-1].get("imgsz")
    return vocabulary, size


class _Tally:
    """Gathers each class's matches, a picture at a time. It keeps no pixels."""

    def __init__(self, detector: Detector, vocabulary: Vocabulary, settings: Settings) -> None:
        self._detector, self._vocabulary, self._settings = detector, vocabulary, settings
        self.own_conf = {**vocabulary.thresholds, **(settings.class_conf or {})}
        self._floor = min(LOWEST_CONF, settings.conf, *self.own_conf.values())
        self._lenient = replace(
            settings, conf=self._floor, class_conf=dict.fromkeys(self.own_conf, self._floor)
        )
        self._all = defaultdict[str, list[matching.Matches]](list)
        self._reported = defaultdict[str, list[matching.Matches]](list)
        self._proposed = Counter[str]()

    def compare_all(
        self, truths: Sequence[Truth], progress: Callable[[int, int], None] | None
    ) -> Iterator[Compared]:
        root = common_root(str(Path(truth.path).absolute().parent) for truth in truths)
        for done, (truth, picture) in enumerate(pictures_of(truths, self._detector.read), 1):
            name = name_under(root, str(Path(truth.path).absolute())).replace("../", "__/")
            yield self._compare(truth, Frame(Source(truth.path, name, name), picture, truth.frame))
            if progress:
                progress(done, len(truths))

    def scores(self) -> dict[str, ClassScores]:
        return {
            name: ClassScores.of(
                self._all[name],
                matching.counts(self._reported[name]),
                self.own_conf.get(name, self._settings.conf),
                self._floor,
                self._proposed[name],
            )
            for name in self._vocabulary.labels
        }

    def _compare(self, truth: Truth, frame: Frame) -> Compared:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TooManyObjectsWarning)  # At so low a threshold, that is usual.
            everything = self._detect(frame.picture, self._lenient)
        for name, _, matches in _matches(everything, truth):
            self._all[name].append(matches)
        compared = Compared(frame, [], [], [])
        for name, found, matches in _matches(self._reported_of(everything, frame.picture), truth):
            self._reported[name].append(matches)
            outcomes = list(zip(rows_of(found), matches.outcomes[0], strict=True))
            compared.right.extend(detection for detection, outcome in outcomes if outcome == matching.RIGHT)
            compared.wrong.extend(detection for detection, outcome in outcomes if outcome == matching.WRONG)
            objects = (box for box in truth.objects if box.name == name)
            compared.missed.extend(box for n, box in enumerate(objects) if n not in matches.partners)
        self._proposed.update(self._names_with_a_box(truth.objects, frame.picture))
        return compared

    def _detect(self, picture: Picture, settings: Settings) -> Detections:
        return self._detector.detect(picture, self._vocabulary, **vars(settings))

    def _reported_of(self, everything: Detections, picture: Picture) -> Detections:
        """Return what `detect` reports at the user's own thresholds."""
        if self._settings.tile or everything.is_truncated:  # Weak boxes may then have changed the others.
            return self._detect(picture, self._settings)
        conf = [self.own_conf.get(name, self._settings.conf) for name in everything.names]
        return everything[everything.scores > np.array(conf, np.float32)]

    def _names_with_a_box(self, objects: Sequence[Detection], picture: Picture) -> Iterator[str]:
        """Yield the name of each object that some anchor's box fits, whatever its score."""
        left = list(objects)
        for view in self._detector.features(picture, **vars(self._settings)) if left else ():
            fits = [overlaps(missed.box, view.boxes).max(initial=0) >= matching.MIN_IOU for missed in left]
            yield from (missed.name for missed, has_box in zip(left, fits, strict=True) if has_box)
            left = [missed for missed, has_box in zip(left, fits, strict=True) if not has_box]


def _matches(found: Detections, truth: Truth) -> Iterator[tuple[str, Detections, matching.Matches]]:
    """Yield each class that was found or labelled, with its detections, best first, and their matches."""
    found = found[np.argsort(-found.scores, kind="stable")]
    for name in dict.fromkeys([*found.names, *(box.name for box in truth.objects)]):
        yield name, found[found.names == name], matching.match_class(found, truth, name)


def check_can_draw(file: Path) -> None:
    if file.suffix.lower() not in CURVE_SUFFIXES:
        raise ValueError(f"Curves are saved as {', '.join(CURVE_SUFFIXES)}, not as {file.name!r}.")
    with needing_extra("plots", "Drawing curves"):
        import matplotlib  # noqa: F401


def draw_curves(scores: Scores, file: Path) -> None:
    """Draw each class's curve, with a dot where its `conf` puts it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), dpi=150, layout="constrained")
    axes = figure.add_subplot(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.set_title(f"{scores.pictures:,} pictures, IoU 0.5. Dots mark the thresholds in use.")
    axes.grid(alpha=0.3)
    names = sorted((name for name in scores if scores[name].objects), key=lambda name: -scores[name].objects)
    for name in names[MAX_NAMED_CURVES:]:
        axes.plot(matching.RECALL_STEPS, scores[name].curve, color="0.8", linewidth=0.7)
    lines, labels = [], []
    for name in names[:MAX_NAMED_CURVES]:
        score = scores[name]
        lines += axes.plot(matching.RECALL_STEPS, score.curve)
        labels.append(f"{name[:40]} (AP50 {score.ap50:.2f})")
        axes.plot(score.recall, score.precision, "o", color=lines[-1].get_color(), clip_on=False)
    for text in figure.legend(lines, labels, loc="outside right upper").get_texts():
        text.set_parse_math(False)  # A name may have dollar signs.
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as draft:
        figure.savefig(draft, format=file.suffix[1:].lower())
