"""What an output folder should hold, by a model that shares no code with labelling, and a scripted detector.

A picture has six cells, with at most one object in each. So "the same object" is "the same cell", and the
model needs no geometry.
"""

from dataclasses import dataclass, field
from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np

from yoloe_cache import Detector
from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.masks import Mask

CLASSES = "red circle", "blue square", "green triangle"
SIZES = 64, 96
CELL, CELLS, WIDTH, HEIGHT = 40, 6, 120, 80
GREY_STEP = 20  # A picture's number is its grey level, in these steps.


class Settings(NamedTuple):
    classes: tuple[str, ...]
    conf: float
    imgsz: int
    only_reviewed: bool = False


class Label(NamedTuple):
    name: str
    box: tuple[int, ...]
    is_persons: bool | None = None  # Here and below, None is for what a format or the rules don't say.
    has_outline: bool | None = None


def box_in(cell, shift=0):
    left, top = cell % 3 * CELL + 4 + shift, cell // 3 * CELL + 4
    return left, top, left + 28, top + 28


def cell_of(box):
    return box[0] // CELL + box[1] // CELL * 3


@cache
def scored(number, settings):
    """The detector's labels and scores. At the other size, boxes move a little and some get another class."""
    chance, is_other = Random(number), SIZES.index(settings.imgsz)
    found = []
    for cell, score in enumerate([0.9, 0.8, 0.5, 0.2]):
        name = CLASSES[(chance.randrange(3) + is_other * (cell % 2)) % 3]
        if name in settings.classes and score > settings.conf:
            found.append((Label(name, box_in(cell, 2 * is_other), False, True), score))
    return found


class ScriptedDetector(Detector):
    """Finds what `scored` says. Each outline is a triangle, which no box can be taken for."""

    def stream(self, images, classes, *, conf, imgsz, masks=False, **_):
        ids = {name: number for number, name in classes.names.items()}
        for image in images:
            number = round(self.read(image).pixels.mean() / GREY_STEP)
            found = scored(number, Settings(tuple(ids), conf, int(np.max(imgsz))))
            yield Detections(
                np.float32([label.box for label, _ in found]).reshape(-1, 4),
                np.float32([score for _, score in found]),
                np.array([ids[label.name] for label, _ in found], int),
                np.array([label.name for label, _ in found], object),
                (HEIGHT, WIDTH),
                [Mask.of(*label.box[:2], np.tri(28, dtype=bool)) for label, _ in found] if masks else None,
            )


@dataclass
class Verdict:
    box: tuple[int, ...]
    was: str  # The class that the page shows.
    now: str | None  # None if it is rejected.
    has_outline: bool | None
    ruled_out: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Photo:
    """One picture's content, and all that a person has said about it."""

    number: int
    drawn: dict[int, Label] = field(default_factory=dict)  # In label files, by cell.
    edited_classes: set[str] = field(default_factory=set)
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # On the page, by cell.
    confirmed_classes: set[str] = field(default_factory=set)

    @property
    def is_corrected(self):
        return bool(self.edited_classes or self.verdicts or self.confirmed_classes)

    @property
    def decided_classes(self):
        named = ({verdict.was, verdict.now, *verdict.ruled_out} for verdict in self.verdicts.values())
        return self.confirmed_classes.union(*named) - {None}

    @property
    def persons_classes(self):
        return self.decided_classes | {label.name for label in self.drawn.values()}

    def is_reviewed(self, classes):
        return set(classes) <= self.edited_classes | self.confirmed_classes

    def labels(self, settings):
        """What a fresh export with these settings holds, with the corrections, by cell."""
        found = {cell_of(label.box): label for label, _ in scored(self.number, settings)}
        labels = {cell: label for cell, label in found.items() if not self.is_reviewed([label.name])}
        labels |= self.drawn
        for cell, verdict in self.verdicts.items():
            if verdict.now:
                labels[cell] = Label(verdict.now, verdict.box, True, verdict.has_outline)
                continue
            ruled_out = {verdict.was, *verdict.ruled_out}
            candidates = self.drawn.get(cell), found.get(cell)
            labels.pop(cell, None)
            for label in filter(None, reversed(candidates)):
                if label.name not in ruled_out and (label.is_persons or not self.is_reviewed([label.name])):
                    labels[cell] = label
        for cell, label in labels.items():
            if cell not in found or found[cell].box != label.box:  # No outline of this format's can be had.
                labels[cell] = label._replace(has_outline=None)
        return {cell: label for cell, label in labels.items() if label.name in settings.classes}

    def edit(self, labels, classes):
        """A saved label file holds all the objects of its classes."""
        self.drawn = {cell: label for cell, label in self.drawn.items() if label.name not in classes}
        self.drawn |= {cell: label._replace(is_persons=True) for cell, label in labels.items()}
        self.edited_classes |= set(classes)

    def undo(self):
        self.verdicts, self.confirmed_classes = {}, set()

    def show_on_a_new_page(self):
        """That page knows a relabelled object only by its new class."""
        for verdict in self.verdicts.values():
            if verdict.now:
                verdict.ruled_out = {verdict.was, *verdict.ruled_out} - {verdict.now}
                verdict.was = verdict.now
