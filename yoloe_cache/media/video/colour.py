"""A frame's colours as an ordinary screen shows them, whatever its tags say.

HDR is tone-mapped here because PyAV's wheels lack zscale and libplacebo, and swscale's own mapping takes
seconds to start for each video, and either clips highlights or turns white grey.
"""

from functools import cache
from typing import Any

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from yoloe_cache.media.pictures import Pixels

# Tags are numbered by ITU-T H.273.
UNSPECIFIED, BT2020, PQ, HLG = 2, 9, 16, 18
BT2020_CONSTANT_LUMINANCE = 10
# Those that swscale converts. Any other is nearly always a stray tag on ordinary pixels.
_MATRICES = {1, 4, 5, 6, 7, BT2020}

WHITE_NITS = 203  # HDR's diffuse white, by ITU-R BT.2408. Light is measured in these whites below.
HLG_PEAK_NITS, HLG_GAMMA = 1000, 1.2  # BT.2100's reference display.
SCREEN_GAMMA = 2.4  # BT.1886.
KNEE = 0.5  # Light is unchanged up to here, and compressed above.
BAND_ROWS = 32  # So that the floats of a large frame stay in the processor's cache.

_LUMINANCE = np.array([[0.0593, 0.6780, 0.2627]])  # Of BT.2020's blue, green and red.
_P3_TO_BT709 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]]
_TO_BT709 = {  # From linear RGB, by the tag of its primaries.
    1: np.eye(3),
    BT2020: np.array([[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]]),
    12: np.array(_P3_TO_BT709),
}


def to_screen(frame: av.VideoFrame, width: int, height: int) -> Pixels:
    """Scale the frame to 8-bit BGR. This overwrites its colour tags."""
    transfer, primaries = frame.color_trc, frame.color_primaries
    is_hdr = transfer in (PQ, HLG)
    if frame.colorspace not in _MATRICES and not frame.format.is_rgb:
        frame.colorspace = BT2020 if is_hdr or frame.colorspace == BT2020_CONSTANT_LUMINANCE else UNSPECIFIED
    frame.color_trc = frame.color_primaries = UNSPECIFIED  # Older releases of PyAV refuse odd ones.
    image: NDArray[Any] = frame.to_ndarray(
        width=width, height=height, format="rgb48le" if is_hdr else "bgr24", interpolation="BICUBIC"
    )
    if not is_hdr:
        return image
    gamut = np.flip(_TO_BT709.get(primaries, _TO_BT709[BT2020])).copy()  # For BGR.
    bands = (image[top : top + BAND_ROWS] for top in range(0, height, BAND_ROWS))
    return np.concatenate([_tone_map(band, transfer, gamut) for band in bands])


def _tone_map(signal: NDArray[np.uint16], transfer: int, gamut: NDArray[Any]) -> Pixels:
    """One fixed curve serves every frame, so that its pixels don't depend on the clip."""
    bgr: NDArray[Any] = cv2.cvtColor(signal, cv2.COLOR_RGB2BGR)
    light: NDArray[Any] = _light_table(transfer).take(bgr)
    if transfer == HLG:  # It records the scene's light, to which a display adds contrast.
        gain = cv2.transform(light, _LUMINANCE) ** (HLG_GAMMA - 1) * (HLG_PEAK_NITS / WHITE_NITS)
        light = light * cv2.merge([gain] * 3)
    light = np.maximum(cv2.transform(light, gamut), 0)
    # The brightest channel sets the gain of all three, which keeps the hue.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], KNEE))
    gain = (1 - (1 - KNEE) ** 2 / (peak + 1 - 2 * KNEE)) / peak
    pixels: NDArray[Any] = cv2.convertScaleAbs(
        (light * cv2.merge([gain] * 3)) ** (1 / SCREEN_GAMMA), alpha=255
    )
    return pixels


@cache
def _light_table(transfer: int) -> NDArray[np.float32]:
    """Return the light for each 16-bit value, by the formulas of BT.2100."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        root = signal ** (32 / 2523)
        ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
        light = ratio ** (8192 / 1305) * 10_000 / WHITE_NITS
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright)
    return np.asarray(light, np.float32)
