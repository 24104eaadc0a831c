"""MP4 files that browsers play: H.264 in yuv420p, with the index at the front."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from yoloe_cache.media.pictures import Pixels

TICKS_A_SECOND = 90_000  # Whole ticks for a frame at all the usual rates.
MAX_SIDE = 8192  # Larger frames are scaled down.
MAX_FRAME_TICKS = 3600 * TICKS_A_SECOND  # A longer frame is repeated: MP4 has 31 bits for its length.
MAX_REPEATS = 1000
_BT709, _LIMITED_RANGE = 1, 1


@contextmanager
def writing_video(path: Path) -> Iterator[Callable[[Pixels, float], None]]:
    """Yield a function that takes a picture and the seconds to show it. The first sets the video's size."""
    try:
        with av.open(str(path.absolute()), "w", "mp4", container_options={"movflags": "+faststart"}) as file:
            encoder = _Encoder(file)
            yield encoder.add
            encoder.flush()
    except av.FFmpegError as error:
        raise OSError(f"A video can't be written in {path.parent}: {error.strerror}.") from error


class _Encoder:
    def __init__(self, file: av.container.OutputContainer) -> None:
        self._file = file
        self._stream: av.VideoStream | None = None
        self._seconds, self._ticks = 0.0, 0
        self._lengths: dict[int | None, int] = {}  # By timestamp, because the encoder drops them.

    def add(self, pixels: Pixels, seconds: float) -> None:
        stream = self._stream = self._stream or self._new_stream(pixels, seconds)
        codec = stream.codec_context
        frame = av.VideoFrame.from_ndarray(_fitted(pixels, codec.width, codec.height), "bgr24")
        frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        frame.time_base = Fraction(1, TICKS_A_SECOND)
        self._seconds += seconds
        end = max(round(self._seconds * TICKS_A_SECOND), self._ticks + 1)
        for start in range(self._ticks, end, MAX_FRAME_TICKS)[:MAX_REPEATS]:
            frame.pts, self._lengths[start] = start, min(end - start, MAX_FRAME_TICKS)
            self._encode(stream, frame)
        self._ticks = end

    def flush(self) -> None:
        if self._stream:
            self._encode(self._stream, None)

    def _new_stream(self, pixels: Pixels, seconds: float) -> av.VideoStream:
        rate = Fraction(1 / min(max(seconds, 1 / 240), 1)).limit_denominator(1001)  # Only a hint.
        # B-frames would make the length wrong at a variable frame rate.
        stream = self._file.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20", "bf": "0"})
        scale = min(MAX_SIDE / max(pixels.shape), 1)
        codec = stream.codec_context
        codec.height, codec.width = ((int(side * scale) + 1) // 2 * 2 or 2 for side in pixels.shape[:2])
        codec.pix_fmt, codec.thread_type = "yuv420p", "AUTO"
        codec.time_base = stream.time_base = Fraction(1, TICKS_A_SECOND)
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        return stream

    def _encode(self, stream: av.VideoStream, frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = self._lengths.pop(packet.pts)
            self._file.mux(packet)


def _fitted(pixels: Pixels, width: int, height: int) -> Pixels:
    """Fit a frame to the video: an odd side repeats its last line, and another size gets black bars."""
    down, across = height - pixels.shape[0], width - pixels.shape[1]
    if down == across == 0:
        return pixels
    if {down, across} <= {0, 1}:
        return np.pad(pixels, [(0, down), (0, across), (0, 0)], "edge")
    scale = min(height / pixels.shape[0], width / pixels.shape[1])
    rows, columns = (max(round(side * scale), 1) for side in pixels.shape[:2])
    canvas, top, left = np.zeros((height, width, 3), np.uint8), (height - rows) // 2, (width - columns) // 2
    scaled = cv2.resize(pixels, (columns, rows), interpolation=cv2.INTER_AREA)
    canvas[top : top + rows, left : left + columns] = scaled
    return canvas
