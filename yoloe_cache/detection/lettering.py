"""A label's text as pixels, in the first font that has all its letters."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw, ImageFont
from platformdirs import site_data_dir, user_config_path, user_data_path

from yoloe_cache import weights
from yoloe_cache.media.pictures import Pixels
from yoloe_cache.weights.file_kinds import is_whole

# The font for most scripts that Ultralytics downloads for its own plots.
UNICODE_FONT_URL = "https://github.com/ultralytics/assets/releases/download/v0.0.0/Arial.Unicode.ttf"
LINE_HEIGHT, BASELINE = 1.35, 1.02  # In font sizes, with room for accents above and tails below.
_UNASSIGNED = "\U0010fffd"  # Every font draws its "missing" sign for this.


@lru_cache(256)
def lettering(text: str, size: int) -> Pixels | None:
    """Return each pixel's share of ink, out of 255, or None if no font has the letters."""
    if text.isascii():
        return _ink(None, text, size)
    font = _font_for(text)
    return _ink(font, text, size) if font else None


@lru_cache(4096)
def _font_for(text: str) -> Path | None:
    letters = {letter for letter in text if letter.isprintable() and not letter.isspace()}
    for font in _fonts():
        with suppress(OSError):  # A damaged font, or one of fixed sizes.
            missing = _ink(font, _UNASSIGNED, 16)
            if not any(np.array_equal(_ink(font, letter, 16), missing) for letter in letters):
                return font
    return None


def _fonts() -> Iterator[Path]:
    yield from _installed_fonts()
    if font := _downloaded_font():
        yield font


@cache
def _installed_fonts() -> list[Path]:
    """List the installed fonts, with plain sans-serif faces first."""
    folders = [user_config_path("Ultralytics", False, roaming=True), user_data_path() / "fonts"]
    if sys.platform == "win32":
        folders.append(Path(os.environ["WINDIR"], "Fonts"))
    elif sys.platform == "darwin":
        folders += [Path("/System/Library/Fonts"), Path("/Library/Fonts"), Path.home() / "Library/Fonts"]
    else:
        folders += [Path(folder, "fonts") for folder in site_data_dir(multipath=True).split(os.pathsep)]
    files = [file for folder in folders for file in folder.rglob("*.[oOtT][tT][fFcC]")]

    def preference(file: Path) -> tuple[bool, int, Path]:
        name = file.stem.lower().removesuffix("-regular")
        return "sans" not in name and "arial" not in name, len(name), file

    return sorted((file for file in files if file.stem != "LastResort"), key=preference)  # macOS's stand-ins.


@cache
def _downloaded_font() -> Path | None:
    from yoloe_cache.weights.downloads import fetch

    font = weights.weights_folder() / UNICODE_FONT_URL.rpartition("/")[2]
    if not weights.is_offline():
        with suppress(OSError), FileLock(font.with_name(f".{font.name}.lock")):  # The job goes on without.
            if not is_whole(font):
                fetch(UNICODE_FONT_URL, font)
    return font if font.is_file() else None


@lru_cache(32)
def _face(font: Path | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(font, size) if font else ImageFont.load_default(size)


def _ink(font: Path | None, text: str, size: int) -> Pixels:
    face = _face(font, size)
    image = Image.new("L", (round(face.getlength(text)) + 1, round(LINE_HEIGHT * size)))
    ImageDraw.Draw(image).text((0, round(BASELINE * size)), text, 255, face, anchor="ls")
    return np.asarray(image)
