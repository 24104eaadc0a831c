"""What a file says of itself, before any pixel is decoded."""

import io
import os
import warnings
from typing import IO, Any

from cache_core.files import user_path
from cache_core.forks import ForkSafeLock
from yoloe_cache.media.stills.limits import UnreadableImageError

JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
PNG_START, PNG_END = b"\x89PNG", b"IEND\xaeB`\x82"
_ORIENTATION = 0x0112
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"tiff:Orientation")
_filters = ForkSafeLock()  # Threads that overlap in `catch_warnings` would restore each other's filters.


def header_of(file: IO[bytes], name: str) -> Any:
    """Return a PIL image that has decoded nothing yet, or None if Pillow doesn't know the format."""
    from PIL import Image

    if file.read(8)[4:] == b"ftyp":
        import pi_heif

        pi_heif.register_heif_opener()
    try:
        with _filters, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(file)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(name, f"it is over PIL.Image.MAX_IMAGE_PIXELS ({error})") from error
    except Exception:  # Each plug-in has errors of its own, and Ultralytics patches `open` to try more.
        return None


def is_image_file(path: str | os.PathLike[str]) -> bool:
    """Tell whether a file starts as an image does, whatever its name says."""
    if not user_path(path).is_file():
        return False
    with user_path(path).open("rb") as file:
        header = header_of(file, os.fspath(path))
    return bool(header) and header.format != "MPEG"


def orientation_of(header: Any, data: bytes) -> int:
    if header.format == "PNG" and not _may_be_turned(data):  # Pillow would decode it to look.
        return 1
    return header.getexif().get(_ORIENTATION) or 1


def _may_be_turned(png: bytes) -> bool:
    return any(mark in png for mark in _PNG_METADATA)


def is_whole_jpeg(data: bytes) -> bool:
    """Tell whether a JPEG's picture has its end marker. A thumbnail may come before, and a video after."""
    from PIL.JpegImagePlugin import JpegImageFile

    if not data.startswith(JPEG_START):
        return False
    if data.endswith(JPEG_END):
        return True
    try:
        JpegImageFile(file := io.BytesIO(data))  # It reads up to the pixels.
    except (OSError, SyntaxError):
        return False
    return data.find(JPEG_END, file.tell()) > 0


def is_portable(data: bytes, name: str) -> bool:
    """Tell whether this is a JPEG or PNG that all loaders read alike.

    They differ on EXIF rotation, transparency, CMYK, deep pixels, animation and a missing end.
    """
    header = header_of(io.BytesIO(data), name)
    if not header or header.mode not in ("RGB", "L") or header.has_transparency_data:
        return False
    if header.format == "PNG":  # Byte 24 is the bit depth.
        is_plain = data[24] == 8 and not header.is_animated and data.rfind(PNG_END) > 0
        return is_plain and not _may_be_turned(data)
    return is_whole_jpeg(data) and orientation_of(header, data) == 1
