"""`label`: from the sources that were named, through the detector, to the output folder and a report."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from cache_core.files import user_path
from yoloe_cache.detection.detector import Detector, check_is_detector
from yoloe_cache.detection.settings import Settings
from yoloe_cache.labelling.apply import Job
from yoloe_cache.labelling.detectors import AnyDetector, LazyDetector
from yoloe_cache.labelling.formats import checked_formats
from yoloe_cache.labelling.journal import Journal
from yoloe_cache.labelling.labelled import Labelled, Outcome
from yoloe_cache.labelling.labeller import Labeller, Lookups
from yoloe_cache.labelling.model import Setup
from yoloe_cache.labelling.plan import Wish
from yoloe_cache.labelling.project import labelled_size
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.remote import label_on_cluster
from yoloe_cache.labelling.request import Request
from yoloe_cache.media.frames import Fault, count_frames
from yoloe_cache.media.kinds import Clip
from yoloe_cache.media.sources import Source, search
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.weights import hub

AnyPath = str | os.PathLike[str]
SETTINGS = "conf", "class_conf", "iou", "max_det", "tile", "overlap", "imgsz", "agnostic_nms"
# A CPU is done with this many photos of that size before torch has started on a GPU, which takes 3 seconds.
FEW_PHOTOS, FEW_PHOTOS_FOR_OWL, USUAL_SIDE = 16, 2, 640


class ArgumentError(ValueError):
    """Arguments don't fit together. Their names are in backticks, so that a command can give its options'."""


@dataclass
class Report:
    """What a call to `label` did."""

    frames: int = 0  # The images and the videos' frames that were labelled.
    already_done: int = 0  # The sources that `resume` left alone.
    corrected: int = 0  # The frames in the folder that have a person's labels.
    reviewed: int = 0  # Those of them that a person finished, for all the classes.
    unreviewed: int = 0  # All its other frames.
    removed: int = 0  # The sources that were gone, and whose outputs were deleted.
    skipped: dict[str, str] = field(default_factory=dict)  # The cause for each path.
    class_lookups: Lookups | None = None  # None if the model was not needed.
    image_lookups: tuple[int, int] | None = None  # The image cache's hits and misses in this process.


def label(
    detector: Detector | LazyDetector,
    sources: AnyPath | Iterable[AnyPath],
    classes: AnyClasses | None = None,
    *,
    save_dir: AnyPath | None = None,
    formats: Iterable[str] = (),
    split: float | None = None,
    root: AnyPath | None = None,
    resume: bool = False,
    overwrite_edits: bool = False,
    only_reviewed: bool = False,
    exclude: Sequence[str] = (),
    template: str | None = None,
    stride: int = 1,
    start: float = 0.0,
    end: float | None = None,
    track: bool = False,
    ray: str | None = None,
    on_frame: Callable[[Record], object] | None = None,
    on_skip: Callable[[str, str], object] | None = None,
    progress: Callable[[int, int], object] | None = None,
    **settings: Any,
) -> Report:
    """Find the classes in images and videos, and save a data set. Arguments are `yoloe-cache detect`'s.

    Args:
        detector: A `LazyDetector` is loaded only if there is work for it.
        sources: Images, videos, folders, globs or lists of them.
        classes: As for `Detector.detect`, or the path of a class file.
        on_frame: Gets each frame's `Record`, once its files are written.
        on_skip: Gets the path and the cause for each source that is skipped.
        progress: Gets the number of frames that are done, and an estimate of all.
        settings: `conf`, `class_conf`, `iou`, `max_det`, `tile`, `overlap`, `imgsz` and `agnostic_nms`.
    """
    saving = {"formats": formats, "split": split, "resume": resume, "overwrite_edits": overwrite_edits}
    saving["only_reviewed"] = only_reviewed
    if not isinstance(detector, LazyDetector):
        check_is_detector(detector)
    if not save_dir and (needless := [name for name, value in saving.items() if value]):
        raise ArgumentError(f"`{needless[0]}` needs `save_dir`.")
    if split is not None and not 0 < split < 1:
        raise ArgumentError(f"`split` is a share between 0 and 1, as in 0.2, not {split:g}.")
    if not isinstance(stride, int) or stride < 1 or start < 0:
        raise ArgumentError("`stride` is a whole number from 1 up, and `start` is not negative.")
    formats, clip = checked_formats(formats), Clip(stride, float(start), None if end is None else float(end))
    lazy = detector if isinstance(detector, LazyDetector) else LazyDetector.like(detector)
    request = Request(lazy, classes, template, _checked_settings(settings, track), clip, track)
    if "imgsz" not in request.settings:
        taught = request.taught_from
        size = taught[-1].get("imgsz") if taught else labelled_size(save_dir, lazy.model)
        request.settings = _checked_settings(settings | {"imgsz": size}, track)
    loaded = None if track or isinstance(detector, LazyDetector) else detector
    given = [
        os.fspath(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)
    ]
    with Journal(user_path(save_dir)) if save_dir else nullcontext() as journal:
        found = search(given, user_path(root) if root else None, exclude, journal.folder if journal else None)
        if track and not any(source.is_video for source in found.sources()):
            raise ArgumentError("`track` needs a video.")
        run = _Run(request, loaded, found.sources(), ray, on_frame, on_skip, progress)
        for path, cause in found.unreadable.items():
            run.skip(path, cause)
        if not journal:
            run.tell(run.sources, run.detect(run.sources, masks=False, with_frames=False))
            return run.report
        setup = run.setup(journal.setups() if resume else {})
        wish = Wish(*setup, formats, split, only_reviewed, resume, overwrite_edits, not root, exclude)
        job = Job(journal, found, wish, request.inputs)
        with closing(run.detect(todo := list(job.plan.detect), wish.masks, job.needs_frames)) as outcomes:
            run.tell(todo, job.run(outcomes))
        report = replace(run.report, already_done=job.already_done, removed=len(job.removed))
        report.corrected, report.reviewed, frames = job.count_frames()
        return replace(report, unreviewed=max(frames - report.reviewed, 0))


def _checked_settings(given: dict[str, Any], track: bool) -> dict[str, Any]:
    """Spell the settings one way, because their text is part of the journal's key."""
    if unknown := given.keys() - set(SETTINGS):
        raise TypeError(f"label takes no argument {min(unknown)!r}.")
    chosen = {"conf": 0.1} if track else {}
    chosen |= {name: value for name, value in given.items() if value not in (None, {})}
    settings = Settings(**dict[str, Any](chosen))
    if "overlap" in chosen and not settings.tile:
        raise ArgumentError("`overlap` needs `tile`.")
    if settings.tile and track:
        raise ArgumentError("`track` can't be combined with `tile`.")
    chosen |= {name: float(chosen[name]) for name in ("conf", "iou") if name in chosen}
    return {name: chosen[name] for name in SETTINGS if name in chosen}


