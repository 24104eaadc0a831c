"""Telling a photo that was saved again from another picture."""

from contextlib import suppress

LIKENESS_SIDE, LIKENESS_LEVELS = 64, 12  # Saving again moves a small copy's pixels by far less than this.


def look_alike(first: str, second: str) -> bool:
    import cv2

    from yoloe_cache.media.pictures import Picture

    with suppress(ValueError, OSError):
        pictures = [Picture(path) for path in (first, second)]
        size = LIKENESS_SIDE, LIKENESS_SIDE
        small = [cv2.resize(one.pixels, size, interpolation=cv2.INTER_AREA) for one in pictures]
        greys = [cv2.cvtColor(one, cv2.COLOR_BGR2GRAY) for one in small]  # JPEG blurs colours.
        return pictures[0].shape == pictures[1].shape and bool(cv2.absdiff(*greys).max() <= LIKENESS_LEVELS)
    return False
