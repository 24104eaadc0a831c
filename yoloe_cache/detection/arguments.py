"""What opens a detector, as a value that is quick to import and can be sent to another machine."""

import os
from dataclasses import KW_ONLY, dataclass

from cache_core import Budget
from cache_core.stores.locations import Location


@dataclass(frozen=True)
class DetectorArguments:
    """`Detector` describes each of them."""

    model: str | os.PathLike[str] = "yoloe-11s-seg.pt"
    runtime: str = "auto"
    encoder: str | os.PathLike[str] | None = None
    cache: Location = None
    cache_images: bool = False
    _: KW_ONLY
    device: str | int | None = None
    nms: bool | None = None
    budget: Budget | None = None
    image_budget: Budget | None = None
