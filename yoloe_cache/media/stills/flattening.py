"""Decoded images of any depth, orientation and transparency as upright, opaque 8-bit BGR pixels."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloe_cache.media.stills.bit_depth import to_8_bits

Pixels = NDArray[np.uint8]

# Rasters often keep a mask of 0 and 1, or of 0 and 255, in a deeper type.
_FULL_OPACITIES = (1, 255, 2**12 - 1, 2**16 - 1)


def from_array(image: NDArray[Any], name: str) -> Pixels:
    """Take an array for grey or BGR, with or without alpha."""
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[2] > 4:
        raise ValueError(f"An image is an array of height x width x 3, not of shape {image.shape}.")
    image = np.atleast_3d(image)
    if image.shape[2] in (2, 4) and not image[..., -1].any():  # Screen captures pad with zeros.
        image = image[..., :-1]
    return from_bands(image, name)


def from_pil(image: Any, name: str) -> Pixels:
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        grey, clear = np.atleast_3d(image), image.info.get("transparency")
        return flattened(grey, None if clear is None else grey[..., 0] != clear, name)
    if not image.has_transparency_data:
        return flattened(np.asarray(image.convert("RGB"))[..., ::-1], None, name)
    rgba = np.asarray((image.convert("LA") if image.mode == "La" else image).convert("RGBA"))
    return flattened(rgba[..., 2::-1], rgba[..., 3], name)


def from_bands(image: NDArray[Any], name: str) -> Pixels:
    """Take the last of two or four bands for alpha."""
    image = np.atleast_3d(image)
    if image.shape[2] in (1, 3):
        return flattened(image, None, name)
    if image.shape[2] == 4 and image.dtype == np.uint8:  # OpenCV parts bands far sooner than NumPy.
        return flattened(cv2.cvtColor(image, cv2.COLOR_BGRA2BGR), cv2.extractChannel(image, 3), name)
    return flattened(image[..., :-1], image[..., -1], name)


def flattened(
    colours: NDArray[Any], alpha: NDArray[Any] | None, name: str, is_premultiplied: bool = False
) -> Pixels:
    """Lay grey or BGR bands over white, as a browser does."""
    opacity = None if alpha is None else _opacity(alpha)
    if opacity is None or opacity.min() == 255:
        return _as_bgr(colours, name)
    if colours.dtype != np.uint8 and not is_premultiplied:  # What is hidden must not sway the guessed range.
        colours = np.where(opacity[..., None], colours, colours[divmod(opacity.argmax(), opacity.shape[1])])
    pixels, cover = _as_bgr(colours, name), cv2.merge([opacity] * 3)
    shown = pixels if is_premultiplied else cv2.multiply(pixels, cover, scale=1 / 255)
    return np.asarray(cv2.add(shown, cv2.bitwise_not(cover)), np.uint8)


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Apply an orientation as EXIF and TIFF number them."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    down, across = -1 if orientation in (3, 4, 7, 8) else 1, -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::down, ::across])


def _as_bgr(colours: NDArray[Any], name: str) -> Pixels:
    pixels = to_8_bits(colours, name)
    return np.ascontiguousarray(pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2))


def _opacity(alpha: NDArray[Any]) -> Pixels:
    if alpha.dtype == np.uint8:
        return np.ascontiguousarray(alpha)
    values = np.nan_to_num(alpha.astype(np.float32))
    peak = float(values.max())
    full = next((full for full in _FULL_OPACITIES if peak < full + 1), peak)
    return np.asarray((values * (255 / full)).clip(0, 255).round(), np.uint8)