def _is_quicker_on_cpu(request: Request, sources: list[Source]) -> bool:
    """Tell whether the device is ours to choose, and the job is too small to repay starting a GPU."""
    detector, settings = request.detector, request.settings
    if detector.device is not None or detector.runtime != "auto" or "tile" in settings:
        return False
    photos = len(sources) * (float(np.max(settings.get("imgsz", USUAL_SIDE))) / USUAL_SIDE) ** 2
    few = FEW_PHOTOS_FOR_OWL if hub.means_owl(detector.model) else FEW_PHOTOS
    return photos <= few and not any(source.is_video for source in sources)


@dataclass
class _Run:
    """Loads the model when it is first needed, and passes results on to the caller."""

    request: Request
    loaded: AnyDetector | None
    sources: list[Source]  # Those that may need the model.
    ray: str | None
    on_frame: Callable[[Record], object] | None
    on_skip: Callable[[str, str], object] | None
    progress: Callable[[int, int], object] | None
    report: Report = field(default_factory=Report)

    @cached_property
    def _labeller(self) -> Labeller:
        request = self.request
        # A cluster's driver only looks the classes up, and may have no GPU.
        on_cpu = self.ray or _is_quicker_on_cpu(request, self.sources)
        lazy = replace(request.detector, device="cpu") if on_cpu else request.detector
        labeller = Labeller(request, self.loaded or lazy.open(request.track))
        self.report.class_lookups = labeller.lookups
        return labeller

    def setup(self, known: dict[str, Setup]) -> tuple[str, Setup]:
        """Return the settings' key and the setup. It loads the model only if no earlier run had them."""
        # The first journals didn't record the default encoder.
        for with_default_encoder in (True, False) if known else ():
            key, provenance = self.request.identify(with_default_encoder)
            if key in known:
                placeholders, model = self.request.classes.placeholders, self.request.model
                return key, known[key]._replace(provenance=provenance, placeholders=placeholders, model=model)
        return self.request.setup(self._labeller.vocabulary, self._labeller.model.has_masks)

    def detect(self, sources: list[Source], masks: bool, with_frames: bool) -> Generator[Outcome, None, None]:
        # Not a generator itself, so that a model that can't load is refused before any output changes.
        if not sources:
            return (nothing for nothing in list[Outcome]())
        self.sources = sources
        labeller = self._labeller  # For a cluster too: it leaves the classes and the network in the cache.
        if self.ray:
            return label_on_cluster(self.ray, sources, self.request, masks, with_frames)
        return self._counting_images(labeller, sources, masks)

    def _counting_images(
        self, labeller: Labeller, sources: list[Source], masks: bool
    ) -> Generator[Outcome, None, None]:
        before = (cache := labeller.model.image_cache) and cache.stats
        yield from labeller.label(sources, masks)
        if cache and before:
            after = cache.stats
            self.report.image_lookups = after.hits - before.hits, after.misses - before.misses

    def tell(self, sources: list[Source], outcomes: Generator[Outcome, None, None]) -> None:
        """Run through the outcomes, and give each to the report and the callbacks."""
        total = sum(count_frames(source, self.request.clip) for source in sources) if self.progress else 0
        with closing(outcomes):
            for done, outcome in enumerate(outcomes, 1):
                if isinstance(outcome, Fault):
                    self.skip(outcome.source.path, outcome.cause)
                else:
                    self.report.frames += 1
                    if self.on_frame:
                        self.on_frame(outcome.record if isinstance(outcome, Labelled) else outcome)
                if self.progress:
                    self.progress(done, total)

    def skip(self, path: str, cause: str) -> None:
        self.report.skipped[path] = cause
        if self.on_skip:
            self.on_skip(path, cause)
