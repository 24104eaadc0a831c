"""A data set's own images: their names, and files in which a loader sees what the model saw."""

import io
import re
from collections.abc import Callable
from contextlib import suppress

import cv2
import numpy as np

from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.splits import name_digest
from yoloe_cache.labelling.writers.file_names import DIGEST_LENGTH, READABLE_LENGTH
from yoloe_cache.labelling.writers.pictures import encoded
from yoloe_cache.media.stills.headers import PNG_START, header_of, is_whole_jpeg

JPEG_SUFFIXES = {".jpg", ".jpeg"}
LOSSLESS_SUFFIXES = {".bmp", ".jp2", ".png", ".tif", ".tiff"}
SAMPLES_PER_PIXEL = 277  # A TIFF tag.
OPENCV_COMPRESSIONS = ("raw", "packbits", "jpeg", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate")


def nested_stem(record: Record) -> str:
    """Name a frame by its place in the source tree, in which a video is a folder."""
    source = record.source
    return source.stem if record.number is None else f"{source.name}/{record.number:06}"


def flat_stem(record: Record) -> str:
    """Give a frame a unique name with no folders. Only the added parts hold "--", so none can clash."""
    stem = record.source.stem
    word = re.sub(r"[^\w.-]+|--+", "_", stem)[-READABLE_LENGTH:].lstrip(".-")
    if word != stem:
        word = f"{word or '_'}--{name_digest(stem)[:DIGEST_LENGTH]}"
    return word if record.number is None else f"{word}--{record.number:06}"


def common_suffix(record: Record) -> str:
    """Choose JPEG or PNG for a frame's copy, because every loader reads them."""
    suffix = record.source.suffix.lower()
    if record.number is None and suffix in JPEG_SUFFIXES:
        return suffix
    return ".png" if record.number is None and suffix in LOSSLESS_SUFFIXES else ".jpg"


def suits_any_loader(labelled: Labelled, suffix: str) -> bool:
    """Tell whether the source is a plain file of the type that the suffix claims."""
    picture = labelled.frame.picture
    is_png = (picture.file_bytes or b"").startswith(PNG_START)
    return picture.is_portable and is_png == (suffix == ".png")


def suits_ultralytics(labelled: Labelled, suffix: str) -> bool:
    """Tell whether Ultralytics would accept the source's own file, and see what the model saw.

    It reads EXIF as we do, but ignores transparency, and takes a deep image's high byte.
    """
    source, picture = labelled.frame.source, labelled.frame.picture
    data = picture.file_bytes
    if not data or suffix != source.suffix:
        return False
    if picture.is_portable or is_whole_jpeg(data):
        return True
    header = header_of(io.BytesIO(data), picture.name)  # It checks each image with Pillow.
    if not header or header.format not in ("AVIF", "BMP", "JPEG2000", "PNG", "TIFF", "WEBP"):
        return False
    if header.format == "AVIF":  # It reads these with Pillow too.
        return suffix.lower() == ".avif" and not header.has_transparency_data
    if header.format == "TIFF":  # OpenCV prints an error for a TIFF that it can't read.
        is_known = (
            header.info["compression"] in OPENCV_COMPRESSIONS and header.tag_v2.get(SAMPLES_PER_PIXEL, 1) <= 4
        )
        if header.is_animated or not is_known:
            return False
    # It takes a colour TIFF's samples as they are.
    flags = cv2.IMREAD_UNCHANGED if header.format == "TIFF" and header.mode == "RGB" else cv2.IMREAD_COLOR
    with suppress(cv2.error):
        theirs = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        if theirs is not None:
            return np.array_equal(theirs // 256 if theirs.dtype == np.uint16 else theirs, picture.pixels)
    return False


def write_image(
    folder: OutputFolder,
    name: str,
    labelled: Labelled,
    can_copy: Callable[[Labelled, str], bool] = suits_any_loader,
) -> None:
    """Write the bytes that were labelled, because another file may have the source's path by now."""
    frame, suffix = labelled.frame, "." + name.rpartition(".")[2]
    data = frame.picture.file_bytes
    with folder.writing(name) as draft:
        draft.write_bytes(
            data if data and can_copy(labelled, suffix) else encoded(frame.picture.pixels, suffix)
        )
