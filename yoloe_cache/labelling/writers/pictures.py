"""Annotated pictures and videos."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import cv2
from numpy.typing import NDArray

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.drawing import annotated
from yoloe_cache.labelling.sources import WRITABLE_SUFFIXES, Source
from yoloe_cache.labelling.writers.base import Writer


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
        video = cv2.VideoWriter()

        def write(labelled: Labelled) -> None:
            picture = annotated(labelled)
            if not source.is_video:
                name = source.name if source.suffix.lower() in WRITABLE_SUFFIXES else f"{source.stem}.jpg"
                with self.folder.writing(f"images/{name}", source) as draft:
                    draft.write_bytes(encoded(picture, "." + name.rpartition(".")[2]))
                return
            if not video.isOpened():
                draft = open_video.enter_context(self.folder.writing(f"images/{source.stem}.mp4", source))
                open_video.callback(video.release)
                if not video.open(
                    str(draft), cv2.VideoWriter.fourcc(*"mp4v"), labelled.frame.fps, labelled.size
                ):
                    raise OSError(f"The video for {source.path} can't be written in {self.folder.path}.")
            video.write(picture)

        with ExitStack() as open_video:
            yield write
