"""The review page: one static file, whose sources are in review/, and the larger pictures that it may use."""

import base64
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import cv2
import jinja2
import numpy as np

from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.records import Record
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

# As the detector compares them: in float32.
_THOUSANDTHS = (np.arange(1001) / 1000).astype(np.float32)


class PageWriter(Writer):
    whole_files = ("index.html",)

    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        is_shown = _OnceASecond()

        def write(labelled: Labelled) -> None:
            record = labelled.record
            if not is_shown(record):
                return
            large = _halved(labelled.frame.picture.pixels, _large_side(record))
            for kind, pixels, quality in (("large", large, 85), ("thumbnails", _thumbnail(large), 70)):
                with self.folder.writing(_picture_name(kind, record), source) as draft:
                    draft.write_bytes(encoded(pixels, ".jpg", cv2.IMWRITE_JPEG_QUALITY, quality))

        yield write

    def finish(self, records: Iterable[Record]) -> None:
        loader = jinja2.FileSystemLoader(Path(__file__).with_name("review"))
        templates = jinja2.Environment(loader=loader, autoescape=True)
        templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        page = templates.get_template("page.html").stream(
            frames=self._frames(records), summary=self._summary(records)
        )
        with self.folder.writing("index.html") as draft:
            page.dump(str(draft), "utf-8")

    def _summary(self, records: Iterable[Record]) -> dict[str, Any]:
        """Scores are tallied over all frames, shown or not, so that counts are those of the other formats."""
        tallies: dict[int, Counter[int]] = defaultdict(Counter)
        truncated, has_video = 0, False
        for record in records:
            truncated += record.is_truncated
            has_video |= record.number is not None
            for one, score in zip(record.detections, _scores(record), strict=True):
                tallies[one.id][score] += 1
        run = self.dataset.provenance
        own = run.get("class_conf") or {}
        return {
            "model": run.get("model"),
            "conf": run.get("conf", 0),
            "truncated": truncated,
            "hasVideo": has_video,
            "classes": [
                {"id": id_, "name": name, "conf": own.get(name), "tally": list(tallies[id_].items())}
                for id_, name in self.dataset.names.items()
            ],
        }

    def _frames(self, records: Iterable[Record]) -> Iterator[dict[str, Any]]:
        room = MAX_EMBEDDED_BYTES
        for record in filter(_OnceASecond(), records):
            thumbnail = _url("thumbnails", record)
            if room > 0 and (data := self._thumbnail_as_base64(record)):
                room -= len(data)
                if room >= 0:
                    thumbnail = f"data:image/jpeg;base64,{data}"
            yield {
                "name": record.source.name,
                "seconds": record.seconds,
                "width": record.width,
                "height": record.height,
                "isCorrected": record.is_corrected,
                "thumbnail": thumbnail,
                "large": _url("large", record),
                "objects": [
                    [one.id, score, *map(round, one.box)]
                    for one, score in zip(record.detections, _scores(record), strict=True)
                ],
            }

    def _thumbnail_as_base64(self, record: Record) -> str | None:
        with suppress(OSError):  # The page says which pictures are missing.
            file = self.folder.path / _picture_name("thumbnails", record)
            return base64.b64encode(file.read_bytes()).decode()
        return None


class _OnceASecond:
    """Accepts every still image, every corrected frame, and the first frame in each second of a video."""

    def __init__(self) -> None:
        self._last: tuple[Source, int] | None = None

    def __call__(self, record: Record) -> bool:
        last, self._last = self._last, (record.source, math.floor(record.seconds or 0))
        return last != self._last or record.is_corrected


def _scores(record: Record) -> list[int]:
    """Round the scores up to thousandths, so that each exceeds the same slider positions as before."""
    if record.is_corrected:
        return [CORRECTED_SCORE] * len(record.detections)
    exact = np.array([one.confidence for one in record.detections], np.float32)
    scores: list[int] = np.searchsorted(_THOUSANDTHS, exact).tolist()
    return scores


def _large_side(record: Record) -> float:
    """Return the shortest long side at which the smallest object can still be judged."""
    side = max(record.width, record.height)
    boxes = (one.box for one in record.detections)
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
