"""The one way in which the commands and the server talk to a local model, whatever its engine."""

import os

from cache_core import Budget
from cache_core.installs import needing_extra, needing_full_install
from cache_core.stores.locations import Location
from text_cache.local.answering import EngineChat
from text_cache.local.chat_model import SHARED_SALT, ChatModel, ChatRequest, Text
from text_cache.local.storage import DAY

__all__ = ["SHARED_SALT", "ChatModel", "ChatRequest", "Text", "is_gguf", "load_chat_model"]


def is_gguf(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).lower().endswith(".gguf")


def load_chat_model(
    name: str | os.PathLike[str],
    *,
    cache: Location = None,
    budget: Budget | None = None,
    ttl: float = DAY,
    device: str | None = None,
    dtype: str | None = None,
    context: int | None = None,
) -> EngineChat:
    """Load a .gguf file with llama.cpp, or a name or folder with transformers. Only that one is imported."""
    if is_gguf(name):
        if dtype:
            raise ValueError("A GGUF file has its own types. Leave out --dtype.")
        with needing_extra("llama", "Running a GGUF file"):
            from text_cache.local.llama.chat import LlamaChat

        return LlamaChat.load(os.fspath(name), cache, budget, ttl, device, context)
    with needing_full_install("Running a language model"):
        from text_cache.local.transformers.chat import TransformersChat

    return TransformersChat.load(os.fspath(name), cache, budget, ttl, device, dtype, context)
