"""Which files an index takes."""

from collections.abc import Sequence

from yoloe_cache.media.sources import Found, search


def find_photos(given: Sequence[str], exclude: Sequence[str] = ()) -> Found:
    """An index takes the sources that `detect` takes."""
    return search(given, exclude=exclude)
