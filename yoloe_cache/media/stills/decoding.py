"""Which library reads which kind of file.

OpenCV reads what Ultralytics reads properly with it, so that the pixels are the same. Pillow reads AVIF, WebP
and, through pi-heif, HEIC, and the transparency that OpenCV drops. TIFF and raw files are in `tiff`.
"""

import io
import warnings
from typing import Any

import cv2
import numpy as np

from yoloe_cache.media.stills.flattening import Pixels, from_bands, from_pil, upright
from yoloe_cache.media.stills.headers import (
    JPEG_END,
    JPEG_START,
    PNG_END,
    header_of,
    is_whole_jpeg,
    orientation_of,
)
from yoloe_cache.media.stills.limits import UnreadableImageError, check_size

TIFF_STARTS = (b"II", b"MM")
MAX_MISSING_SHARE = 0.25  # Of a JPEG's picture. Beyond it, labels would say little about the photo.
FILLER = 128  # The grey with which libjpeg draws what is missing.


class TruncatedImageWarning(UserWarning):
    """A file lacks its end, and was read as far as it goes."""


def decode(data: bytes, name: str) -> Pixels:
    if data.startswith(TIFF_STARTS):
        from yoloe_cache.media.stills.tiff import decode_tiff

        return decode_tiff(data, name)
    if header := header_of(io.BytesIO(data), name):
        check_size(name, *header.size)
        if _needs_pillow(header, data):
            return from_pil(header, name)
    return _with_opencv(data, header, name)


def _needs_pillow(header: Any, data: bytes) -> bool:
    if header.format == "PNG":  # OpenCV overlooks a transparent grey, and refuses a file without its end.
        has_clear_grey = "transparency" in header.info and header.mode not in ("P", "RGB")
        return has_clear_grey or data.rfind(PNG_END) < 0
    return header.format in ("AVIF", "HEIF", "WEBP") or header.has_transparency_data


def _with_opencv(data: bytes, header: Any, name: str) -> Pixels:
    has_alpha = header and header.has_transparency_data
    lacks_end = header and data.startswith(JPEG_START) and not is_whole_jpeg(data)
    flags = cv2.IMREAD_UNCHANGED if has_alpha else cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
    bands = cv2.imdecode(np.frombuffer(data + JPEG_END if lacks_end else data, np.uint8), flags)
    if bands is None:
        raise ValueError("OpenCV can't decode it.")
    if lacks_end:
        _check_remains(bands, name)
    pixels = from_bands(bands, name)
    # OpenCV applies EXIF itself, except when it keeps alpha.
    return upright(pixels, orientation_of(header, data)) if has_alpha else pixels


def _check_remains(bands: Any, name: str) -> None:
    is_filler = (np.atleast_3d(bands) == FILLER).all(2)
    missing = max(is_filler.all(axis).mean() for axis in (0, 1))  # Rows, or columns if it was turned.
    if missing > MAX_MISSING_SHARE:
        raise UnreadableImageError(name, f"it is damaged: its end, {missing:.0%} of the picture, is missing")
    warnings.warn(
        f"{name} lacks its end, so it was read as far as it goes.", TruncatedImageWarning, stacklevel=1
    )
