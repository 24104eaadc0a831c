"""What labelling needs of a detector, and opening one only once there is work for it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from cache_core import Cache
from yoloe_cache import bundled
from yoloe_cache.detection.arguments import DetectorArguments
from yoloe_cache.network.errors import NeedsUltralyticsError

if TYPE_CHECKING:
    from yoloe_cache.detection.detections import Detections
    from yoloe_cache.detection.detector import Detector
    from yoloe_cache.detection.image_cache import ImageCache
    from yoloe_cache.media.pictures import Picture
    from yoloe_cache.vocabulary.vocabulary import Vocabulary


class AnyDetector(Protocol):
    """The part of `Detector` that `UltralyticsDetector` has too."""

    image_cache: "ImageCache | None"

    @property
    def cache(self) -> Cache[Any]: ...
    @property
    def has_masks(self) -> bool: ...
    def vocabulary(self, classes: Any, template: str | None = None, imgsz: Any = None) -> "Vocabulary": ...
    def save_prompt_embeddings(self, file: Path, classes: "Vocabulary") -> Path: ...
    def read(self, image: Any) -> "Picture": ...
    def stream(self, images: Iterable[Any], classes: Any, **settings: Any) -> Iterator["Detections"]: ...


class LazyDetector(DetectorArguments):
    """`Detector`'s arguments, for `label`, which loads the model only if some source needs it."""

    @classmethod
    def like(cls, detector: "Detector") -> Self:
        """Return the arguments that open the same detector again."""
        lazy = cls(**vars(detector.arguments))
        is_toy = detector.identity.name == bundled.MODEL_NAME
        return replace(lazy, model=bundled.MODEL_NAME) if is_toy else lazy

    def open(self, track: bool = False) -> AnyDetector:
        """Load the model. Tracking, and models that a `Detector` can't run, go through Ultralytics."""
        from yoloe_cache.detection.detector import Detector
        from yoloe_cache.network.package import is_export
        from yoloe_cache.weights import hub

        reason = "Tracking needs a YOLOE checkpoint and the torch runtime."
        if not track:
            try:
                return Detector(**vars(self))
            except NeedsUltralyticsError as error:
                reason = f"{error.cause} Leave --runtime out."
        if self.runtime not in ("auto", "torch") or is_export(self.model) or hub.means_owl(self.model):
            raise ValueError(reason)
        return self._open_in_ultralytics(track)

    def _open_in_ultralytics(self, track: bool) -> AnyDetector:
        from yoloe_cache import upstream  # noqa: F401 (it says which install has torch)
        from yoloe_cache.adapter.frames import UltralyticsDetector
        from yoloe_cache.adapter.model import CachedYOLOE

        if "_openvino_model" in Path(self.model).name.lower():  # Ultralytics' own import would be reported.
            from yoloe_cache.runtimes import openvino_runtime  # noqa: F401
        names = "encoder", "cache", "cache_images", "budget", "image_budget"
        try:
            model = CachedYOLOE(os.fspath(self.model), **{name: getattr(self, name) for name in names})
        except (ValueError, OSError):
            raise
        except Exception as error:  # Unpickling a damaged or foreign checkpoint can raise anything.
            raise ValueError(f"Can't load the model {self.model}: {error}") from error
        return UltralyticsDetector(model, track, self.device, self.nms)
