"""Which entries were made from other pixels than their files give today."""

from contextlib import suppress
from pathlib import Path

from yoloe_cache.pictures import PIXELS_VERSION, UnreadableImageError
from yoloe_cache.search.segments import Entry
from yoloe_cache.stills.headers import header_of

_READ_AS_EVER = ("JPEG", "MPO", "PNG", "BMP", "PPM", "JPEG2000")  # Unless they have transparency.


def is_outdated(entry: Entry, path: str) -> bool:
    """Judge by the header of the file, which is now at `path`, so that ordinary photos are not done again."""
    if entry.pixels_version >= PIXELS_VERSION:
        return False
    if not entry.seconds:
        with suppress(OSError, UnreadableImageError), Path(path).open("rb") as file:
            header = header_of(file, path)
            return not header or header.format not in _READ_AS_EVER or bool(header.has_transparency_data)
    return True
