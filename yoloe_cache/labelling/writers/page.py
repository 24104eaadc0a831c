"""The page, whose sources are in review/: as `serve` sends it, and as a file with its data and pictures."""

import base64
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import cv2
import jinja2
import numpy as np

from yoloe_cache.detection.drawing import class_colour, text_colour
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.writers.base import Writer
from yoloe_cache.labelling.writers.file_names import fitted
from yoloe_cache.labelling.writers.pictures import encoded
from yoloe_cache.media.pictures import Pixels
from yoloe_cache.media.sources import Source

THUMBNAIL_PIXELS = 320
MAX_EMBEDDED_BYTES = 16_000_000  # Of thumbnails as base64, so that the page can still be mailed.
MIN_LARGE_PIXELS, MAX_LARGE_PIXELS = 960, 8192
MIN_OBJECT_PIXELS = 32
CORRECTED_SCORE = 1001  # In thousandths, so it exceeds every threshold. thresholds.js has it too.
MAX_WEAK_SCORE = 100  # Up to here, sliders may move in thousandths. thresholds.js has it too.

# As the detector compares them: in float32.
_THOUSANDTHS = (np.arange(1001) / 1000).astype(np.float32)


class Shown(NamedTuple):
    """A frame on the page. Its marks are "accepted" for a person's objects, or "right" and "wrong"."""

    record: Record
    marks: list[str]  # For each of the record's detections. It is empty for one with no mark.
    missed: Sequence[Detection] = ()

    @classmethod
    def of(cls, record: Record) -> Self:
        marks = ["accepted" if record.is_persons(detection) else "" for detection in record.detections]
        return cls(record, marks)


def live_page() -> str:
    """Return the page that gets its data from the server."""
    return _template().render(is_live=True)


class PageWriter(Writer):
    whole_files = ("index.html",)

    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        is_shown = _FrameSampler()

        def write(labelled: Labelled) -> None:
            if is_shown(labelled.record):
                self.write_pictures(labelled.record, labelled.frame.picture.pixels)

        yield write

    def finish(self, records: Iterable[Record]) -> None:
        self.write_page(records, map(Shown.of, filter(_FrameSampler(), records)))

    def write_pictures(self, record: Record, pixels: Pixels) -> None:
        large = _halved(pixels, _large_side(record))
        for kind, scaled, quality in (("large", large, 85), ("thumbnails", _thumbnail(large), 70)):
            with self.folder.writing(_picture_name(kind, record)) as draft:
                draft.write_bytes(encoded(scaled, ".jpg", cv2.IMWRITE_JPEG_QUALITY, quality))

    def write_page(
        self, counted: Iterable[Record], shown: Iterable[Shown], is_evaluation: bool = False
    ) -> None:
        summary = self._summary(counted) | {"isEvaluation": is_evaluation}
        page = _template().stream(frames=self._frames(shown), summary=summary)
        with self.folder.writing("index.html") as draft:
            page.dump(str(draft), "utf-8")

    def _summary(self, records: Iterable[Record]) -> dict[str, Any]:
        """Scores are tallied over all frames, shown or not, so that counts are those of the other formats."""
        tallies: dict[int, Counter[int]] = defaultdict(Counter)
        truncated, has_video = 0, False
        for record in records:
            truncated += record.is_truncated
            has_video |= record.number is not None
            for detection, score in zip(record.detections, _scores(record), strict=True):
                tallies[detection.id][score] += 1
        run = self.dataset.provenance
        own = run.get("class_conf") or {}
        return {
            "model": run.get("model"),
            "conf": run.get("conf", 0),
            "truncated": truncated,
            "hasVideo": has_video,
            "classes": [
                {"id": id_, "name": name, "conf": own.get(name), "tally": list(tallies[id_].items())}
                | css_colours(id_)
                for id_, name in self.dataset.names.items()
            ],
        }

    def _frames(self, shown: Iterable[Shown]) -> Iterator[dict[str, Any]]:
        room = MAX_EMBEDDED_BYTES
        for record, marks, missed in shown:
            small = _url("thumbnails", record)
            if room > 0 and (data := self._thumbnail_as_base64(record)):
                room -= len(data)
                if room >= 0:
                    small = f"data:image/jpeg;base64,{data}"
            yield {
                "name": record.source.name,
                "seconds": record.seconds,
                "width": record.width,
                "height": record.height,
                "finished": record.is_corrected,
                "thumbnail": small,
                "large": _url("large", record),
                "objects": [
                    *map(_row, record.detections, _scores(record), marks),
                    *(_row(detection, 0, "missed") for detection in missed),
                ],
            }

    def _thumbnail_as_base64(self, record: Record) -> str | None:
        with suppress(OSError):  # The page says which pictures are missing.
            file = self.folder.path / _picture_name("thumbnails", record)
            return base64.b64encode(file.read_bytes()).decode()
        return None


