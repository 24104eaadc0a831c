"""Running a request's detector over sources."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

from yoloe_cache.detection.settings import Settings
from yoloe_cache.detection.tiling import tile_grid
from yoloe_cache.labelling.detectors import AnyDetector
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.request import Request
from yoloe_cache.media.frames import Fault, Frame, read_frames, read_in_parallel
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source
from yoloe_cache.media.streams import in_parallel, read_ahead

RESULTS_AHEAD = 2


class Lookups(NamedTuple):
    hits: int
    misses: int
    seconds: float


class Labeller:
    """A request with its model loaded and its classes looked up."""

    def __init__(self, request: Request, model: AnyDetector) -> None:
        self._request, self.model, self._settings = request, model, Settings(**request.settings)
        before, start = model.cache.stats, time.perf_counter()
        self.vocabulary = model.vocabulary(request.wanted, request.template, self._settings.imgsz)
        self._settings.rules(self.vocabulary)  # Refuses a threshold for an unknown class.
        seconds, after = time.perf_counter() - start, model.cache.stats
        self.lookups = Lookups(after.hits - before.hits, after.misses - before.misses, seconds)

    def label(self, sources: list[Source], masks: bool) -> Generator[Labelled | Fault, None, None]:
        """Label the frames in order. Other threads read, detect and outline, while the caller writes."""
        cache, is_checked = self.model.image_cache, False
        frames = read_in_parallel(
            lambda source: read_frames([source], self._read, self._request.clip), sources
        )
        outcomes = read_ahead(self._detect(frames, masks), RESULTS_AHEAD)
        for outcome in in_parallel(_with_polygons, outcomes) if masks else outcomes:
            if cache and not is_checked and not isinstance(outcome, Fault) and outcome.frame.number is None:
                cache.warn_unless_it_holds(sum(not source.is_video for source in sources))
                is_checked = True
            yield outcome
        if cache:
            cache.flush()

    def _read(self, path: str) -> Picture:
        """Read an image, and refuse one with too many tiles here, where that doesn't end the job."""
        picture, settings = self.model.read(path), self._settings
        if settings.tile:
            tile_grid(picture.shape, settings.tile, settings.overlap)
        return picture

    def _detect(self, frames: Iterable[Frame | Fault], masks: bool) -> Iterator[Labelled | Fault]:
        waiting: deque[Frame | Fault] = deque()

        def pictures() -> Iterator[Picture]:
            for frame in frames:
                waiting.append(frame)
                if isinstance(frame, Frame):
                    yield frame.picture

        for found in self.model.stream(pictures(), self.vocabulary, masks=masks, **self._request.settings):
            while isinstance(frame := waiting.popleft(), Fault):
                yield frame
            yield Labelled(frame, found)
        yield from (fault for fault in waiting if isinstance(fault, Fault))


def _with_polygons(outcome: Labelled | Fault) -> Labelled | Fault:
    if isinstance(outcome, Labelled):
        outcome.record  # noqa: B018 (it makes the polygons, and is kept)
    return outcome
