"""`Scores`: how well each class was found."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from yoloe_cache.teaching import matching

AVERAGED = ("ap", "ap50", "precision", "recall", "f1", "best_f1", "proposed")


@dataclass(frozen=True)
class ClassScores:
    """One class's scores. All but `ap` are at an IoU of 0.5. What needs an object is NaN if there is none.

    Attributes:
        objects: How many are labelled.
        ap: COCO's average precision, over IoU from 0.5 to 0.95.
        conf: The threshold that `right`, `wrong`, `precision`, `recall` and `f1` are for.
        best_threshold: The `conf` that gives `best_f1` on these pictures.
        proposed: The share of the objects that the network has a box for, whatever its score.
        curve: The interpolated precision at recalls of 0, 0.01 and so on up to 1.
    """

    objects: int
    ap: float
    ap50: float
    conf: float
    right: int
    wrong: int
    precision: float
    recall: float
    f1: float
    best_threshold: float
    best_f1: float
    proposed: float
    curve: list[float] = field(repr=False)

    @classmethod
    def of(
        cls,
        pictures: Sequence[matching.Matches],
        counts: matching.Counts,
        conf: float,
        floor: float,
        proposed: int,
    ) -> Self:
        curves = matching.precision_curves(pictures)
        threshold, best_f1 = matching.best_threshold(pictures, floor)
        return cls(
            objects=counts.objects,
            ap=float(curves.mean()),
            ap50=float(curves[0].mean()),
            conf=conf,
            right=counts.right,
            wrong=counts.wrong,
            precision=counts.precision if counts.objects or counts.wrong else math.nan,
            recall=counts.recall,
            f1=counts.f1,
            best_threshold=threshold,
            best_f1=best_f1 if counts.objects else math.nan,
            proposed=proposed / counts.objects if counts.objects else math.nan,
            curve=curves[0].tolist(),
        )


@dataclass(frozen=True)
class Scores(Mapping[str, ClassScores]):
    """Each class's scores, by its name.

    Attributes:
        pictures: How many were scored.
        partly_judged: Those of them in which only some boxes are known, so that recall counts no others.
    """

    classes: dict[str, ClassScores]
    pictures: int
    partly_judged: int = 0

    def __getitem__(self, name: str) -> ClassScores:
        return self.classes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.classes)

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def mean(self) -> dict[str, float]:
        """The means over the classes that have objects. That of "ap" is COCO's mAP."""
        labelled = [score for score in self.values() if score.objects]
        return {key: fmean([getattr(score, key) for score in labelled] or [math.nan]) for key in AVERAGED}

    def to_dict(self) -> dict[str, Any]:
        """Return data for JSON, with None in place of NaN."""
        return {
            "pictures": self.pictures,
            "partly_judged": self.partly_judged,
            "mean": _without_nan(self.mean),
            "classes": {name: _without_nan(vars(score)) for name, score in self.items()},
        }


def _without_nan(values: Mapping[str, Any]) -> dict[str, Any]:
    def is_nan(value: Any) -> bool:
        return math.isnan(value[0] if isinstance(value, list) else value)

    return {key: None if is_nan(value) else value for key, value in values.items()}
