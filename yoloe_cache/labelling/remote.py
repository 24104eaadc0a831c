"""Detecting on a Ray cluster. Workers send back no pixels: the driver reads them again for its writers."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from cache_core.stores.locations import resolve_location
from yoloe_cache.detection.detections import Detections
from yoloe_cache.labelling.detectors import LazyDetector
from yoloe_cache.labelling.labelled import Labelled, Outcome
from yoloe_cache.labelling.labeller import Labeller
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.request import Request
from yoloe_cache.media.cluster import Work, spread, worker_device
from yoloe_cache.media.frames import Fault, Frame, read_frames
from yoloe_cache.media.kinds import Clip
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source


class _Found(NamedTuple):
    source: Source
    found: Detections


def label_on_cluster(
    address: str, sources: list[Source], request: Request, masks: bool, with_frames: bool
) -> Generator[Outcome, None, None]:
    lazy = replace(request.detector, cache=resolve_location(request.detector.cache))
    gpus = int(lazy.device is not None and str(lazy.device).lower() != "cpu")
    start = partial(_start, request, lazy, masks, with_frames)
    with closing(spread(address, sources, start, gpus)) as results:
        for source, own in groupby(results, lambda result: result.source):
            yield from _with_frames(source, own, request.clip)


def _start(
    request: Request, lazy: LazyDetector, masks: bool, with_frames: bool
) -> Work[_Found | Record | Fault]:
    labeller = Labeller(request, replace(lazy, device=worker_device(lazy.device)).open(request.track))

    def without_pixels(sources: list[Source]) -> Iterator[_Found | Record | Fault]:
        for result in labeller.label(sources, masks):
            if isinstance(result, Fault):
                yield result
            else:
                yield _Found(result.frame.source, result.found) if with_frames else result.record

    return without_pixels


def _with_frames(source: Source, results: Iterable[_Found | Record | Fault], clip: Clip) -> Iterator[Outcome]:
    frames = read_frames([source], Picture, clip)  # Lazy, and an image is decoded only if a writer asks.
    for result in results:
        if not isinstance(result, _Found):
            yield result
        elif isinstance(frame := next(frames, None), Frame):
            frame.picture.shape = result.found.image_shape
            yield Labelled(frame, result.found)
        else:
            yield frame or Fault(source, "it has fewer frames here than on the worker")
            return
