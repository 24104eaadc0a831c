"""Files, uploads, PIL images and arrays as upright 8-bit BGR pixels, decoded only if somebody needs them."""

import inspect
import io
import os
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from typing import Any

import cv2
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from cache_core import make_key
from cache_core.files import user_path
from yoloe_cache.media.stills import headers
from yoloe_cache.media.stills.decoding import decode
from yoloe_cache.media.stills.flattening import Pixels, from_array, from_pil
from yoloe_cache.media.stills.limits import MAX_FILE_BYTES, MAX_PIXELS, UnreadableImageError, check_size
from yoloe_cache.media.stills.outdated import PIXELS_VERSION
from yoloe_cache.media.streams import unlocked_property

__all__ = [
    "MAX_PIXELS",
    "PIXELS_VERSION",
    "Picture",
    "Pixels",
    "UnreadableImageError",
    "check_size",
    "decoder_versions",
    "pixel_digest",
]

_LOSSY_DECODERS = ("pillow", "pi-heif", "rawpy")  # Another release of these may give other pixels.


@cache
def decoder_versions() -> str:
    from importlib.metadata import version  # Slow, and only the image cache asks.

    return " ".join([str(PIXELS_VERSION), cv2.__version__, *map(version, _LOSSY_DECODERS)])


class Picture:
    """An image as a path, a file's bytes, an open binary file, a PIL image, or a BGR array.

    `frame` counts the frames that were read before it from the same video, and is None for a still image.
    """

    def __init__(self, image: Any, frame: int | None = None) -> None:
        self.frame = frame
        self.name = "the image"
        self.file_bytes: bytes | None = None
        self._pixels: Pixels | None = None
        if isinstance(image, str | os.PathLike):
            self.name, path = os.fspath(image), user_path(image)
            _check_length(path.stat().st_size, self.name)
            self.file_bytes = path.read_bytes()
        elif isinstance(image, bytes | bytearray | memoryview):
            _check_length(memoryview(image).nbytes, self.name)
            self.file_bytes = bytes(image)
        elif hasattr(image, "read"):
            self.file_bytes = _read_upload(image, self.name)
        else:
            self._pixels = _as_pixels(image, self.name)

    @property
    def pixels(self) -> Pixels:
        if self._pixels is None:
            self._pixels = _decode(self.file_bytes or b"", self.name)
        return self._pixels

    @property
    def nbytes(self) -> int:
        """The memory that it holds now."""
        return len(self.file_bytes or b"") + (0 if self._pixels is None else self._pixels.nbytes)

    @unlocked_property
    def shape(self) -> tuple[int, int]:
        """Height and width. The image cache sets this and `digest` for a file that it has seen."""
        return self.pixels.shape[0], self.pixels.shape[1]

    @unlocked_property
    def digest(self) -> str:
        return pixel_digest(self.pixels)

    @unlocked_property
    def is_portable(self) -> bool:
        """Whether `file_bytes` are a JPEG or PNG that any loader reads as `pixels`, and so can be copied."""
        return self.file_bytes is not None and headers.is_portable(self.file_bytes, self.name)

    def batch_key(self) -> Hashable:
        """Images of different shapes would be padded differently than alone, and get other boxes."""
        return self.shape, self.frame is None

    def crop(self, left: int, top: int, right: int, bottom: int) -> "Picture":
        return _Crop(self, (slice(top, bottom), slice(left, right)))


class _Crop(Picture):
    """A part of a picture. Its digest comes from the whole's and its place, so a seen one needs no pixels."""

    def __init__(self, whole: Picture, region: tuple[slice, slice]) -> None:
        self._whole, self._region = whole, region
        self.frame, self.name, self.file_bytes, self._pixels = whole.frame, whole.name, None, None
        self.shape = region[0].stop - region[0].start, region[1].stop - region[1].start

    @property
    def pixels(self) -> Pixels:
        return self._whole.pixels[self._region]

    @unlocked_property
    def digest(self) -> str:
        return make_key(self._whole.digest, repr([(side.start, side.stop) for side in self._region]))


def pixel_digest(pixels: NDArray[Any]) -> str:
    """Hash pixels with BLAKE3, because SHA-256 would be a large part of a hit."""
    pixels = np.ascontiguousarray(pixels)
    digest = blake3(f"{pixels.shape} {pixels.dtype.str}\0".encode())
    digest.update(pixels.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _check_length(length: int, name: str) -> None:
    if length > MAX_FILE_BYTES:
        raise UnreadableImageError(name, f"it is over the limit of {MAX_FILE_BYTES:,} bytes")


def _read_upload(file: Any, name: str) -> bytes:
    """Read from the start, as Pillow does, because a file that was just written or checked is at its end."""
    if inspect.iscoroutinefunction(file.read):
        raise TypeError("This upload is read asynchronously. Give `await upload.read()` as the image.")
    if isinstance(file, io.TextIOBase):
        raise TypeError('This file is open as text. Open an image with the mode "rb".')
    if isinstance(file, cv2.VideoCapture):
        raise TypeError("This is a camera or a video, not an image. Give each frame that it reads.")
    with suppress(AttributeError, OSError):  # A pipe or a request's body can't go back.
        file.seek(0)
    data = io.BytesIO()
    while chunk := file.read(2**20):
        data.write(chunk)
        _check_length(data.tell(), name)
    return data.getvalue()


def _decode(data: bytes, name: str) -> Pixels:
    try:
        return decode(data, name)
    except (UnreadableImageError, ImportError, Warning):
        raise
    except Exception as error:  # Given a damaged file, decoders raise errors of every kind.
        raise UnreadableImageError(name, "it is damaged, or not an image that can be read here") from error


def _as_pixels(image: Any, name: str) -> Pixels:
    if isinstance(image, np.ndarray):
        return from_array(image, name)
    from PIL import Image

    if not isinstance(image, Image.Image):
        raise TypeError(
            f"An image is a path, a PIL image, a BGR array, bytes or a file, not {type(image).__name__}."
        )
    return from_pil(image, name)
