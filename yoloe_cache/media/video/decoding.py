"""A video file's frames in order, on a clock that starts at 0 and never runs backwards."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition

from cache_core.budget import MB
from yoloe_cache.media.pictures import MAX_PIXELS, check_size

NOT_A_VIDEO = "it is damaged, or not a video that can be read here"
DEFAULT_FPS = 30
MAX_FPS = 1000  # A rate from here up is a container's clock, not its frames'.
MAX_GAP_SECONDS = 10  # In a format whose clock may jump, as in FFmpeg's own tool.
MAX_HELD_BYTES = 128 * MB
THREADS = 4  # Fixed, because what survives of a damaged video depends on it.

# Formats that hold their own frames. Playlists, such as hls and concat, would open other files and addresses.
_FORMATS = (
    "mov,matroska,avi,asf,flv,mpegts,mpeg,ogg,mxf,dv,rm,dhav,nut,ivf,gif,apng,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo,mjpeg,mpjpeg,jpeg_pipe,png_pipe,webp_pipe"
)
# Where each packet is one frame and carries its time, so that frames can be counted without decoding them.
_COUNTABLE_FORMATS = {"mov", "matroska"}
_COUNTABLE_CODECS = {"h264", "hevc", "vp9", "av1", "mpeg4", "prores", "mjpeg"}
# Before PyAV 19, which dropped this argument, a title that isn't UTF-8 keeps the file from opening.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}

Packet = Any  # `av.Packet` is generic only in newer releases.


class Timed(NamedTuple):
    frame: av.VideoFrame
    number: int
    seconds: float


@contextmanager
def opened(path: str) -> Iterator["Video"]:
    # As a stream, because FFmpeg would read a name such as "concat:a" or "%d.avi" as an instruction.
    with Path(path).open("rb") as file:
        limits = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        try:
            container = av.open(file, "r", container_options=limits, **_ANY_TAGS)
        except (av.FFmpegError, OSError) as error:  # The latter from a seek in an empty file.
            raise ValueError(NOT_A_VIDEO) from error
        with container:
            try:
                yield Video(path, container)
            except av.FFmpegError as error:
                raise ValueError(f"its frames can't be converted ({error.strerror})") from error


class Video:
    """Can be read once."""

    def __init__(self, path: str, container: InputContainer) -> None:
        streams = [
            candidate
            for candidate in container.streams.video
            if not candidate.disposition & Disposition.attached_pic
        ]
        if not streams:
            raise ValueError("it has sound but no video" if container.streams.audio else NOT_A_VIDEO)
        best = container.streams.best("video")
        self.stream = stream = next((candidate for candidate in streams if candidate is best), streams[0])
        if not stream.codec_context:
            raise ValueError("its video is in a codec that can't be read here")
        check_size(path, stream.codec_context.width, stream.codec_context.height)
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", THREADS
        rates = stream.guessed_rate, stream.average_rate
        self.step = 1 / float(next((rate for rate in rates if rate and 0 < rate < MAX_FPS), DEFAULT_FPS))
        self.is_damaged = False
        self.seconds_read = 0.0  # To the end of the latest frame, and at last to the end of the sound too.
        self._container, self._format = container, container.format.name.partition(",")[0]
        self._tick = float(stream.time_base or 0)
        self._sound_end = float("-inf")

    @property
    def claimed_seconds(self) -> float:
        """Return the length that the file claims, which is 0 for a recording that was never finalized."""
        if self._format == "avi":  # Its duration is estimated from the file's size, and so hides a cut.
            return self.stream.frames * self._tick
        if self.stream.duration:
            return self.stream.duration * self._tick
        return ((self._container.duration or 0) - max(self._container.start_time or 0, 0)) / av.time_base

    def frames(self, origin: int | None = None, start: float = 0) -> Generator[Timed, None, None]:
        """Given `origin`, the first frame's timestamp, it may leave out frames before `start`."""
        packets, number, first = self._packets(), 0, None
        zero = previous = None
        codec = self.stream.codec_context.codec.canonical_name
        if start and origin is not None and self._format in _COUNTABLE_FORMATS and codec in _COUNTABLE_CODECS:
            packets, number, first = self._skip(packets, origin, origin + start / self._tick)
            zero = origin * self._tick
        may_jump = self._format in ("mpegts", "mpeg")  # Recordings in these are joined end to end.
        for frame in self._decode(packets):
            # These two store only the order of decoding.
            stamp = frame.dts if self._format in ("avi", "asf") else frame.pts
            if first is not None and stamp is not None and stamp < first:
                continue
            seconds = self.seconds_read
            if stamp is not None:
                time = stamp * self._tick
                if zero is None or (may_jump and not 0 < time - zero - (previous or 0) < MAX_GAP_SECONDS):
                    zero = time - seconds
                seconds = time - zero
            previous = seconds = round(max(seconds, previous or 0), 6)
            length = (frame.duration or 0) * self._tick
            self.seconds_read = seconds + (length if length > 1 / MAX_FPS else self.step)
            yield Timed(frame, number, seconds)
            number += 1
        if zero is not None and not may_jump:
            self.seconds_read = max(self.seconds_read, self._sound_end - zero)

    def _packets(self) -> Iterator[Packet]:
        try:
            for packet in self._container.demux([self.stream, *self._container.streams.audio]):
                if packet.stream is self.stream:
                    self.is_damaged |= packet.is_corrupt
                    # Half a packet would take with it the good frames that other threads are decoding.
                    if packet.size and not (packet.is_corrupt and self._format == "mov"):
                        yield packet
                elif packet.pts is not None:
                    self._sound_end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
        except (av.FFmpegError, IndexError):  # The latter when damage looks like a new stream.
            self.is_damaged = True

    def _decode(self, packets: Iterator[Packet]) -> Iterator[av.VideoFrame]:
        for packet in chain(packets, [None]):
            try:
                frames = self.stream.codec_context.decode(packet)
            except av.FFmpegError:
                self.is_damaged = True
            else:
                self.is_damaged |= any(frame.is_corrupt for frame in frames)
                yield from frames

    @staticmethod
    def _skip(packets: Iterator[Packet], origin: int, start: float) -> tuple[Iterator[Packet], int, int]:
        """Return the packets from the last keyframe before `start`, and that frame's number and timestamp.

        Earlier packets are counted. A seek would lose the number, unless the frame rate is constant.
        """
        held: list[Packet] = []
        first, number, count, size = origin, 0, 0, 0
        for packet in packets:
            if packet.is_keyframe and packet.pts is not None and origin < packet.pts <= start:
                held, first, number, size = [], packet.pts, count, 0
            held.append(packet)
            size += packet.size
            if packet.pts is None or (packet.is_keyframe and packet.pts > start) or size > MAX_HELD_BYTES:
                break
            if packet.pts >= origin and not packet.is_discard:
                count += 1
                number += packet.pts < first  # In an open GOP, it follows the keyframe but is shown before.
        return chain(held, packets), number, first
