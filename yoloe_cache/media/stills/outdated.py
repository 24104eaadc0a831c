"""Which files give other pixels today than an earlier release read from them."""

from contextlib import suppress
from pathlib import Path

from yoloe_cache.media.stills.headers import header_of
from yoloe_cache.media.stills.limits import UnreadableImageError

# Raise it when an image or a video gives other pixels than before, and say which below.
PIXELS_VERSION = 3
_READ_AS_EVER = ("JPEG", "MPO", "PNG", "BMP", "PPM", "JPEG2000")  # Unless they have transparency.


def is_outdated(pixels_version: int, path: str, is_video: bool) -> bool:
    """Tell whether a file's pixels may differ today. Its header decides, which spares ordinary photos."""
    if pixels_version >= PIXELS_VERSION:
        return False
    if not is_video:
        with suppress(OSError, UnreadableImageError), Path(path).open("rb") as file:
            header = header_of(file, path)
            return not header or header.format not in _READ_AS_EVER or bool(header.has_transparency_data)
    return True
