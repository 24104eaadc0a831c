"""Telling the files that we download, by their content, from what a proxy or a broken server sends."""

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    signature: bytes
    is_whole: Callable[[Path], bool]  # Quick enough for every run.
    is_intact: Callable[[Path], bool]  # It may read every byte.


def _checksums_match(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
        ValueError,
    ):  # By where it's hit.
        return False


def _is_font(file: Path) -> bool:
    from PIL import ImageFont

    try:
        with file.open("rb") as stream:  # Given a path, Pillow would fall back on a system font of that name.
            ImageFont.truetype(stream)
    except OSError:
        return False
    return True


_PYTORCH = Kind("a PyTorch file", b"PK\3\4", zipfile.is_zipfile, _checksums_match)  # A zip ends in its index.
KINDS = {".pt": _PYTORCH, ".ts": _PYTORCH, ".ttf": Kind("a font", b"\0\1\0\0", _is_font, _is_font)}


def is_whole(file: Path) -> bool:
    """Tell whether a file exists, is of the kind that its name says, and was not cut short."""
    return file.is_file() and KINDS[file.suffix.lower()].is_whole(file)


def is_web_page(start: bytes) -> bool:
    return start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<")
