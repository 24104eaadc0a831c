"""Deep, signed and float pixels as 8-bit ones."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

SENSOR_BITS = (8, 10, 12, 14, 16)
OVERSHOOT = 0.25  # How far sharpening and resampling may push float pixels out of their range, as a share.
MIN_PEAK_OF_255 = 32  # Dimmer floats are more likely standardized values, or distances.
NO_DATA = 1e30  # Rasters mark their holes with NaN, or with about the largest float.
ROWS_AT_ONCE = 64  # A whole photo in float64 would take eight times its memory.


class BitDepthWarning(UserWarning):
    """An image's range of values had to be guessed."""


def to_8_bits(image: NDArray[Any], name: str) -> NDArray[np.uint8]:
    """Scale to 8 bits, with a warning unless the range is all 16 bits or floats from 0 to 1."""
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind not in "buif":
        raise ValueError(f"An image has 8-bit, 16-bit or float pixels, and {name} has {image.dtype}.")
    bands = [slice(top, top + ROWS_AT_ONCE) for top in range(0, len(image), ROWS_AT_ONCE)]
    low, high = _range(image, bands)
    is_whole, result = image.dtype.kind in "ui", np.empty(image.shape, np.uint8)
    if is_whole and low >= 0 and high < 2**16:
        bits = next(bits for bits in SENSOR_BITS if high < 2**bits)
        bits = min(bits, int(np.iinfo(image.dtype).max).bit_length())  # A sign takes one.
        if bits < 16 and high:
            _warn(name, image, f"taken for {bits}-bit ones")
        np.right_shift(image, max(bits - 8, 0), out=result, casting="unsafe")
        return result
    top = 1 if high < MIN_PEAK_OF_255 else 255
    fits = not is_whole and -OVERSHOOT * top <= low and high <= (1 + OVERSHOOT) * top
    black, white = (0, top) if fits else (low, high)
    if low < 0 or high > 1:
        _warn(name, image, f"scaled to 8 bits, with {black:g} as black and {white:g} as white")
    for band in bands:
        scaled = (image[band].astype(np.float64).clip(black, white) - black) * (255 / (white - black or 1))
        result[band] = np.nan_to_num(scaled).round()
    return result


def _range(image: NDArray[Any], bands: list[slice]) -> tuple[float, float]:
    if image.dtype.kind != "f":
        return float(image.min()), float(image.max())
    values = (image[band][np.abs(image[band]) < np.float64(NO_DATA)] for band in bands)
    ends = [float(end) for some in values if some.size for end in (some.min(), some.max())]
    return min(ends, default=0), max(ends, default=0)


def _warn(name: str, image: NDArray[Any], guess: str) -> None:
    kind = f"{image.itemsize * 8}-bit{' float' * (image.dtype.kind == 'f')}"
    warnings.warn(
        f"The {kind} values in {name} were {guess}. If that is wrong, convert it to 8 bits first.",
        BitDepthWarning,
        stacklevel=1,
    )
