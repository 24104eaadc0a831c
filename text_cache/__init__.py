"""Caches for language models."""

from typing import TYPE_CHECKING, Any

from cache_core.installs import needing_extra, needing_full_install
from text_cache.local.transformers.documents.schema import Schema
from text_cache.responses.cache import ResponseCache
from text_cache.responses.inspect import OfflineError, first_difference
from text_cache.responses.usage import Prices

if TYPE_CHECKING:
    from text_cache.local.llama.model import CachedLlama as CachedLlama
    from text_cache.local.transformers.lm import CachedLM

# CachedLlama is left out, or `import *` would need its extra.
__all__ = ["CachedLM", "OfflineError", "Prices", "ResponseCache", "Schema", "first_difference"]


def __getattr__(name: str) -> Any:
    # On demand, so that what needs no model doesn't import torch.
    if name == "CachedLM":
        with needing_full_install("CachedLM"):
            from text_cache.local.transformers.lm import CachedLM

        return CachedLM
    if name == "CachedLlama":
        with needing_extra("llama", "CachedLlama"):
            from text_cache.local.llama.model import CachedLlama

        return CachedLlama
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
