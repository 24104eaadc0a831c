"""YOLOE detection with a text encoder that runs once per class name."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yoloe_cache.vocabulary.npz import load_prompt_embeddings

if TYPE_CHECKING:
    from yoloe_cache.adapter.model import CachedYOLOE
    from yoloe_cache.detection.detections import Detections
    from yoloe_cache.detection.detector import Detector
    from yoloe_cache.labelling.detectors import LazyDetector
    from yoloe_cache.labelling.run import label
    from yoloe_cache.search.index import PhotoIndex
    from yoloe_cache.teaching.evaluation import evaluate
    from yoloe_cache.teaching.teacher import teach
    from yoloe_cache.vocabulary.class_files import read_classes

__all__ = [
    "CachedYOLOE",
    "Detections",
    "Detector",
    "LazyDetector",
    "PhotoIndex",
    "evaluate",
    "label",
    "load_prompt_embeddings",
    "read_classes",
    "teach",
]

# Imported on demand, so that reading an NPZ needs only numpy.
_MODULES = {
    "CachedYOLOE": "adapter.model",
    "Detections": "detection.detections",
    "Detector": "detection.detector",
    "LazyDetector": "labelling.detectors",
    "PhotoIndex": "search.index",
    "evaluate": "teaching.evaluation",
    "label": "labelling.run",
    "read_classes": "vocabulary.class_files",
    "teach": "teaching.teacher",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "CachedYOLOE":
        import_module(f"{__name__}.upstream")  # Without torch, it says which install has it.
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
