"""The frames of a clip, each with its number and time."""

import math
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from av import VideoFrame

from yoloe_cache.media.kinds import Clip
from yoloe_cache.media.pictures import Pixels
from yoloe_cache.media.video.decoding import NOT_A_VIDEO, Video, opened
from yoloe_cache.media.video.display import Display


class Shown(NamedTuple):
    pixels: Pixels
    number: int
    seconds: float
    duration: float


def estimate_frames(path: str, clip: Clip) -> int:
    with opened(path) as video:
        seconds = min(video.claimed_seconds, clip.end or math.inf) - clip.start
        return max(math.ceil(round(seconds / video.step) / clip.stride), 1)


def read_video(path: str, clip: Clip) -> Iterator[Shown]:
    """A frame is held back until the next is known, because it stands for the time until then."""
    with opened(path) as video, closing(video.frames()) as frames:
        if not (first := next(frames, None)):
            raise ValueError(NOT_A_VIDEO)
        display, origin = Display.of(video.stream, first.frame), first.frame.pts

    held: tuple[VideoFrame, int, float] | None = None
    since, end, count = clip.start, clip.end or math.inf, 0
    with opened(path) as video:
        for frame, number, seconds in video.frames(origin, clip.start):
            if seconds >= end:
                break
            if seconds < clip.start:
                continue
            if count % clip.stride == 0:
                if held:
                    yield Shown(display.pixels(held[0]), *held[1:], seconds - since)
                    since = seconds
                held = frame, number, seconds
            count += 1
        else:
            end = min(end, video.seconds_read)
            _warn_if_cut_off(path, video)
        if video.is_damaged:
            warnings.warn(f"{path!r} is damaged, so some frames are missing or spoilt.", stacklevel=1)
        if not held:
            raise ValueError(f"it has no frame between {clip.start:g} s and {_ending(clip, end)}")
        yield Shown(display.pixels(held[0]), *held[1:], end - since)


def _ending(clip: Clip, end: float) -> str:
    return f"{end:g} s" if end == clip.end else f"its end, at {end:g} s"


def _warn_if_cut_off(path: str, video: Video) -> None:
    """Warn of a video that ends early. It is no fault, because some formats only estimate their length."""
    if video.seconds_read < 0.95 * video.claimed_seconds - video.step:
        warnings.warn(
            f"{path!r} ended after {video.seconds_read:,.1f} of {video.claimed_seconds:,.1f} s.", stacklevel=1
        )
