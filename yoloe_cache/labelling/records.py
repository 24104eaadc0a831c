"""What is remembered of a labelled frame. Files about a whole data set are written from these alone."""

from typing import NamedTuple

from yoloe_cache.media.sources import Source


class Detection(NamedTuple):
    name: str
    id: int
    confidence: float
    box: list[float]  # Left, top, right and bottom.
    track: int | None = None
    polygon: list[float] | None = None  # x and y in turn, if the model gave a mask.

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
    is_corrected: bool = False  # Whether the labels are a person's. Each then has a confidence of 1.
