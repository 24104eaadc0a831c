"""What a call to a detector may choose, checked in one place."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

from yoloe_cache.selection import Rules


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `Detector.detect`. The defaults are Ultralytics' for YOLOE.

    Args:
        conf: The score that an object must exceed.
        masks: Whether to compute masks. As in Ultralytics, an object with an empty mask is then dropped.
        iou: The overlap above which the weaker of two boxes goes.
        max_det: The most objects in one image.
        agnostic_nms: Whether boxes of different classes suppress each other.
        imgsz: The network's input size, or its height and width. By default the model's.
        template: Wraps each text, as in "a photo of a {}".
    """

    conf: float = 0.25
    masks: bool = False
    _: KW_ONLY
    iou: float = 0.7
    max_det: int = 300
    agnostic_nms: bool = True
    imgsz: int | Sequence[int] | None = None
    template: str | None = None

    def __post_init__(self) -> None:
        for name in ("conf", "iou"):
            if not isinstance(value := getattr(self, name), Real) or not 0 <= float(value) <= 1:
                raise ValueError(f"{name} is a number from 0 to 1, not {value!r}.")
        if not isinstance(self.max_det, Integral) or self.max_det < 1:
            raise ValueError(f"max_det is a whole number from 1 up, not {self.max_det!r}.")

    @property
    def rules(self) -> Rules:
        return Rules(float(self.conf), float(self.iou), int(self.max_det), self.agnostic_nms)
