"""Running a detector over frames, and what writers get from it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detections import Detections
from yoloe_cache.detector import Detector
from yoloe_cache.labelling.frames import Fault, Frame
from yoloe_cache.labelling.outlines import outline
from yoloe_cache.pictures import Picture
from yoloe_cache.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from yoloe_cache.adapter.frames import UltralyticsDetector

AnyDetector = Union[Detector, "UltralyticsDetector"]


class Detection(NamedTuple):
    name: str
    id: int
    confidence: float
    box: list[float]
    track: int | None


@dataclass(frozen=True)
class Labelled:
    frame: Frame
    found: Detections

    @property
    def size(self) -> tuple[int, int]:
        return self.found.image_shape[1], self.found.image_shape[0]

    @cached_property
    def detections(self) -> list[Detection]:
        found = self.found
        tracks = [None] * len(found) if found.track_ids is None else found.track_ids.tolist()
        columns = found.names, found.class_ids.tolist(), found.scores.tolist(), found.boxes.tolist(), tracks
        return [Detection(*row) for row in zip(*columns, strict=True)]

    @cached_property
    def polygons(self) -> list[NDArray[Any]]:
        """An outline in pixels for each detection.

        With no mask, or one of a pixel or two, that is its box.
        """
        crops = self.found.mask_crops
        outlines = map(outline, crops) if crops else [np.empty(0)] * len(self.found)
        return [
            points if len(points) >= 3 else box[[[0, 1], [2, 1], [2, 3], [0, 3]]]
            for box, points in zip(self.found.boxes, outlines, strict=True)
        ]


def label(
    detector: AnyDetector, frames: Iterable[Frame | Fault], classes: Vocabulary, settings: dict[str, Any]
) -> Iterator[Labelled | Fault]:
    """In the order of the frames, which the detector reads in a thread of its own."""
    waiting: deque[Frame | Fault] = deque()

    def pictures() -> Iterator[Picture]:
        for frame in frames:
            waiting.append(frame)
            if isinstance(frame, Frame):
                yield frame.picture

    for found in detector.stream(pictures(), classes, **settings):
        while isinstance(frame := waiting.popleft(), Fault):
            yield frame
        yield Labelled(frame, found)
    yield from (fault for fault in waiting if isinstance(fault, Fault))
