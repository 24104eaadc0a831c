"""Annotated pictures and videos."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import cv2
from numpy.typing import NDArray

from yoloe_cache.detection.drawing import Mark, drawn
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.outlines import filled
from yoloe_cache.labelling.writers.base import Writer
from yoloe_cache.labelling.writers.file_names import fitted
from yoloe_cache.media.kinds import WRITABLE_SUFFIXES
from yoloe_cache.media.pictures import Pixels
from yoloe_cache.media.sources import Source

MAX_JPEG_SIDE = 65_500


def annotated(labelled: Labelled) -> Pixels:
    """Draw the labels on a copy of the picture. A person's labels are shown without a score."""
    pixels, labels = labelled.frame.picture.pixels, labelled.correction
    if labels is None:
        return labelled.found.drawn_on(pixels)
    marks = [
        Mark(
            label.name,
            label.id,
            None if labels.is_persons(label) else label.confidence,
            label.box,
            label.track,
        )
        for label in labels.detections
    ]
    return drawn(
        pixels, marks, ((filled(label.polygon), label.id) for label in labels.detections if label.polygon)
    )


def encoded(image: NDArray[Any], suffix: str, *options: int) -> bytes:
    fault = f"An image of {image.shape[1]:,} x {image.shape[0]:,} pixels can't be saved as {suffix}"
    if suffix.lower() in (".jpg", ".jpeg") and max(image.shape) > MAX_JPEG_SIDE:
        raise ValueError(f"{fault}, which holds {MAX_JPEG_SIDE:,} a side.")
    with suppress(cv2.error):
        succeeded, data = cv2.imencode(suffix, image, options)
        if succeeded:
            return data.tobytes()
    raise ValueError(f"{fault}.")


def writable_suffix(labelled: Labelled) -> str:
    """Choose the source's own type if OpenCV writes it, else JPEG, or PNG for a picture too long for that."""
    suffix = labelled.frame.source.suffix
    if suffix.lower() in WRITABLE_SUFFIXES:
        return suffix
    return ".png" if max(labelled.size) > MAX_JPEG_SIDE else ".jpg"


class PictureWriter(Writer):
    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        if not source.is_video:
            yield self._write_still
            return
        with ExitStack() as stack:

            @cache  # Opened at the first frame: an unreadable video has none.
            def video() -> Callable[[Pixels, float], None]:
                from yoloe_cache.media.video.writing import writing_video

                name = f"images/{fitted(source.stem, '.mp4')}.mp4"
                draft = stack.enter_context(self.folder.writing(name))
                return stack.enter_context(writing_video(draft))

            yield lambda labelled: video()(annotated(labelled), labelled.frame.duration)

    def _write_still(self, labelled: Labelled) -> None:
        source, suffix = labelled.frame.source, writable_suffix(labelled)
        name = source.name if suffix == source.suffix else fitted(source.stem, suffix) + suffix
        with self.folder.writing(f"images/{name}") as draft:
            draft.write_bytes(encoded(annotated(labelled), suffix))
