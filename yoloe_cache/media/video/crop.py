"""The margins that a container tells players to hide: MOV's clean aperture, or Matroska's PixelCrop.

FFmpeg reads and checks both, but PyAV doesn't show the result. So FFmpeg writes the stream's description out
again, as a small header in memory, and the margins are read from that.
"""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

import av

_PARENT_IDS = {0x18538067, 0x1654AE6B, 0xAE, 0xE0}  # Segment, Tracks, TrackEntry and Video.
_MARGIN_IDS = 0x54CC, 0x54BB, 0x54DD, 0x54AA
_CLAP_BOX = b"\0\0\0\x28clap"  # Then the size and the offset of the centre, as four fractions.


class Crop(NamedTuple):
    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0

    @classmethod
    def of(cls, stream: av.VideoStream) -> Self:
        # Neither container can hold every codec.
        if header := _header(stream, "matroska"):
            elements = dict(_elements(header))
            return cls(*(int.from_bytes(elements.get(id_, b"")) for id_ in _MARGIN_IDS))
        _, is_cropped, box = _header(stream, "mov", movflags="empty_moov").partition(_CLAP_BOX)
        if not is_cropped:
            return cls()
        fractions = struct.iter_unpack(">ii", box[:32])
        width, height, across, down = (numerator / denominator for numerator, denominator in fractions)
        x, y = (stream.codec_context.width - width) / 2, (stream.codec_context.height - height) / 2
        return cls(*(max(round(margin), 0) for margin in (x + across, y + down, x - across, y - down)))


def _header(stream: av.VideoStream, container: str, **options: str) -> bytes:
    """Return a file that describes the stream and has no frames, or nothing if the codec doesn't fit."""
    header = io.BytesIO()
    try:
        with av.open(header, "w", container, container_options=options) as copy:
            copy.add_stream_from_template(stream, opaque=True)
            copy.start_encoding()
    except (av.FFmpegError, ValueError):
        return b""
    return header.getvalue()


def _elements(header: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the id and content of each EBML element on the way to the video's settings."""
    file = io.BytesIO(header)
    while id_ := int.from_bytes(_read_number(file)):
        size = _read_number(file)
        if id_ not in _PARENT_IDS:  # A parent's children follow it directly.
            yield id_, file.read(int.from_bytes(size) - (1 << 7 * len(size)))


def _read_number(file: io.BytesIO) -> bytes:
    """The first byte has a leading zero bit for each byte that follows."""
    first = file.read(1)
    return first and first + file.read(8 - first[0].bit_length())
