"""One static page, with its thumbnails inside."""

import base64
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import jinja2

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.folder import PLACES, OutputFolder
from yoloe_cache.labelling.writers.pictures import encoded

THUMBNAIL_PIXELS = 320


@contextmanager
def writer(folder: OutputFolder, names: dict[int, str]) -> Iterator[Callable[[Labelled], None]]:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    card, counts = templates.get_template("card.html"), Counter[int]()

    def write(labelled: Labelled) -> None:
        frame, (width, height) = labelled.frame, labelled.size
        if frame.number and frame.number % max(round(frame.fps), 1):  # A frame a second is enough to look at.
            return
        scale = min(THUMBNAIL_PIXELS / max(width, height), 1)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        small = encoded(
            cv2.resize(frame.picture.pixels, size, interpolation=cv2.INTER_AREA),
            ".jpg",
            cv2.IMWRITE_JPEG_QUALITY,
            70,
        )
        thumbnail = base64.b64encode(small).decode()
        cards.write(
            card.render(
                frame=frame, found=labelled.detections, thumbnail=thumbnail, width=width, height=height
            )
        )
        counts.update(one.id for one in labelled.detections)

    with (
        folder.writing(PLACES["html"]) as draft,
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", dir=folder.path) as cards,
    ):
        yield write
        cards.seek(0)
        classes = sorted(
            ((number, name, counts[number]) for number, name in names.items()), key=lambda c: -c[2]
        )
        templates.get_template("page.html").stream(classes=classes, cards=cards).dump(
            str(draft), "utf-8", "replace"
        )
