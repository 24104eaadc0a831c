"""The pass through the folder, which keeps each photo's finds up to date with the classes."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from yoloe_cache.detection.detections import Detections
from yoloe_cache.labelling.edits import Edit
from yoloe_cache.media.sources import Source
from yoloe_cache.server.engine import Engine
from yoloe_cache.vocabulary.vocabulary import Vocabulary

MAX_NEAR_MISSES = 60  # In one photo. They cost time and memory.
IN_VIEW = 48  # The photos that were last asked for count as on screen.
RENEW_SECONDS = 3  # They are used again this often, or a long pass would push them out of the image cache.


@dataclass(eq=False)
class Query:
    """What to look for. Near misses are kept too, so that moving a threshold seldom needs a new pass."""

    taught: Vocabulary | None  # With no classes, the pass only fills the image cache.
    untaught: Vocabulary | None
    settings: dict[str, Any]  # Thresholds that are given here take the place of `floor`.
    lowest_conf: float
    floor: float  # The score down to which finds are kept. It rises if a photo has too many near misses.

    def covers(self, other: "Query") -> bool:
        """Tell whether its scans hold all that the other's would show."""
        contents = [
            q.taught and (q.taught.prompt_names, q.taught.embeddings.tobytes()) for q in (self, other)
        ]
        return (
            contents[0] == contents[1] and self.settings == other.settings and self.floor <= other.lowest_conf
        )


class Scan(NamedTuple):
    query: Query
    found: Detections
    untaught: Detections  # What the prompts alone find.
    error: str | None = None


@dataclass(eq=False, slots=True)
class Photo:
    id: str
    source: Source
    scan: Scan | None = None  # An outdated one stays on screen until the next is there.
    scanned_at: int = 0
    edits: list[Edit] = field(default_factory=list)
    is_finished: bool = False
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # Of boxes, by class and state.


class Scanner:
    """One thread scans what is on screen. Another does the rest, whenever nothing else needs the model."""

    def __init__(self, engine: Engine, photos: Sequence[Photo], on_scan: Callable[[Photo], None]) -> None:
        self._engine, self._photos, self._on_scan = engine, photos, on_scan
        self._changed, self._clock, self._is_closed = threading.Condition(), count(1), False
        self._query: Query | None = None
        self._waiting: dict[Photo, None] = {}  # The last is next.
        self._in_view = list(photos[:IN_VIEW])
        self._threads = [threading.Thread(target=work) for work in (self._scan_view, self._scan_rest)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def ask(self, query: Query) -> None:
        with self._changed:
            if self._query and self._query.covers(query):
                self._query.lowest_conf = query.lowest_conf
            else:
                # The latest go first, or in a large folder each would leave the cache before its turn.
                self._waiting = dict.fromkeys(sorted(self._photos, key=lambda photo: -photo.scanned_at)[::-1])
                self._query = query
                self._changed.notify_all()

    def show(self, photos: Sequence[Photo], seconds: float) -> None:
        """Put these first, and wait so long for them."""
        with self._changed:
            self._in_view = [*dict.fromkeys([*photos, *self._in_view])][: max(len(photos), IN_VIEW)]
            self._changed.notify_all()
            self._changed.wait_for(lambda: all(map(self.is_ready, photos)), seconds)

    def is_ready(self, photo: Photo) -> bool:
        return photo.scan is not None and photo.scan.query is self._query

    def _scan_view(self) -> None:
        while self._wait_for(lambda: any(photo in self._waiting for photo in self._in_view)):
            with self._engine.urgent():
                while self._scan_next(self._in_view):
                    pass

    def _scan_rest(self) -> None:
        renewed = time.monotonic()
        while self._wait_for(lambda: bool(self._waiting)):
            self._engine.give_way()
            self._scan_next(None)
            if time.monotonic() > renewed + RENEW_SECONDS and (query := self._query):
                for photo in filter(self.is_ready, self._in_view):
                    self._scanned(photo, query)
                renewed = time.monotonic()

    def _wait_for(self, has_work: Callable[[], bool]) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or has_work())
            return not self._is_closed

    def _scan_next(self, among: Sequence[Photo] | None) -> bool:
        with self._changed:
            choices = reversed(self._waiting) if among is None else (p for p in among if p in self._waiting)
            if self._is_closed or not (query := self._query) or not (photo := next(choices, None)):
                return False
            del self._waiting[photo]
        scan = self._scanned(photo, query)
        with self._changed:
            photo.scanned_at = next(self._clock)
            if not self.is_ready(photo):  # The other thread may have done it for a later query.
                photo.scan = scan
            if len(near_misses := scan.found.scores[scan.found.scores < query.lowest_conf]) > MAX_NEAR_MISSES:
                query.floor = max(query.floor, float(near_misses[MAX_NEAR_MISSES]))
            if photo in self._in_view:
                self._changed.notify_all()
        self._on_scan(photo)
        return True

    def _scanned(self, photo: Photo, query: Query) -> Scan:
        detector, earlier = self._engine.detector, photo.scan
        try:
            picture = detector.read(photo.source.path)
            if not query.taught:
                for _ in detector.features(picture, **query.settings):
                    pass
                return Scan(query, _nothing(picture.shape), _nothing(picture.shape))
            floors = {"conf": query.floor, "class_conf": dict.fromkeys(query.taught.labels, query.floor)}
            found = untaught = detector.detect(picture, query.taught, **floors | query.settings)
            if earlier and not earlier.error and earlier.query.untaught is query.untaught:
                untaught = earlier.untaught
            elif query.untaught is not query.taught:
                untaught = detector.detect(picture, query.untaught, **floors | query.settings)
            return Scan(query, found, untaught)
        except Exception as error:  # Whatever one photo does, the others are still scanned.
            return Scan(query, _nothing((0, 0)), _nothing((0, 0)), str(error))


def _nothing(shape: tuple[int, int]) -> Detections:
    empty = np.empty(0, np.float32)
    return Detections(empty.reshape(0, 4), empty, empty.astype(np.int64), empty.astype(object), shape)
