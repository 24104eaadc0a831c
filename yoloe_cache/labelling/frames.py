"""Decoding sources into upright frames."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2

from yoloe_cache.labelling.sources import Source
from yoloe_cache.pictures import Picture, UnreadableImageError, check_size

DEFAULT_FPS = 30.0


class Frame(NamedTuple):
    source: Source
    picture: Picture
    number: int | None = None  # In a video, from 0.
    fps: float = DEFAULT_FPS

    @property
    def seconds(self) -> float | None:
        return None if self.number is None else self.number / self.fps


class Fault(NamedTuple):
    source: Source
    cause: str


def count_frames(source: Source) -> int:
    """What a video claims, which may be wrong."""
    if not source.is_video:
        return 1
    with _opened(source) as video:
        return max(int(video.get(cv2.CAP_PROP_FRAME_COUNT)), 1)


def read_frames(sources: Iterable[Source], read: Callable[[str], Picture]) -> Iterator[Frame | Fault]:
    for source in sources:
        try:
            yield from _video(source) if source.is_video else [Frame(source, read(source.path))]
        except UnreadableImageError as error:
            yield Fault(source, error.cause)
        except ValueError as error:
            yield Fault(source, str(error))
        except OSError as error:
            yield Fault(source, error.strerror or str(error))


def _video(source: Source) -> Iterator[Frame]:
    with _opened(source) as video:
        check_size(
            source.path, int(video.get(cv2.CAP_PROP_FRAME_WIDTH)), int(video.get(cv2.CAP_PROP_FRAME_HEIGHT))
        )
        fps, claimed, count = video.get(cv2.CAP_PROP_FPS), video.get(cv2.CAP_PROP_FRAME_COUNT), 0
        while (image := video.read()[1]) is not None:
            yield Frame(source, Picture(image, count), count, fps if 0 < fps < 1000 else DEFAULT_FPS)
            count += 1
    if not count:
        raise ValueError("it is damaged, or not a video that can be read here")
    if count < 0.9 * claimed:  # No fault, because some formats only estimate their length.
        warnings.warn(f"{source.path!r} ended after {count:,} of {claimed:,.0f} frames.", stacklevel=1)


@contextmanager
def _opened(source: Source) -> Iterator[cv2.VideoCapture]:
    # As a stream, because FFmpeg would read a name such as "concat:a" or "%d.avi" as an instruction.
    try:
        file = Path(source.path).open("rb")  # noqa: SIM115
    except OSError:
        yield cv2.VideoCapture()
        return
    with file:
        video = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
        try:
            yield video
        finally:
            video.release()
