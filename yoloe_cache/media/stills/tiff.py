"""TIFF files, and the cameras' raw files that are built on them.

tifffile reads grey and RGB samples of any type, number and layout. Pillow converts other colour models, and
LibRaw develops a sensor's values.
"""

import io
import logging
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import cv2
import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, PREDICTOR, TIFF, TiffFile

from yoloe_cache.media.stills.flattening import Pixels, flattened, from_bands, from_pil, upright
from yoloe_cache.media.stills.headers import header_of
from yoloe_cache.media.stills.limits import MAX_DECODED_BYTES, UnreadableImageError, check_size

_SAMPLED = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_RAW = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_BUILT_IN = (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS)

# Or Python would print its remarks on each odd tag.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def decode_tiff(data: bytes, name: str) -> Pixels:
    with TiffFile(io.BytesIO(data)) as file:
        first = file.pages.first
        page = next((page for page in _pages(file) if not page.is_reduced), first)
        check_size(name, page.imagewidth, page.imagelength)
        if "DNGVersion" in first.tags or page.photometric in _RAW or data[8:11] == b"CR\2":  # Canon's CR2.
            return _developed(data, name)
        if page.nbytes > MAX_DECODED_BYTES:
            raise UnreadableImageError(name, f"its bands are over the limit of {MAX_DECODED_BYTES:,} bytes")
        is_sampled = page.photometric in _SAMPLED and page.bitspersample >= 8
        if _has_codecs(page) and (is_sampled or page.is_subifd):  # Pillow can't reach a page within a page.
            return upright(_from_samples(page, name), page.tags.valueof("Orientation", 1))
        if is_sampled and (page.bitspersample > 8 or page.samplesperpixel > 4 or page.is_subifd):
            return _without_imagecodecs(data, page, name)
        return _with_pillow(data, page, name)


def _pages(file: TiffFile) -> Iterator[Any]:
    """A thumbnail may come first, and have the picture after it or within it."""
    for page in file.pages:
        yield page
        yield from page.pages or ()


def _has_codecs(page: Any) -> bool:
    if find_spec("imagecodecs"):
        return page.compression in TIFF.DECOMPRESSORS
    return page.compression in _BUILT_IN and page.predictor in (PREDICTOR.NONE, PREDICTOR.HORIZONTAL)


def _from_samples(page: Any, name: str) -> Pixels:
    """Of more than three bands, the first three are red, green and blue, as in mapping programs."""
    planes = page.asarray(squeeze=False)[:, 0]  # Separate planes, height, width and interleaved samples.
    bands = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    count, is_grey = bands.shape[2], page.photometric in _SAMPLED[:2]
    extras = page.extrasamples or [EXTRASAMPLE.UNASSALPHA] * (count == (2 if is_grey else 4))
    alphas = {count - len(extras) + place: kind for place, kind in enumerate(extras) if kind in _ALPHA}
    place = min(alphas, default=count)
    colours = bands[..., 2::-1] if place >= 3 else bands[..., :1]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colours = 255 - flattened(colours, None, name)
    alpha = bands[..., place] if alphas else None
    return flattened(colours, alpha, name, alphas.get(place) == EXTRASAMPLE.ASSOCALPHA)


def _with_pillow(data: bytes, page: Any, name: str) -> Pixels:
    with suppress(OSError):
        if image := header_of(io.BytesIO(data), name):
            image.seek(page.index)
            return from_pil(image, name)
    raise _refusal(page, name)


def _without_imagecodecs(data: bytes, page: Any, name: str) -> Pixels:
    """Decode the commonest deep files with OpenCV, since the slim install lacks imagecodecs."""
    is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG or page.samplesperpixel == 1
    kind = page.photometric, page.samplesperpixel
    is_common = kind in [(PHOTOMETRIC.MINISBLACK, 1), (PHOTOMETRIC.RGB, 3), (PHOTOMETRIC.RGB, 4)]
    if (
        is_interleaved
        and is_common
        and set(page.extrasamples) <= {EXTRASAMPLE.UNASSALPHA}
        and page is page.parent.pages.first
    ):
        bands = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if bands is not None:
            return from_bands(bands, name)
    raise _refusal(page, name)


def _refusal(page: Any, name: str) -> UnreadableImageError:
    if _has_codecs(page) or find_spec("imagecodecs"):
        return UnreadableImageError(name, "it is damaged, or a kind of TIFF that can't be read here")
    compression = getattr(page.compression, "name", page.compression)
    cause = f"it is damaged, or its compression, {compression}, needs imagecodecs. Install that with pip"
    return UnreadableImageError(name, cause)


def _developed(data: bytes, name: str) -> Pixels:
    import rawpy

    try:
        with rawpy.imread(io.BytesIO(data)) as raw:
            return flattened(raw.postprocess(use_camera_wb=True)[..., ::-1], None, name)
    except rawpy.LibRawError as error:
        raise UnreadableImageError(name, "it is a raw file that LibRaw can't develop") from error
