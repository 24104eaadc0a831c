"""Saying what a path is when it was given in the place of something else."""

import os
import re

from cache_core.files import user_path
from yoloe_cache.media.kinds import IMAGE_SUFFIXES, NAMED_VIDEO_SUFFIXES, VIDEO_SUFFIXES, looks_like_media

STREAM, ADDRESS, FOLDER, VIDEO = "a live stream", "a web address", "a folder", "a video"
IMAGE, CLASS_FILE, EMBEDDINGS = "an image", "a class file", "a file of embeddings"

_KIND_OF_SUFFIX = {
    **dict.fromkeys(VIDEO_SUFFIXES, VIDEO),
    **dict.fromkeys(IMAGE_SUFFIXES, IMAGE),
    **dict.fromkeys(
        (".csv", ".json", ".labels", ".names", ".pbtxt", ".tsv", ".txt", ".xml", ".yaml", ".yml"), CLASS_FILE
    ),
    ".npz": EMBEDDINGS,
}
_REMEDIES = {
    STREAM: "Read its frames with cv2.VideoCapture, and give each to detect",
    ADDRESS: "Download the image, and give its bytes to detect",
    FOLDER: "Give its images to stream, or the folder to label() or `yoloe-cache detect`",
    VIDEO: "Give its frames to stream, or the file to label() or `yoloe-cache detect`",
    IMAGE: "Give it to detect as the first argument",
    CLASS_FILE: "Give it as the classes",
    EMBEDDINGS: "Give it as the classes",
}


def kind_of(given: str | os.PathLike[str]) -> str | None:
    """Judge what a path or an address stands for, mostly by its name."""
    if scheme := re.match(r"([a-z][a-z0-9+]+):/", os.fspath(given).lower()):  # A Path keeps one slash.
        return STREAM if scheme[1].startswith(("rt", "srt", "tcp", "udp")) else ADDRESS
    path = user_path(given)
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises for a long name)
        return FOLDER
    if path.suffix.lower() in NAMED_VIDEO_SUFFIXES and looks_like_media(str(path)):  # .ts is TorchScript too.
        return VIDEO
    return _KIND_OF_SUFFIX.get(path.suffix.lower())


def mistaken_for(wanted: str, kind: str) -> str:
    """Return a clause that says what was given, and where such a thing belongs."""
    return f"it is {kind}, not {wanted}. {_REMEDIES[kind]}"


def without_password(given: str | os.PathLike[str]) -> str:
    """Return a path or an address as a message may show it. A camera's address often holds its login."""
    return re.sub(r"^([\w+]{2,}:/+)(?:.*@)?([^?]*).*", r"\1\2", os.fspath(given))
