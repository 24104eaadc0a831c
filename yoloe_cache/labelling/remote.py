"""Detecting on a Ray cluster. Workers send back no pixels: the driver reads them again for its writers."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import NamedTuple

from yoloe_cache.detection.detections import Detections
from yoloe_cache.labelling.labelled import Labelled, Outcome
from yoloe_cache.labelling.records import Record
from yoloe_cache.media.cluster import Work, spread
from yoloe_cache.media.frames import Fault, Frame, read_frames
from yoloe_cache.media.kinds import Clip
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source

Start = Callable[[], Work[Labelled | Fault]]


class _Found(NamedTuple):
    source: Source
    found: Detections


def label_on_cluster(
    address: str, sources: list[Source], start: Start, clip: Clip, with_frames: bool, gpus: float
) -> Generator[Outcome, None, None]:
    with closing(spread(address, sources, partial(_start, start, with_frames), gpus)) as results:
        for source, own in groupby(results, lambda result: result.source):
            yield from _with_frames(source, own, clip)


def _start(start: Start, with_frames: bool) -> Work[_Found | Record | Fault]:
    work = start()

    def without_pixels(sources: list[Source]) -> Iterator[_Found | Record | Fault]:
        for one in work(sources):
            if isinstance(one, Fault):
                yield one
            else:
                yield _Found(one.frame.source, one.found) if with_frames else one.record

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
