"""`CachedLlama` beside stock llama.cpp, `LlamaDiskCache` and `CachedLM`, with SmolLM2.

It needs the `llama` extra. Name parts to run only those.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from llama_cpp import Llama, LlamaDiskCache

from benchmarks.measure import THREADS, Figures, medians, process, report, timed, workplace
from text_cache import CachedLlama
from text_cache.cli.demo import SYSTEM

PARTS = ("miss", "hit", "step", "process", "transformers")
FILES = {"float32": "smol-f32.gguf", "Q8_0": "smol-q8.gguf"}
NEW_TOKENS, UNRELATED_TOKENS, DECODED_TOKENS = 8, 32, 16
HIT_ROUNDS, STEP_ROUNDS, PROCESS_ROUNDS = 15, 5, 3
ONE_TOKEN = {"max_tokens": 1, "temperature": 0}
Turn = Callable[[], Figures]


def load(side: str, model: Path, folder: Path, length: int, flash: bool) -> Llama:
    settings = {"n_ctx": length + 256, "n_threads": THREADS, "n_threads_batch": THREADS, "flash_attn": flash}
    if side == "ours":
        return CachedLlama(str(model), cache=str(folder / side), verbose=False, **settings)
    llm = Llama(str(model), verbose=False, **settings)
    if side == "LlamaDiskCache":
        llm.set_cache(LlamaDiskCache(str(folder / side)))
    return llm


def prefix_of(llm: Llama, length: int) -> list[int]:
    return llm.tokenize(SYSTEM.encode() * (length // 400 + 1))[:length]


def new_tokens() -> list[int]:
    return random.sample(range(1000, 40000), NEW_TOKENS)


def expecting(llm: Llama, cached: int) -> dict[str, Any]:
    """Options that stop the benchmark if our side reuses more or fewer tokens than the row says."""

    def check(usage: Any) -> None:
        if usage.cached_tokens not in (cached, cached + 1):  # Two random endings may begin alike.
            sys.exit(f"Expected {cached} cached tokens, but got {usage}.")

    return {"on_usage": check} if isinstance(llm, CachedLlama) else {}


def settle(llm: Llama) -> None:
    """Wait for our writes, which must not run into the peer's turn."""
    if isinstance(llm, CachedLlama):
        llm.cache.flush()


def hit(llm: Llama, prefix: list[int], cached: int | None = None) -> Figures:
    prompt, options = prefix + new_tokens(), expecting(llm, len(prefix) if cached is None else cached)
    figures = timed(lambda: llm.create_completion(prompt, **ONE_TOKEN, **options))
    settle(llm)
    return figures


def miss(llm: Llama, prefix: list[int]) -> Figures:
    llm.reset()
    if isinstance(llm, CachedLlama):
        llm.cache.clear()
    return hit(llm, prefix, cached=0)


def after_another_prompt(llm: Llama, prefix: list[int]) -> Figures:
    llm.create_completion([9] * UNRELATED_TOKENS, **ONE_TOKEN)
    settle(llm)
    return hit(llm, prefix)


def decoding_step(llm: Llama, prefix: list[int]) -> Figures:
    tokens = llm.generate(prefix + new_tokens(), temp=0, **expecting(llm, len(prefix)))
    next(tokens)
    seconds = timed(lambda: [next(tokens) for _ in range(DECODED_TOKENS)])["seconds"]
    tokens.close()
    settle(llm)
    return {"seconds": seconds / DECODED_TOKENS}


def first_call(side: str, model: str, folder: str, length: str, flash: str) -> Figures:
    """Time a new process's first token. It is streamed, so that neither cache's writing counts."""
    start = time.perf_counter()
    llm = load(side, Path(model), Path(folder), int(length), flash == "True")
    Llama.eval(llm, [9])  # The weights are mapped lazily, and loading them isn't what is compared.
    llm.reset()
    loading, prefix = time.perf_counter() - start, prefix_of(llm, int(length))
    prompt, options = prefix + new_tokens(), expecting(llm, len(prefix))
    call = timed(lambda: next(llm.create_completion(prompt, stream=True, **ONE_TOKEN, **options)))
    return {"loading": loading, "call": call["seconds"]}


