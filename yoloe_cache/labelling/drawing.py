"""Drawing detections on their picture."""

import colorsys

import cv2
import numpy as np

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.pictures import Pixels

MASK_OPACITY = 0.4
_FONT, _WHITE = cv2.FONT_HERSHEY_SIMPLEX, (255, 255, 255)


def annotated(labelled: Labelled) -> Pixels:
    """A copy. Each mask is blended within its own box, so memory doesn't grow with their number."""
    canvas = labelled.frame.picture.pixels.copy()
    for mask, class_id in zip(labelled.found.mask_crops or (), labelled.found.class_ids, strict=False):
        if not mask.is_empty:
            region, tint = canvas[mask.region], np.array(_colour(class_id))[:, None] * MASK_OPACITY
            tinted = cv2.transform(region, np.hstack([np.eye(3) * (1 - MASK_OPACITY), tint]))
            cv2.copyTo(tinted, mask.pixels.view(np.uint8), region)
    line = max(round(0.0015 * sum(labelled.size)), 2)
    font = _FONT, line / 3.5
    for one in reversed(labelled.record.detections):  # The best end up on top.
        (left, top, right, bottom), colour = map(round, one.box), _colour(one.id)
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, line)
        text = ("" if one.track is None else f"#{one.track} ") + f"{one.name[:60]} {one.confidence:.2f}"
        (width, height), descent = cv2.getTextSize(text, *font, line // 2)
        x, y = max(min(left, labelled.size[0] - width), 0), max(top, height + descent + line)
        cv2.rectangle(canvas, (x, y - height - descent - line), (x + width, y), colour, cv2.FILLED)
        cv2.putText(canvas, text, (x, y - descent), *font, _WHITE, line // 2, cv2.LINE_AA)
    return canvas


def _colour(class_id: int) -> tuple[int, ...]:
    """BGR, as on the review page. The golden angle keeps neighbouring ids apart."""
    return tuple(round(255 * part) for part in colorsys.hls_to_rgb(class_id * 137.5 / 360 % 1, 0.32, 0.85))[
        ::-1
    ]
