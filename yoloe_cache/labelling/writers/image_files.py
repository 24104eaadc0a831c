"""A data set's own images: their names, and files in which a loader sees what the model saw."""

import re
import shutil
from collections.abc import Callable

import cv2
import numpy as np

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.splits import name_digest
from yoloe_cache.labelling.writers.pictures import encoded

JPEG_SUFFIXES = {".jpg", ".jpeg"}
LOSSLESS_SUFFIXES = {".bmp", ".jp2", ".png", ".tif", ".tiff"}
MAX_READABLE_LENGTH = 50  # At 4 bytes a character, a name still fits in a file system's 255.
DIGEST_LENGTH = 12
PNG_SIGNATURE = b"\x89PNG"


def nested_stem(record: Record) -> str:
    """The source tree, in which a video is a folder."""
    source = record.source
    return source.stem if record.number is None else f"{source.name}/{record.number:06}"


def flat_stem(record: Record) -> str:
    """One word, unlike any other frame's. Only what is added here has "--" in it, so no name can mimic it."""
    stem = record.source.stem
    word = re.sub(r"[^\w.-]+|--+", "_", stem)[-MAX_READABLE_LENGTH:].lstrip(".-")
    if word != stem:
        word = f"{word or '_'}--{name_digest(stem)[:DIGEST_LENGTH]}"
    return word if record.number is None else f"{word}--{record.number:06}"


def common_suffix(record: Record) -> str:
    """Every loader reads JPEG and PNG."""
    suffix = record.source.suffix.lower()
    if record.number is None and suffix in JPEG_SUFFIXES:
        return suffix
    return ".png" if record.number is None and suffix in LOSSLESS_SUFFIXES else ".jpg"


def suits_any_loader(labelled: Labelled, suffix: str) -> bool:
    """Whether the source is a plain file of the type that the suffix claims."""
    picture = labelled.frame.picture
    is_png = (picture.file_bytes or b"").startswith(PNG_SIGNATURE)
    return picture.is_portable and is_png == (suffix == ".png")


def suits_ultralytics(labelled: Labelled, suffix: str) -> bool:
    """It reads EXIF as we do, but takes a deep image's high byte, which for 12 bits is nearly black."""
    source = labelled.frame.source
    if suffix != source.suffix:
        return False
    if suffix.lower() not in LOSSLESS_SUFFIXES or labelled.frame.picture.is_portable:
        return True
    theirs = cv2.imdecode(np.fromfile(source.path, np.uint8), cv2.IMREAD_COLOR)
    return theirs is not None and np.array_equal(theirs, labelled.frame.picture.pixels)


def write_image(
    folder: OutputFolder,
    name: str,
    labelled: Labelled,
    can_copy: Callable[[Labelled, str], bool] = suits_any_loader,
) -> None:
    frame, suffix = labelled.frame, "." + name.rpartition(".")[2]
    with folder.writing(name, frame.source) as draft:
        if frame.number is None and can_copy(labelled, suffix):
            # Not linked, because Ultralytics rewrites JPEGs that it finds odd.
            shutil.copyfile(frame.source.path, draft)
        else:
            draft.write_bytes(encoded(frame.picture.pixels, suffix))
