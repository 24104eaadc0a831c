"""The first token behind a cached prefix: ours beside no cache, a deep copy and continuous batching.

Every side generates one token in float32, and every request ends in 8 tokens that no cache has seen.
"""

import copy
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.measure import THREADS, Figures, duration, medians, process, report, timed, workplace
from tests.support.language import GPT2, SMOL
from text_cache import CachedLM
from text_cache.cli.demo import SYSTEM

NEW_TOKENS, DECODED_TOKENS = 8, 32
ROUNDS, HITS_A_ROUND = 7, 3
ONE_TOKEN = {"max_new_tokens": 1, "do_sample": False}


def load(name: str, cache: str | None = "memory://") -> CachedLM:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return CachedLM.from_pretrained(name, cache=cache, dtype=torch.float32)


def prefix_of(lm: CachedLM, length: int) -> torch.Tensor:
    return lm.tokenizer(SYSTEM * (length // 400 + 1), return_tensors="pt").input_ids[:, :length]


def asking(prefix: torch.Tensor, generate: Callable[..., Any], **options: Any) -> Callable[[], Figures]:
    def run() -> Figures:
        ids = torch.cat([prefix, torch.randint(1000, 40000, (1, NEW_TOKENS))], dim=1)
        return timed(lambda: generate(ids, attention_mask=torch.ones_like(ids), **(ONE_TOKEN | options)))

    return run


def deep_copy_recipe(model: Any, prefix: torch.Tensor) -> Callable[..., Any]:
    with torch.no_grad():
        filled = model(prefix, use_cache=True, logits_to_keep=1).cache
    return lambda ids, **options: model.generate(ids, cache=copy.deepcopy(filled), **options)


@contextmanager
def continuous_batching(name: str, prefix: torch.Tensor) -> Iterator[Callable[..., Any]]:
    """With a model of its own, because it edits it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    paging = transformers.ContinuousBatchingConfig(page_size=16, num_blocks=512, max_batch_tokens=512)
    settings = transformers.GenerationConfig(eos_token_id=-1, **ONE_TOKEN)
    with model.continuous_batching_context_manager(settings, continuous_batching_config=paging) as manager:

        def generate(ids: torch.Tensor, max_new_tokens: int, **_: Any) -> None:
            request = manager.add_request(ids[0].tolist(), max_new_tokens=max_new_tokens)
            result = manager.get_result(request, timeout=120)
            if result is None or result.error:
                raise RuntimeError(result and result.error)

        generate(prefix, 3)  # It doesn't keep the pages of a request's last step.
        yield generate


def first_token(name: str, length: int) -> None:
    lm = load(name)
    model, prefix = lm.model, prefix_of(lm, length)
    print(f"\n{name}, {length:,} cached + {NEW_TOKENS} new tokens")
    recipe = deep_copy_recipe(model, prefix)

    def miss() -> Figures:
        lm.cache.clear()
        return asking(prefix, lm.generate)()

    def after_another_prompt() -> Figures:
        lm.prefill(torch.full_like(prefix[:, :64], 9))
        return asking(prefix, lm.generate)()

    with continuous_batching(name, prefix) as paged:
        quick = {
            "ours": asking(prefix, lm.generate),
            "the deep-copy recipe": asking(prefix, recipe),
            "continuous batching": asking(prefix, paged),
            "the floor: the new tokens alone": asking(prefix[:, :0], model.generate),
            "switching": after_another_prompt,
        }

        def hits() -> Figures:
            return {side: figures["seconds"] for side, figures in medians(quick, HITS_A_ROUND).items()}

        hits()
        rounds = medians({"none": asking(prefix, model.generate), "miss": miss, "hits": hits}, ROUNDS)
    uncached, ours, switching = rounds["none"]["seconds"], *map(rounds["hits"].pop, ("ours", "switching"))
    for peer, seconds in {"no cache": uncached, **rounds["hits"]}.items():
        report(f"hit; the peer is {peer}", seconds, ours)
    report("hit after an unrelated prompt; the peer is no cache", uncached, switching)
    report("miss; the peer is no cache", uncached, rounds["miss"]["seconds"])
    if length == 2048:
        decoding(lm, prefix)


def new_processes(name: str, length: int) -> None:
    sides = {
        side: partial(process, "-m", "benchmarks.prefixes", name, length, side) for side in ("none", "ours")
    }
    sides["ours"]()  # It fills the folder.
    first = medians(sides, 5)
    report(
        f"{length:,} tokens from disk, first call in a process; no cache",
        first["none"]["call"],
        first["ours"]["call"],
    )


def first_call(name: str, length: str, side: str) -> Figures:
    torch.seed()
    lm = load(name, None)
    generate = lm.generate if side == "ours" else lm.model.generate
    return {"call": asking(prefix_of(lm, int(length)), generate)()["seconds"]}


def decoding(lm: CachedLM, prefix: torch.Tensor) -> None:
    def step_of(generate: Callable[..., Any]) -> Figures:
        times: list[float] = []

        def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        lengths = {"min_new_tokens": DECODED_TOKENS, "max_new_tokens": DECODED_TOKENS}
        asking(prefix, generate, logits_processor=[note_time], **lengths)()
        return {"seconds": (times[-1] - times[0]) / (len(times) - 1)}

    sides = {"stock": deep_copy_recipe(lm.model, prefix), "ours": lm.generate}
    steps = medians({side: partial(step_of, generate) for side, generate in sides.items()}, ROUNDS)
    report("a decoding step; the peer is stock", steps["stock"]["seconds"], steps["ours"]["seconds"])
    check = medians({"": partial(timed, lm._engine.fingerprinter.identify)}, 21)[""]["seconds"]
    print(f"Rechecking the model takes {duration(check)}.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(first_call(*sys.argv[1:])))
    else:
        with workplace():
            torch.set_num_threads(THREADS)
            new_processes(SMOL, 2048)
            for case in ((GPT2, 409), (SMOL, 2048), (SMOL, 4096)):
                first_token(*case)
