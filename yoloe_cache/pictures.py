"""Files, PIL images and arrays as upright 8-bit BGR pixels, decoded only if somebody needs them."""

import io
import os
import re
import warnings
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from cache_core import make_key
from cache_core.files import user_path
from yoloe_cache.bit_depth import to_8_bits

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 4 * 10**9
DECODER = f"2 {cv2.__version__}"  # Changes whenever the same bytes may give other pixels.
_ORIENTATION = 0x0112
_PNG_METADATA = re.compile(b"eXIf|Raw profile type exif|tiff:Orientation")

Pixels = NDArray[np.uint8]


class UnreadableImageError(ValueError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"Can't read {name}: {cause}.")
        self.cause = cause


class Picture:
    """An image file, a PIL image, or a BGR array.

    `frame` counts the frames that were read before it from the same video, and is None for a still image.
    """

    def __init__(self, image: Any, frame: int | None = None) -> None:
        self.frame = frame
        self.name = "the image"
        self.file_bytes: bytes | None = None
        self._pixels: Pixels | None = None
        if isinstance(image, str | os.PathLike):
            self.name, path = os.fspath(image), user_path(image)
            if path.stat().st_size > MAX_FILE_BYTES:
                raise UnreadableImageError(self.name, f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
            self.file_bytes = path.read_bytes()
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

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Height and width. The image cache sets this and `digest` for a file that it has seen."""
        return self.pixels.shape[0], self.pixels.shape[1]

    @cached_property
    def digest(self) -> str:
        return pixel_digest(self.pixels)

    @cached_property
    def is_portable(self) -> bool:
        """Whether `file_bytes` are a JPEG or PNG that any loader reads as `pixels`, and so can be copied.

        Loaders differ on EXIF rotation, transparency, CMYK, deep pixels and animation.
        """
        data = self.file_bytes
        header = _header(data, self.name) if data else None
        if not data or not header or header.mode not in ("RGB", "L") or "transparency" in header.info:
            return False
        if header.format == "PNG":  # PIL would decode it to look for EXIF. Byte 24 is the bit depth.
            return data[24] == 8 and not header.is_animated and not _PNG_METADATA.search(data)
        return header.format in ("JPEG", "MPO") and not _is_turned(header)

    def batch_key(self) -> Hashable:
        """Images of different shapes would be padded differently than alone, and get other boxes."""
        return self.shape, self.frame is None

    def crop(self, left: int, top: int, right: int, bottom: int) -> "Picture":
        return _Crop(self, (slice(top, bottom), slice(left, right)))


class _Crop(Picture):
    """Is known by its picture's digest and its place, so a seen one needs no pixels either."""

    def __init__(self, whole: Picture, region: tuple[slice, slice]) -> None:
        self._whole, self._region = whole, region
        self.frame, self.name, self.file_bytes, self._pixels = whole.frame, whole.name, None, None
        self.shape = region[0].stop - region[0].start, region[1].stop - region[1].start

    @property
    def pixels(self) -> Pixels:
        return self._whole.pixels[self._region]

    @cached_property
    def digest(self) -> str:
        return make_key(self._whole.digest, repr([(side.start, side.stop) for side in self._region]))


def pixel_digest(pixels: NDArray[Any]) -> str:
    """BLAKE3, because SHA-256 would be a large part of a hit."""
    pixels = np.ascontiguousarray(pixels)
    digest = blake3(f"{pixels.shape} {pixels.dtype.str}\0".encode())
    digest.update(pixels.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        cause = f"it has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} in all"
        raise UnreadableImageError(name, cause)


def _decode(data: bytes, name: str) -> Pixels:
    header = _header(data, name)
    if header:
        check_size(name, *header.size)
    with suppress(cv2.error, OSError):
        # OpenCV may lack the first two, and version 4 doesn't turn a WebP upright.
        if header and (header.format in ("AVIF", "HEIF") or (header.format == "WEBP" and _is_turned(header))):
            return _as_pixels(header, name)
        # OpenCV can't drop a float TIFF's alpha. It turns a TIFF upright with any flags, but no other format.
        is_tiff = data.startswith((b"II", b"MM"))
        flags = cv2.IMREAD_UNCHANGED if is_tiff else cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        if pixels is not None:
            return _as_pixels(pixels, name)
    raise UnreadableImageError(name, "it is damaged, or not an image that can be read here")


def _header(data: bytes, name: str) -> Any:
    """A PIL image that has decoded nothing yet, if PIL knows the format."""
    from PIL import Image

    if data[4:8] == b"ftyp":
        with suppress(ModuleNotFoundError):
            import pi_heif

            pi_heif.register_heif_opener()
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(io.BytesIO(data))
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(name, f"it is over PIL.Image.MAX_IMAGE_PIXELS ({error})") from error
    except Exception:  # Ultralytics patches `open` to try a plug-in, which may be absent.
        return None


def _is_turned(image: Any) -> bool:
    return image.getexif().get(_ORIENTATION, 1) not in (0, 1)


def _as_pixels(image: Any, name: str) -> Pixels:
    if not isinstance(image, np.ndarray):
        from PIL import Image, ImageOps

        if not isinstance(image, Image.Image):
            raise TypeError(f"An image is a path, a PIL image or a BGR array, not {type(image).__name__}.")
        image = ImageOps.exif_transpose(image)
        is_deep = image.mode.startswith(("I", "F"))
        image = np.asarray(image) if is_deep else np.asarray(image.convert("RGB"))[..., ::-1]
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[2] > 4:
        raise ValueError(f"An image is an array of height x width x 3, not of shape {image.shape}.")
    image = np.atleast_3d(image)
    image = to_8_bits(image[..., : 3 if image.shape[2] > 2 else 1], name)  # Without alpha.
    return np.ascontiguousarray(image if image.shape[2] == 3 else image.repeat(3, 2))
