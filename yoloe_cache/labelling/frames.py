"""Decoding sources into upright frames, a little ahead of the detector."""

import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
from numpy.typing import NDArray
from PIL import Image

from yoloe_cache import upstream
from yoloe_cache.labelling.sources import Source

MAX_PIXELS = 250_000_000
FRAMES_AHEAD = 4
DEFAULT_FPS = 30.0


class Frame(NamedTuple):
    source: Source
    image: NDArray[Any]
    number: int | None = None  # In a video, from 0.
    fps: float = DEFAULT_FPS


class Fault(NamedTuple):
    source: Source
    cause: str


def count_frames(source: Source) -> int:
    """What a video claims, which may be wrong."""
    if not source.is_video:
        return 1
    with _opened(source) as video:
        return max(int(video.get(cv2.CAP_PROP_FRAME_COUNT)), 1)


def read_ahead(sources: Iterable[Source]) -> Generator[Frame | Fault, None, None]:
    frames = (frame for source in sources for frame in _decode(source))
    decoder = ThreadPoolExecutor(1)
    try:
        waiting = deque(decoder.submit(next, frames, None) for _ in range(FRAMES_AHEAD))
        while frame := waiting.popleft().result():
            waiting.append(decoder.submit(next, frames, None))
            yield frame
    finally:
        decoder.shutdown(cancel_futures=True)


def _decode(source: Source) -> Iterator[Frame | Fault]:
    try:
        yield from _video(source) if source.is_video else [Frame(source, _image(source))]
    except ValueError as error:
        yield Fault(source, str(error))
    except OSError as error:
        yield Fault(source, error.strerror or str(error))


def _image(source: Source) -> NDArray[Any]:
    damaged = ValueError("it is damaged, or not an image that can be read here")
    with Path(source.path).open("rb") as file:
        try:
            width, height = Image.open(file).size  # Reads only the header.
        except Exception as error:  # Ultralytics has patched this to try a plug-in, which may be absent.
            raise damaged from error
    _check_size(width, height)
    try:
        image: NDArray[Any] | None = upstream.imread(source.path)
    except cv2.error as error:
        raise damaged from error
    if image is None:
        raise damaged
    return image


def _video(source: Source) -> Iterator[Frame]:
    with _opened(source) as video:
        _check_size(int(video.get(cv2.CAP_PROP_FRAME_WIDTH)), int(video.get(cv2.CAP_PROP_FRAME_HEIGHT)))
        fps, claimed, count = video.get(cv2.CAP_PROP_FPS), video.get(cv2.CAP_PROP_FRAME_COUNT), 0
        while (image := video.read()[1]) is not None:
            yield Frame(source, image, count, fps if 0 < fps < 1000 else DEFAULT_FPS)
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


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} in all")
