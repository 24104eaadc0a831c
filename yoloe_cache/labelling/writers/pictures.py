"""Annotated pictures and videos."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import cv2
from numpy.typing import NDArray

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.drawing import annotated
from yoloe_cache.labelling.media import WRITABLE_SUFFIXES
from yoloe_cache.labelling.sources import Source
from yoloe_cache.labelling.writers.base import Writer
from yoloe_cache.pictures import Pixels


def encoded(image: NDArray[Any], suffix: str, *options: int) -> bytes:
    succeeded, data = cv2.imencode(suffix, image, options)
    if not succeeded:
        raise ValueError(
            f"An image of {image.shape[1]:,} x {image.shape[0]:,} pixels can't be saved as {suffix}."
        )
    return data.tobytes()


class PictureWriter(Writer):
    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        if not source.is_video:
            yield self._write_still
            return
        with ExitStack() as stack:

            @cache  # Opened at the first frame: an unreadable video has none.
            def video() -> Callable[[Pixels, float], None]:
                from yoloe_cache.labelling.video.writing import writing_video

                draft = stack.enter_context(self.folder.writing(f"images/{source.stem}.mp4", source))
                return stack.enter_context(writing_video(draft))

            yield lambda labelled: video()(annotated(labelled), labelled.frame.duration)

    def _write_still(self, labelled: Labelled) -> None:
        source = labelled.frame.source
        name = source.name if source.suffix.lower() in WRITABLE_SUFFIXES else f"{source.stem}.jpg"
        with self.folder.writing(f"images/{name}", source) as draft:
            draft.write_bytes(encoded(annotated(labelled), "." + name.rpartition(".")[2]))
