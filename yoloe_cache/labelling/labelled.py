"""A frame with its labels, which is what writers get."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from yoloe_cache.detection.detections import Detections
from yoloe_cache.labelling.outlines import outline
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.media.frames import Fault, Frame
from yoloe_cache.media.sources import Source
from yoloe_cache.media.streams import unlocked_property


@dataclass(frozen=True)
class Labelled:
    frame: Frame
    found: Detections  # By the model.
    # With a person's work, or from the journal. It takes the place of the model's.
    correction: Record | None = None

    @classmethod
    def of(cls, frame: Frame, labels: Record) -> Self:
        """Join a frame with labels that the journal remembers."""
        nothing = np.empty(0, np.float32)
        ids, names = nothing.astype(np.int64), nothing.astype(object)
        return cls(
            frame,
            Detections(nothing.reshape(0, 4), nothing, ids, names, (labels.height, labels.width)),
            labels,
        )

    @property
    def size(self) -> tuple[int, int]:
        return self.found.image_shape[1], self.found.image_shape[0]

    @property
    def nbytes(self) -> int:
        return self.frame.picture.nbytes + sum(mask.rows.nbytes for mask in self.found.mask_crops or ())

    @unlocked_property
    def record(self) -> Record:
        place = self.frame.source, self.frame.number, self.frame.seconds
        return self.correction or record_of(*place, self.found)


def record_of(source: Source, number: int | None, seconds: float | None, found: Detections) -> Record:
    height, width = found.image_shape
    detections = rows_of(found, with_polygons=True)
    return Record(source, number, seconds, width, height, detections, found.is_truncated)


def rows_of(found: Detections, with_polygons: bool = False) -> list[Detection]:
    polygons = map(outline, found.mask_crops) if with_polygons and found.mask_crops else [None] * len(found)
    return [
        Detection(*values, polygon) for values, polygon in zip(found.plain_values(), polygons, strict=True)
    ]


Outcome = Labelled | Record | Fault  # A record alone will do if no writer needs the frame.


def source_of(outcome: Outcome) -> Source:
    return outcome.frame.source if isinstance(outcome, Labelled) else outcome.source
