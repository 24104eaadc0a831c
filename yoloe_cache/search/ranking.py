"""The frames of an index that match a query, best first, without those whose files have changed."""

import heapq
import random
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yoloe_cache.detection.detections import SHOWN_ROWS, SHOWN_SIDE, Detections, html_figure
from yoloe_cache.media.changes import state_if_unchanged
from yoloe_cache.media.frames import Fault, Frame, read_frames
from yoloe_cache.media.kinds import WHOLE, Clip
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source
from yoloe_cache.media.stills.outdated import is_outdated
from yoloe_cache.search.extraction import Recipe
from yoloe_cache.search.folder import DamagedIndexWarning, IndexFolder, Manifest
from yoloe_cache.search.leaders import Leaders
from yoloe_cache.search.scan import Query
from yoloe_cache.search.segments import DamagedSegmentError, FrameRun, ReadBuffer, Segment

if TYPE_CHECKING:
    from PIL.Image import Image

INSTANT = 1e-3  # Seconds.
MAX_BATCH = 2**14
# A scan keeps this many times the expected matches, which is three batches. If stale files or failed
# verifications use those up, the next scan goes deeper.
FIRST_DEPTH, DEEPER = 7, 32
NOTICEABLY_SLOW = 50  # Segments in an earlier layout, which is about 50,000 photos.


@dataclass(frozen=True)
class Match:
    """An image, or a video's frame, and what was found in it."""

    path: str  # Absolute.
    frame: int | None  # In a video, from 0.
    seconds: float | None
    detections: Detections
    settings: dict[str, Any] = field(default_factory=dict, repr=False)  # Those it was indexed with.

    @property
    def score(self) -> float:
        """Return the score of the best object."""
        return float(self.detections.scores.max(initial=0))

    def to_rows(self) -> list[dict[str, Any]]:
        """Return a dict of plain values for each object, with the image that it is in."""
        place = {"source": self.path, "frame": self.frame, "seconds": self.seconds}
        return [place | row for row in self.detections.to_rows()]

    def draw(self) -> "Image":
        """Read the image or the frame, and return it as a PIL image with the boxes."""
        frame = frame_of(self, Source(self.path, Path(self.path).name, ""))
        if isinstance(frame, Fault):
            raise ValueError(f"Can't read {self.path}: {frame.cause}.")
        return self.detections.draw(frame.picture.pixels)

    def _repr_html_(self, side: int = SHOWN_SIDE) -> str:
        frame = "" if self.frame is None else f", frame {self.frame}"
        return html_figure(self.draw, f"{self.score:.2f} {Path(self.path).name}{frame}", side)


