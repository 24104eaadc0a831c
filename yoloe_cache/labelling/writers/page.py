"""One static page, with its thumbnails inside."""

import base64
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import jinja2

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.sources import Source
from yoloe_cache.labelling.writers.base import Writer
from yoloe_cache.labelling.writers.pictures import encoded

THUMBNAIL_PIXELS = 320


class PageWriter(Writer):
    whole_files = ("index.html",)

    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        def write(labelled: Labelled) -> None:
            frame, (width, height) = labelled.frame, labelled.size
            if frame.number and frame.number % max(round(frame.fps), 1):  # A frame a second is enough.
                return
            scale = min(THUMBNAIL_PIXELS / max(width, height), 1)
            size = max(round(width * scale), 1), max(round(height * scale), 1)
            small = cv2.resize(frame.picture.pixels, size, interpolation=cv2.INTER_AREA)
            with self.folder.writing(_thumbnail(labelled.record), source) as draft:
                draft.write_bytes(encoded(small, ".jpg", cv2.IMWRITE_JPEG_QUALITY, 70))

        yield write

    def finish(self, records: Iterable[Record]) -> None:
        templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
        card = templates.get_template("card.html")
        counts = Counter(one.id for record, _ in self._shown(records) for one in record.detections)
        cards = (
            card.render(
                frame=record,
                found=record.detections,
                thumbnail=base64.b64encode(file.read_bytes()).decode(),
                width=record.width,
                height=record.height,
            )
            for record, file in self._shown(records)
        )
        classes = sorted(
            ((n, name, counts[n]) for n, name in self.dataset.names.items()), key=lambda c: -c[2]
        )
        with self.folder.writing("index.html") as draft:
            templates.get_template("page.html").stream(classes=classes, cards=cards).dump(
                str(draft), "utf-8", "replace"
            )

    def _shown(self, records: Iterable[Record]) -> Iterator[tuple[Record, Path]]:
        files = ((record, self.folder.path / _thumbnail(record)) for record in records)
        return ((record, file) for record, file in files if file.exists())


def _thumbnail(record: Record) -> str:
    return f"review/{record.source.name}.{record.number or 0}.jpg"
