"""Ultralytics YOLOE with a text encoder that runs once per class name."""

from typing import TYPE_CHECKING, Any

from yoloe_cache.npz import load_prompt_embeddings

if TYPE_CHECKING:
    from yoloe_cache.model import CachedYOLOE

__all__ = ["CachedYOLOE", "load_prompt_embeddings"]


def __getattr__(name: str) -> Any:
    # On demand, so that reading an NPZ doesn't import torch.
    if name == "CachedYOLOE":
        from yoloe_cache.model import CachedYOLOE

        return CachedYOLOE
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
