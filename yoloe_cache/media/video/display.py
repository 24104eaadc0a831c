"""A decoded frame as a player shows it: cropped, upright, with square pixels and no combs."""

from fractions import Fraction
from typing import Any, NamedTuple, Self

import av
import av.filter
import cv2
import numpy as np
from numpy.typing import NDArray

from yoloe_cache.media.pictures import Pixels, check_size
from yoloe_cache.media.video.colour import to_screen
from yoloe_cache.media.video.crop import Crop

MAX_PIXEL_ASPECT = 8


class Display(NamedTuple):
    crop: Crop  # In stored pixels, before stretching and turning.
    pixel_aspect: float
    is_transposed: bool
    flips_x: bool  # After transposing.
    flips_y: bool

    @classmethod
    def of(cls, stream: av.VideoStream, first: av.VideoFrame) -> Self:
        aspect = float(stream.sample_aspect_ratio or 1)
        aspect = aspect if 1 / MAX_PIXEL_ASPECT <= aspect <= MAX_PIXEL_ASPECT else 1
        matrix = first.side_data.get("DISPLAYMATRIX")
        # It takes (x, y) to (a x + c y, b x + d y). Its angle alone would miss a mirror.
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        turn = (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
        return cls(Crop.of(stream), aspect, *turn)

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        width, height = max(round(frame.width * self.pixel_aspect), 1), frame.height
        check_size("the video", width, height)
        image: NDArray[Any] = to_screen(_top_field(frame) if frame.interlaced_frame else frame, width, height)
        if any(self.crop):
            image = self._cropped(image)
        if self.is_transposed:
            image = cv2.transpose(image)
        if self.flips_x or self.flips_y:
            image = cv2.flip(image, -1 if self.flips_x and self.flips_y else int(self.flips_x))
        return image

    def _cropped(self, image: Pixels) -> Pixels:
        """Margins that would leave nothing are ignored, as players ignore them."""
        left, top, right, bottom = self.crop
        columns = image.shape[1] - round((left + right) * self.pixel_aspect)
        rows = image.shape[0] - top - bottom
        if min(rows, columns) < 1:
            return image
        return image[top:, round(left * self.pixel_aspect) :][:rows, :columns].copy()


def _top_field(frame: av.VideoFrame) -> av.VideoFrame:
    """Finer deinterlacers look at neighbouring frames, so their pixels would depend on the clip."""
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add("field"), graph.add("buffersink")).configure()
    graph.push(frame)
    field = graph.pull()
    assert isinstance(field, av.VideoFrame)
    return field