class Matches(list[Match]):
    """A list of matches, which a notebook shows as pictures."""

    def to_rows(self) -> list[dict[str, Any]]:
        return [row for match in self for row in match.to_rows()]

    def _repr_html_(self) -> str:
        figures = "".join(match._repr_html_(SHOWN_SIDE // 2) for match in self[:SHOWN_ROWS])
        return f"<p>Matches: {len(self):,}</p>{figures}"


def frame_of(match: Match, source: Source) -> Frame | Fault:
    """Return a match's frame. An image is decoded only if somebody asks for its pixels."""
    seconds = match.seconds
    clip = WHOLE if seconds is None else Clip(1, max(seconds - INSTANT, 0), seconds + INSTANT)
    for frame in read_frames([source], Picture, clip):
        if isinstance(frame, Fault) or frame.number == match.frame:
            return frame
    return Fault(source, f"frame {match.frame} can't be found")


class _Merged(Exception):
    """A writer has moved a segment's frames to one that this search hasn't seen."""


class _TooShallow(Exception):
    """The caller wants more matches than the scan has kept."""


class Ranking:
    """Ranks an index's frames, holding only a segment for each core and a few bytes for each match."""

    def __init__(self, folder: IndexFolder, manifest: Manifest, query: Query) -> None:
        self._folder, self._manifest, self._query = folder, manifest, query
        self._damage: dict[str, str] = {}  # By segment.
        self._is_current: dict[tuple[str, str], bool] = {}
        self._outdated: set[str] = set()
        self._unconverted = 0  # Segments in an earlier layout.

    def best_first(self, expected: int | None) -> Iterator[Match]:
        """Yield matches, checking files only as far as the caller goes, which is about `expected` of them."""
        seen, depth = set(), expected and FIRST_DEPTH * expected
        while True:
            try:
                for entry, match in self._one_pass(expected or MAX_BATCH, depth):
                    # After a kill in a merge, two segments may have the frame.
                    if (match.path, match.frame) not in seen and self._holds(entry):
                        seen.add((match.path, match.frame))
                        yield match
                return
            except _Merged:
                continue
            except _TooShallow:
                depth = depth and DEEPER * depth

    def sample(self, count: int) -> list[Match]:
        """Draw frames at random, whether they match or not. The same index gives the same ones."""
        draw = random.Random(0)
        while True:
            try:
                segments = self._folder.segments(self._manifest)
                chosen = heapq.nsmallest(count, self._live(segments), lambda _: draw.random())
                found = [match for entry, match in self._resolved(segments, chosen) if self._holds(entry)]
                return draw.sample(found, min(count, len(found)))  # A copied file's frame comes twice.
            except _Merged:
                continue

    def warn(self) -> None:
        """Warn about the photos that were left out, or whose objects may be wrong."""
        for cause in self._damage.values():
            message = f"{cause}, so its photos were not searched. Index them again to mend it."
            warnings.warn(message, DamagedIndexWarning, stacklevel=3)
        if stale := [path for (path, _), is_current in self._is_current.items() if not is_current]:
            warnings.warn(f"Left out {_listed(stale)}: changed, moved or deleted. Index again.", stacklevel=3)
        if outdated := sorted(self._outdated):
            message = f"An earlier release, which may have seen other pixels, indexed {_listed(outdated)}."
            warnings.warn(f"{message} Index again.", stacklevel=3)
        if self._unconverted >= NOTICEABLY_SLOW:
            message = "This index has an earlier release's layout, which is slower to search."
            warnings.warn(f"{message} Index again: that converts it, and keeps its objects.", stacklevel=3)

    def _one_pass(self, size: int, depth: int | None) -> Iterator[tuple[FrameRun, Match]]:
        segments = self._folder.segments(self._manifest)
        leaders = Leaders(self._query, segments, depth)
        for number, cause in sorted(leaders.damage.items()):
            self._note_damage(segments[number], cause)
        self._unconverted, rest = len(leaders.unconverted), leaders.frames()
        while len(rest) or not leaders.has_all:
            if len(rest) < size and not leaders.has_all:
                raise _TooShallow
            found = self._resolved(segments, rest[:size][["segment", "place"]].tolist())
            matching = (pair for pair in found if len(pair[1].detections))
            yield from sorted(matching, key=lambda pair: (-pair[1].score, pair[1].path, pair[1].frame))
            rest, size = rest[size:], min(2 * size, MAX_BATCH)

    def _live(self, segments: list[Segment]) -> Iterator[tuple[int, int]]:
        for number, segment in enumerate(segments):
            with self._reading(segment):
                places = {place for entry in segment.entries() for place in entry.places}
                yield from ((number, place) for place in sorted(places))

    def _resolved(
        self, segments: list[Segment], frames: Iterable[tuple[int, int]]
    ) -> Iterator[tuple[FrameRun, Match]]:
        """Yield a match for each file that has the frame: none if it was deleted, several if copied."""
        wanted, buffer = defaultdict[int, set[int]](set), ReadBuffer()
        for number, place in frames:
            wanted[number].add(place)
        for number, places in wanted.items():
            with self._reading(segments[number]):
                table = segments[number].table(buffer)
                for entry in segments[number].entries(places):
                    for place in places.intersection(entry.places):
                        frame, objects = table.frame(place)
                        seconds = entry.seconds[place - entry.first] if entry.seconds else None
                        grid = (
                            Recipe(**entry.settings).grid(objects.shape) if "tile" in entry.settings else None
                        )
                        found = self._query.detections(objects, grid)
                        yield entry, Match(entry.path, frame, seconds, found, entry.settings)

    @contextmanager
    def _reading(self, segment: Segment) -> Iterator[None]:
        try:
            yield
        except DamagedSegmentError as error:
            self._note_damage(segment, str(error))

    def _note_damage(self, segment: Segment, cause: str) -> None:
        self._manifest = self._folder.read() or self._manifest
        if segment.name not in {current.name for current in self._folder.segments(self._manifest)}:
            raise _Merged
        self._damage[segment.name] = cause

    def _holds(self, entry: FrameRun) -> bool:
        """Tell whether the file is as it was indexed."""
        if (key := (entry.path, entry.digest)) not in self._is_current:
            self._is_current[key] = bool(state_if_unchanged(entry))
            if self._is_current[key] and is_outdated(entry.pixels_version, entry.path, bool(entry.seconds)):
                self._outdated.add(entry.path)
        return self._is_current[key]


def _listed(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
