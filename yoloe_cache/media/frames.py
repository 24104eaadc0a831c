"""Decoding sources into upright frames."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple, TypeVar

from yoloe_cache.media.kinds import WHOLE, Clip
from yoloe_cache.media.pictures import Picture, UnreadableImageError
from yoloe_cache.media.sources import Source
from yoloe_cache.media.streams import in_parallel

T = TypeVar("T")


class Frame(NamedTuple):
    source: Source
    picture: Picture
    number: int | None = None  # Among all of a video's frames, from 0.
    seconds: float | None = None  # Since the video's first frame.
    duration: float = 0.0  # The seconds that it stands for. A clip's frames add up to the clip's length.

    @property
    def nbytes(self) -> int:
        return self.picture.nbytes


class Fault(NamedTuple):
    source: Source
    cause: str


def count_frames(source: Source, clip: Clip = WHOLE) -> int:
    """Count the frames that a source claims to have, which may be wrong."""
    if not source.is_video:
        return 1
    try:
        from yoloe_cache.media.video.reading import estimate_frames

        return estimate_frames(source.path, clip)
    except (ValueError, OSError):  # Reading it will report the cause.
        return 1


def read_frames(
    sources: Iterable[Source], read: Callable[[str], Picture], clip: Clip = WHOLE
) -> Iterator[Frame | Fault]:
    """Yield each source's frames, or its fault. The same sources and clip always give the same frames."""
    for source in sources:
        try:
            yield from _video(source, clip) if source.is_video else [Frame(source, read(source.path))]
        except UnreadableImageError as error:
            yield Fault(source, error.cause)
        except ValueError as error:
            yield Fault(source, str(error).removesuffix("."))
        except OSError as error:
            yield Fault(source, error.strerror or str(error))


def read_in_parallel(read: Callable[[Source], Iterable[T]], sources: Iterable[Source]) -> Iterator[T]:
    """Yield what `read` gives for each source, in order. Images are read several at once."""
    for is_video, alike in groupby(sources, lambda source: source.is_video):
        if is_video:
            yield from chain.from_iterable(map(read, alike))
        else:
            yield from in_parallel(lambda source: next(iter(read(source))), alike)


def _video(source: Source, clip: Clip) -> Iterator[Frame]:
    from yoloe_cache.media.video.reading import read_video

    for count, (pixels, number, seconds, duration) in enumerate(read_video(source.path, clip)):
        yield Frame(source, Picture(pixels, count), number, seconds, duration)
