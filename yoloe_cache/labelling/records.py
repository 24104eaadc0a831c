"""What is remembered of a labelled frame. Files about a whole data set are written from these alone."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from yoloe_cache.detection.detections import as_row
from yoloe_cache.media.sources import Source


class Detection(NamedTuple):
    name: str
    id: int
    confidence: float
    box: list[float]  # Left, top, right and bottom.
    track: int | None = None
    polygon: list[float] | None = None  # x and y in turn, if the model gave a mask.
    is_judged: bool = False  # Whether it is a person's, in a frame whose other labels are the model's.

    @property
    def outline(self) -> list[float]:
        """The polygon, or else the box as one."""
        left, top, right, bottom = self.box
        return self.polygon or [left, top, right, top, right, bottom, left, bottom]


class Record(NamedTuple):
    source: Source
    number: int | None  # In a video, from 0.
    seconds: float | None
    width: int
    height: int
    detections: list[Detection]
    is_truncated: bool = False  # Whether `max_det` dropped some.
    is_corrected: bool = False  # Whether all the labels are a person's. Each then has a confidence of 1.
    digest: str = ""  # Of the source's content, once that has been read to the end.
    rejected: Sequence[Detection] = ()  # The boxes that a person judged not to be of that name.
    checked_classes: Sequence[str] | None = None  # Those that a corrected frame was checked for, if known.

    def as_json(self) -> str:
        """Return its line of `detect --json`."""
        rows = [
            as_row(label.name, label.id, label.confidence, label.box, label.track)
            | ({"corrected": True} if self.is_persons(label) else {})
            for label in self.detections
        ]
        frame = {} if self.number is None else {"frame": self.number}
        cut = {"truncated": True} if self.is_truncated else {}
        edited = {"corrected": True} if self.is_corrected else {}
        return json.dumps({"source": self.source.path, **frame, **cut, **edited, "detections": rows})

    def is_persons(self, detection: Detection) -> bool:
        return self.is_corrected or detection.is_judged

    @property
    def is_partly_corrected(self) -> bool:
        """Whether a person has judged some of the boxes, and left the rest to the model."""
        return not self.is_corrected and (bool(self.rejected) or any(d.is_judged for d in self.detections))
