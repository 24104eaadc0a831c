"""One run of `detect`: from the sources that were named, through the detector, to the report and the job."""

import time
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cache_core.stores.locations import resolve_location
from yoloe_cache.cli.outputs import OutputOptions
from yoloe_cache.cli.request import Labeller, Request
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.journal import Journal, Setup
from yoloe_cache.media.sources import Found, Source, search

if TYPE_CHECKING:
    from yoloe_cache.labelling.labelled import Labelled, Outcome
    from yoloe_cache.media.cluster import Work
    from yoloe_cache.media.frames import Fault


class Run:
    """All that can be refused is, before the model loads. With nothing to do, it never does."""

    def __init__(self, request: Request, outputs: OutputOptions, ray: str | None, as_json: bool) -> None:
        self._request, self._outputs, self._ray, self._as_json = request, outputs, ray, as_json
        self._start = time.perf_counter()
        self.counts = Counter[str]()

    @cached_property
    def _labeller(self) -> Labeller:
        request = self._request
        if self._ray:  # The driver only looks the classes up, and may have no GPU.
            request = replace(request, detector=replace(request.detector, device="cpu"))
        return Labeller(request)

    def label(self, given: Sequence[str], exclude: Sequence[str], other_inputs: Iterable[Path]) -> None:
        outputs = self._outputs
        if not outputs.save_dir:
            sources = self._checked(search(given, outputs.root, exclude)).sources()
            return self._report(sources, self._detect(sources, masks=False, with_frames=False))
        with Journal(outputs.save_dir) as journal:
            found = self._checked(search(given, outputs.root, exclude, outputs.save_dir))
            return self._save(journal, found, other_inputs)

    def _checked(self, found: Found) -> Found:
        if self._request.track and not any(source.is_video for source in found.sources()):
            raise click.UsageError("--track needs a video.")
        from yoloe_cache.cli import report

        for path, cause in found.unreadable.items():
            report.print_fault(path, cause, self._as_json)
        self.counts["Skipped"] += len(found.unreadable)
        return found

    def _save(self, journal: Journal, found: Found, other_inputs: Iterable[Path]) -> None:
        from yoloe_cache.labelling.job import Job, Policy
        from yoloe_cache.labelling.outputs import Goal

        request, outputs = self._request, self._outputs
        key, setup = self._setup(journal.setups() if outputs.resume else {})
        for name in outputs.formats:
            if FORMATS[name].needs_masks and not setup.has_masks:
                raise ValueError(
                    f"{request.detector.model} has no masks, so it can't write {name}. Use a -seg checkpoint."
                )
        masks = setup.has_masks and any(FORMATS[name].uses_masks for name in outputs.formats)
        placeholders = request.classes.placeholders if request.classes else {}
        goal = Goal(key, setup, masks, outputs.formats, outputs.split, placeholders)
        policy = Policy(outputs.resume, outputs.overwrite_edits, keeps_root=not outputs.root)
        job = Job(journal, found, goal, policy, other_inputs)
        if sources := list(job.todo):
            with closing(self._detect(sources, masks, job.needs_frames)) as outcomes:
                self._report(sources, job.write(outcomes))
        else:
            self._report([], job.write([]))
        job.finish()
        self.counts["Already done"], self.counts["Corrected by hand"] = job.done, job.corrected

    def _setup(self, known: dict[str, Setup]) -> tuple[str, Setup]:
        """With its key. The model is loaded only if no earlier run had these settings."""
        for name in {one.provenance.get("default_encoder") for one in known.values()}:
            request = replace(self._request, default_encoder=name)
            if setup := known.get(request.key):
                return request.key, setup._replace(provenance=request.provenance)
        labeller = self._labeller
        request = replace(self._request, default_encoder=labeller.default_encoder)
        return request.key, Setup(labeller.vocabulary.names, labeller.model.has_masks, request.provenance)

    def _detect(
        self, sources: list[Source], masks: bool, with_frames: bool
    ) -> Generator["Outcome", None, None]:
        labeller = self._labeller  # For a cluster too: it leaves the classes and the network in the cache.
        if not self._ray:
            return labeller.label(sources, masks)
        from yoloe_cache.labelling.remote import label_on_cluster

        options = self._request.detector
        request = replace(self._request, detector=replace(options, cache=resolve_location(options.cache)))
        gpus = int((options.device or "cpu").lower() != "cpu")
        start = partial(_start_worker, request, masks)
        return label_on_cluster(self._ray, sources, start, request.clip, with_frames, gpus)

    def _report(self, sources: list[Source], outcomes: Generator["Outcome", None, None]) -> None:
        from yoloe_cache.cli import report
        from yoloe_cache.labelling.labelled import Labelled
        from yoloe_cache.media.frames import Fault, count_frames

        with report.progress_bar() as bar, closing(outcomes):
            lengths = (count_frames(source, self._request.clip) for source in sources)
            task = bar.add_task("", total=None if bar.disable else sum(lengths))
            for outcome in outcomes:
                if isinstance(outcome, Fault):
                    report.print_fault(outcome.source.path, outcome.cause, self._as_json)
                else:
                    report.print_frame(
                        outcome.record if isinstance(outcome, Labelled) else outcome, self._as_json
                    )
                self.counts["Skipped" if isinstance(outcome, Fault) else "Images"] += 1
                bar.advance(task)

    def summary(self) -> str:
        parts = [self._labeller.summary(with_images=not self._ray)] if "_labeller" in vars(self) else []
        parts.append(f"Images: {self.counts['Images']:,} in {time.perf_counter() - self._start:.1f} s.")
        parts += [
            f"{title}: {count:,}." for title, count in self.counts.items() if count and title != "Images"
        ]
        return " ".join(parts)


def _start_worker(request: Request, masks: bool) -> "Work[Labelled | Fault]":
    from yoloe_cache.media.cluster import worker_device

    detector = replace(request.detector, device=worker_device(request.detector.device))
    return partial(Labeller(replace(request, detector=detector)).label, masks=masks)
