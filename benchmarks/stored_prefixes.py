"""The first token behind a prefix in a folder: in the page cache, on a cold disk, and missing.

A GPU runs a seeded model of Llama-8B's shape in bfloat16, and a CPU runs SmolLM2. It needs Linux.
"""

import os
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.measure import THREADS, Figures, medians, report, timed, workplace
from benchmarks.prefixes import ONE_TOKEN, PREFIX_TOKENS, load, new_tokens
from tests.support.language import SMOL
from text_cache import CachedLM

ROUNDS = 3
LLAMA_8B = {
    "vocab_size": 128_256,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def seeded_8b() -> CachedLM:
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_8B)
        return CachedLM(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval())


def first_token(model: CachedLM | transformers.PreTrainedModel, prefix: torch.Tensor) -> Figures:
    ids = torch.cat([prefix, new_tokens()], dim=1).to(model.device)
    return timed(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **ONE_TOKEN).tolist())


def miss(lm: CachedLM, prefix: torch.Tensor) -> Figures:
    lm.cache.clear()
    figures = first_token(lm, prefix)
    lm.cache.flush()
    return figures


def hit(lm: CachedLM, prefix: torch.Tensor, cold_folder: Path | None = None) -> Figures:
    """With nothing in memory, and no memory of a slow store."""
    lm.prefill(new_tokens())  # It takes the prefix's place in the workspace.
    lm.cache.flush()
    for size in (0, lm.cache.namespace.default_hot_bytes):
        lm.cache.set_default_hot_bytes(size)
    rates = lm._engine.rates
    rates._cache.delete(rates._key("loading"))
    for path in cold_folder.rglob("*.bin") if cold_folder else ():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    figures = first_token(lm, prefix)
    lm.cache.flush()
    return figures


def beside_no_cache(lm: CachedLM, length: int, folder: Path) -> None:
    prefix = new_tokens(length)
    sides = {
        "none": partial(first_token, lm.model, prefix),
        "a miss": partial(miss, lm, prefix),
        "from the page cache": partial(hit, lm, prefix),
        "from a cold disk": partial(hit, lm, prefix, folder),
    }
    figures = medians(sides, ROUNDS)
    uncached = figures.pop("none")["seconds"]
    for side, ours in figures.items():
        report(f"{length:,} tokens, {side}; the peer is no cache", uncached, ours["seconds"])
    print(lm.cache.stats.counters)


if __name__ == "__main__":
    with workplace() as folder:
        torch.set_num_threads(THREADS)
        has_gpu = torch.cuda.is_available()
        lm = seeded_8b() if has_gpu else load(SMOL, None)
        for length in (8192, 32_768) if has_gpu else (PREFIX_TOKENS,):
            beside_no_cache(lm, length, folder)