def transformers_turns(length: int) -> dict[str, Turn]:
    import torch

    from benchmarks import prefixes

    torch.set_num_threads(THREADS)
    lm = prefixes.load(prefixes.SMOL)
    prefix = prefixes.prefix_of(lm, length)
    return {
        "miss": partial(prefixes.missing, lm, prefix),
        "hit": prefixes.asking(prefix, lm.generate),
        "step": partial(prefixes.decoding_step, prefix, lm.generate),
    }


def beside_stock(model: Path, folder: Path, options: argparse.Namespace, other: dict[str, Turn]) -> None:
    """The misses leave the prefix in each engine and on disk, for all the later rows."""
    place = model, folder, options.tokens, options.flash_attention
    stock, ours = load("stock", *place), load("ours", *place)
    prefix = prefix_of(stock, options.tokens)

    def compare(part: str, title: str, turn: Callable[..., Figures], rounds: int, **more: Turn) -> Figures:
        sides = {"stock": partial(turn, stock, prefix), "ours": partial(turn, ours, prefix), **more}
        if other:
            sides["CachedLM"] = other[part]
        seconds = {side: figures["seconds"] for side, figures in medians(sides, rounds).items()}
        for peer in ("stock", "CachedLM") if other else ("stock",):
            report(f"{title}; the peer is {peer}", seconds[peer], seconds["ours"])
        return seconds

    compare("miss", "miss", miss, options.repeats if "miss" in options.parts else 1)
    if "hit" in options.parts:
        switching = partial(after_another_prompt, ours, prefix)
        seconds = compare("hit", "resident hit", hit, HIT_ROUNDS, switching=switching)
        for side, whose in ("stock", "stock's"), ("ours", "our"):
            title = f"hit after an unrelated prompt; {whose} resident hit"
            report(title, seconds[side], seconds["switching"])
    if "step" in options.parts:
        compare("step", "decoding step", decoding_step, STEP_ROUNDS)
    if "process" in options.parts:
        LlamaDiskCache(str(folder / "LlamaDiskCache"))[prefix] = stock.save_state()
        child = partial(process, "-m", "benchmarks.llama", "--first-call")
        sides = {side: partial(child, side, *place) for side in ("LlamaDiskCache", "ours")}
        runs = medians(sides, PROCESS_ROUNDS) | {"stock": child("stock", *place)}
        for peer in ("stock", "LlamaDiskCache"):
            report(f"a new process's first token; {peer}", runs[peer]["call"], runs["ours"]["call"])
        report("loading the model before it; stock", runs["stock"]["loading"], runs["ours"]["loading"])
    stock.close()
    ours.close()


def written(model: Path, precision: str) -> Path:
    if not model.exists():
        from tests.support.gguf_files import write_smollm

        model.parent.mkdir(parents=True, exist_ok=True)
        write_smollm(model, quantise=precision == "Q8_0")
    return model


def parsed() -> argparse.Namespace:
    def absolute(name: str) -> Path:
        return Path(name).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        help=f"Any of: {', '.join(PARTS)}. `transformers` adds CachedLM to the first three.",
    )
    parser.add_argument("--precision", choices=FILES, help="Only this one.")
    parser.add_argument("--tokens", type=int, default=2048, help="The prefix's length.")
    parser.add_argument("--repeats", type=int, default=3, help="How often a miss is timed.")
    parser.add_argument(
        "--flash-attention",
        action=argparse.BooleanOptionalAction,
        default=True,
    )
    parser.add_argument("--models", type=absolute, help="A folder that keeps the GGUF files between runs.")
    options = parser.parse_args()
    options.parts = set(options.parts or PARTS)
    if unknown := options.parts - set(PARTS):
        parser.error(f"No part is called {unknown.pop()}. Choose from {', '.join(PARTS)}.")
    return options


def main(options: argparse.Namespace) -> None:
    with workplace() as folder:
        for precision in [options.precision] if options.precision else FILES:
            model = written((options.models or folder) / FILES[precision], precision)
            print(f"{precision}, behind {options.tokens:,} tokens", flush=True)
            with_torch = "transformers" in options.parts and precision == "float32"
            other = transformers_turns(options.tokens) if with_torch else {}
            beside_stock(model, folder / precision, options, other)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first-call"]:
        print(json.dumps(first_call(*sys.argv[2:])))
    else:
        main(parsed())
