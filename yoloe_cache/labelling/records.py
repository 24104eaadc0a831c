"""What is remembered of a labelled frame. Files about a whole data set are written from these alone."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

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

    def is_persons(self, one: Detection) -> bool:
        return self.is_corrected or one.is_judged

    @property
    def is_partly_corrected(self) -> bool:
        """Whether a person has judged some of the boxes, and left the rest to the model."""
        return not self.is_corrected and (bool(self.rejected) or any(d.is_judged for d in self.detections))


class Correction(NamedTuple):
    """A person's labels for one frame."""

    size: list[int]  # The width and height of the picture that they were drawn on.
    detections: list[Detection]
    files: dict[str, list[str]]  # By format, the name and the content in Latin-1 of the file that they saved.
    rejected: Sequence[Detection] = ()  # A relabelled box is here too, under the name that it had.
    spared: Sequence[Detection] = ()  # The model's boxes that overlapped judged ones, and were left alone.
    is_whole: bool = True  # Or only some boxes were judged, and the rest is the model's.
    classes: list[str] | None = None  # Those that a whole one was checked for, if known.
    beneath: "Correction | None" = None  # The label file's edit that decisions were made on.

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        one = cls(*fields)
        boxes: dict[str, Any] = {name: [Detection(*row) for row in getattr(one, name)] for name in _BOX_LISTS}
        return one._replace(beneath=cls.from_json(fields[-1]) if one.beneath else None, **boxes)

    @property
    def edit(self) -> "Correction | None":
        """The part that came from a label file."""
        return self if self.files else self.beneath

    def covers(self, classes: Collection[str]) -> bool:
        """Tell whether it has all of a frame's labels. One that is about quite other classes has none."""
        return self.is_whole and not set(self.classes or classes).isdisjoint(classes)

    def resized(self, size: list[int]) -> "Correction":
        if size == self.size:
            return self

        def scaled(points: list[float]) -> list[float]:
            return [point * size[place % 2] / self.size[place % 2] for place, point in enumerate(points)]

        boxes: dict[str, Any] = {
            name: [
                one._replace(box=scaled(one.box), polygon=one.polygon and scaled(one.polygon))
                for one in getattr(self, name)
            ]
            for name in _BOX_LISTS
        }
        return self._replace(size=size, beneath=self.beneath and self.beneath.resized(size), **boxes)


_BOX_LISTS = "detections", "rejected", "spared"
