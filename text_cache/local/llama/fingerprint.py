"""All that a model's KV depends on, beside the tokens."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import llama_cpp
from llama_cpp import Llama

from cache_core import make_key
from cache_core.digests import Digests

SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")

# Threads, batch sizes and devices change only the rounding, so machines that differ in them share prefixes.
SETTINGS = (
    "attention_type",
    "flash_attn_type",
    "rope_freq_base",
    "rope_freq_scale",
    "rope_scaling_type",
    "type_k",
    "type_v",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_ext_factor",
    "yarn_orig_ctx",
)


def weight_files(model_path: str, lora_path: str | None) -> list[Path]:
    """List the files that llama.cpp will read: the model, its other shards and its adapter."""
    paths = [model_path]
    if shard := SHARD.fullmatch(model_path):
        paths = [f"{shard[1]}-{number:05}-of-{shard[2]}.gguf" for number in range(1, int(shard[2]) + 1)]
    return [Path(path) for path in (*paths, lora_path) if path and Path(path).is_file()]


class MappedFiles:
    """llama.cpp maps its files, so writing into one changes the running model. Replacing it doesn't."""

    def __init__(self, files: list[Path]) -> None:
        self._loaded = {path.resolve(): path.stat() for path in files}

    def were_overwritten(self) -> bool:
        for path, loaded in self._loaded.items():
            with suppress(OSError):
                if os.path.samestat(now := path.stat(), loaded) and now.st_mtime_ns != loaded.st_mtime_ns:
                    return True
        return False


def fingerprint(llama: Llama, files: list[Path], digests: Digests) -> str:
    described = {
        "files": [digests.of_file(path) for path in files],
        "library": [llama_cpp.__version__, *map(digests.of_file, _substituted_library())],
        "settings": {name: getattr(llama.context_params, name) for name in SETTINGS},
        "lora_scale": float(llama.lora_scale) if llama.lora_path else None,
        "overrides": llama.kv_overrides or None,
        "long_context": llama.n_ctx() if llama.kv_overrides else _exceeds_original_context(llama),
    }
    return make_key("llama.cpp", json.dumps(described, sort_keys=True))


def _substituted_library() -> list[Path]:
    """Find a build of llama.cpp that the package's version says nothing about."""
    folder = os.environ.get("LLAMA_CPP_LIB_PATH")
    return sorted(path for path in Path(folder).glob("*llama.*") if path.is_file()) if folder else []


def _exceeds_original_context(llama: Llama) -> bool:
    """Tell which of LongRoPE's two sets of frequencies is used. The context's size picks it."""
    architecture = llama.metadata.get("general.architecture")
    original = llama.metadata.get(f"{architecture}.rope.scaling.original_context_length")
    return bool(llama.n_ctx() > int(original or llama_cpp.llama_model_n_ctx_train(llama.model)))
