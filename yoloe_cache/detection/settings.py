"""What a call to a detector may choose, checked in one place."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.selection import Rules
from yoloe_cache.families import YOLOE, Family
from yoloe_cache.messages import quoted
from yoloe_cache.vocabulary.vocabulary import Vocabulary

DEFAULT_MAX_DET = 300
MIN_TILE = 32


class TooManyObjectsWarning(UserWarning):
    pass


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `Detector.detect`. The defaults are YOLOE's; `of` gives any family's.

    Args:
        conf: The score that an object must exceed.
        masks: Whether to compute masks. As in Ultralytics, an object with an empty mask is then dropped.
        class_conf: `conf` for single labels. It overrides a class file's.
        iou: The overlap above which the weaker of two boxes goes.
        max_det: The most objects in one image. By default 300, or 300 in each tile.
        agnostic_nms: Whether boxes of different classes suppress each other.
        imgsz: The network's input size, or its height and width. By default the model's.
        tile: Also look at square tiles of this many pixels a side, each scaled to `imgsz`.
        overlap: The share of a tile that its neighbour covers too.
        template: Wraps each text, as in "a photo of a {}". By default the family's, which "{}" turns off.
    """

    conf: float = YOLOE.conf
    masks: bool = False
    _: KW_ONLY
    class_conf: Mapping[str, float] | None = None
    iou: float = YOLOE.iou
    max_det: int | None = None
    agnostic_nms: bool = YOLOE.agnostic_nms
    imgsz: int | Sequence[int] | None = None
    tile: int | None = None
    overlap: float = 0.2
    template: str | None = None

    @classmethod
    def of(cls, family: Family, *args: Any, **given: Any) -> Self:
        defaults: dict[str, Any] = {"iou": family.iou, "agnostic_nms": family.agnostic_nms}
        if not args:
            defaults["conf"] = family.conf
        return cls(*args, **defaults | given)

    def __post_init__(self) -> None:
        if not isinstance(self.class_conf, Mapping | None):
            raise TypeError(f"class_conf is given as {{'person': 0.5}}, not as {self.class_conf!r}.")
        _check_between("conf", self.conf, 0, 1)
        _check_between("iou", self.iou, 0, 1)
        _check_between("overlap", self.overlap, 0.05, 0.9)
        for label, value in (self.class_conf or {}).items():
            _check_between(f"The conf of {label!r}", value, 0, 1)
        for name, count, minimum in (("max_det", self.max_det, 1), ("tile", self.tile, MIN_TILE)):
            if count is not None and (not isinstance(count, Integral) or count < minimum):
                raise ValueError(f"{name} is a whole number from {minimum} up, not {count!r}.")

    @property
    def limit(self) -> int:
        """The most objects that one pass of the network may give."""
        return int(self.max_det or DEFAULT_MAX_DET)

    def rules(self, vocabulary: Vocabulary) -> Rules:
        """Return rules that let one object more than the limit pass, which shows that there are too many."""
        own = {**vocabulary.thresholds, **(self.class_conf or {})}
        if unknown := sorted(own.keys() - set(vocabulary.labels)) if own else []:
            raise ValueError(f"{quoted(unknown)}: given a threshold, but not among the classes.")
        each = (
            np.array([own.get(label, self.conf) for label in vocabulary.labels], np.float32) if own else None
        )
        return Rules(
            float(self.conf) if each is None else each, float(self.iou), self.limit + 1, self.agnostic_nms
        )

    def warn_if_truncated(self, found: Detections) -> Detections:
        if found.is_truncated:
            message = f"An image has more objects than max_det, {self.limit:,}, so the weakest were dropped."
            warnings.warn(message, TooManyObjectsWarning, stacklevel=3)
        return found


def _check_between(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} is a number from {low} to {high}, not {value!r}.")