class _FrameSampler:
    """Accepts every still image and, of a video, each second's first frame and those with a person's work.

    It also accepts a frame in which a class scores higher than before, so any class that counts has a crop.
    """

    def __init__(self) -> None:
        self._last: tuple[Source, int] | None = None
        self._best: Counter[int] = Counter()  # By class, in the sliders' steps.

    def __call__(self, record: Record) -> bool:
        if record.number is None:
            return True
        last, self._last = self._last, (record.source, math.floor(record.seconds or 0))
        if not last or last[0] != record.source:
            self._best.clear()
        is_shown = last != self._last or record.is_corrected or bool(record.rejected)
        for detection, score in zip(record.detections, _scores(record), strict=True):
            step = score if score <= MAX_WEAK_SCORE else 10 * math.ceil(score / 10)
            if score == CORRECTED_SCORE:
                is_shown = True
            elif step > self._best[detection.id]:
                is_shown, self._best[detection.id] = True, step
        return is_shown


def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("review"))
    templates = jinja2.Environment(loader=loader, autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template("page.html")


def css_colours(class_id: int) -> dict[str, str]:
    colour = class_colour(class_id)
    return {"colour": f"#{bytes(colour[::-1]).hex()}", "ink": f"#{bytes(text_colour(colour)).hex()}"}


def _row(detection: Detection, score: int, mark: str) -> list[Any]:
    box = [round(side * 10) / 10 for side in detection.box]  # Whole pixels would spoil a small box.
    return [detection.id, score, *box, mark] if mark else [detection.id, score, *box]


def _scores(record: Record) -> list[int]:
    """Round the scores up to thousandths, so that each exceeds the same slider positions as before."""
    exact = np.array([detection.confidence for detection in record.detections], np.float32)
    scores = zip(record.detections, np.searchsorted(_THOUSANDTHS, exact).tolist(), strict=True)
    return [CORRECTED_SCORE if record.is_persons(detection) else score for detection, score in scores]


def _large_side(record: Record) -> float:
    """Return the shortest long side at which the smallest object can still be judged."""
    side = max(record.width, record.height)
    boxes = (detection.box for detection in record.detections)
    smallest = min((max(right - left, bottom - top, 1) for left, top, right, bottom in boxes), default=side)
    return min(max(side * MIN_OBJECT_PIXELS / smallest, MIN_LARGE_PIXELS), MAX_LARGE_PIXELS / 2)


def _halved(pixels: Pixels, min_side: float) -> Pixels:
    """Halve a picture as often as `min_side` allows. That doesn't alias, and is faster than INTER_AREA."""
    while max(pixels.shape[:2]) >= 2 * min_side:
        pixels = _scaled(pixels, 0.5, cv2.INTER_LINEAR)
    return pixels


def _thumbnail(pixels: Pixels) -> Pixels:
    pixels = _halved(pixels, THUMBNAIL_PIXELS)
    return _scaled(pixels, min(THUMBNAIL_PIXELS / max(pixels.shape[:2]), 1), cv2.INTER_AREA)


def _scaled(pixels: Pixels, scale: float, interpolation: int) -> Pixels:
    size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
    return np.asarray(cv2.resize(pixels, size, interpolation=interpolation), np.uint8)


def _picture_name(kind: str, record: Record) -> str:
    suffix = f".{record.number or 0}.jpg"
    return f"review/{kind}/{fitted(record.source.name, suffix)}{suffix}"


def _url(kind: str, record: Record) -> str:
    return quote(os.fsencode(_picture_name(kind, record)))
