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
FAST_REPEATS, SLOW_REPEATS = 21, 5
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
def continuous_batching(name: str) -> Iterator[Callable[..., Any]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32
    )  # It edits its model.
    paging = transformers.ContinuousBatchingConfig(page_size=16, num_blocks=512, max_batch_tokens=512)
    settings = transformers.GenerationConfig(eos_token_id=-1, **ONE_TOKEN)
    with model.continuous_batching_context_manager(settings, continuous_batching_config=paging) as manager:

        def generate(ids: torch.Tensor, **_: Any) -> None:
            result = manager.get_result(manager.add_request(ids[0].tolist()), timeout=120)
            if result is None or result.error:
                raise RuntimeError(result and result.error)

        yield generate


def first_token(name: str, length: int) -> None:
    lm = load(name)
    model, prefix = lm.model, prefix_of(lm, length)
    print(f"\n{name}, {length:,} cached + {NEW_TOKENS} new tokens")
    slow = medians(
        {"none": asking(prefix, model.generate), "miss": lambda: missing(lm, prefix)},
        SLOW_REPEATS if length > 1000 else FAST_REPEATS,
    )

    def after_another_prompt() -> Figures:
        lm.prefill(torch.full_like(prefix, 9))
        return asking(prefix, lm.generate)()

    with continuous_batching(name) as paged:
        contenders = {
            "ours": asking(prefix, lm.generate),
            "deep-copy recipe": asking(prefix, deep_copy_recipe(model, prefix)),
            "continuous batching": asking(prefix, paged),
            "the floor: the new tokens alone": asking(prefix[:, :0], model.generate),
        }
        try:
            contenders["continuous batching"]()
        except (RuntimeError, ValueError, AttributeError) as error:
            print(f"Continuous batching can't run this model: {error}")
            del contenders["continuous batching"]
        medians(contenders, 2)
        fast = medians(contenders, FAST_REPEATS)
    ours, uncached = fast.pop("ours")["seconds"], slow["none"]["seconds"]
    report("hit; the peer is no cache", uncached, ours)
    for peer, figures in fast.items():
        report(f"hit; the peer is {peer}", figures["seconds"], ours)
    switching = medians({"ours": after_another_prompt}, FAST_REPEATS)["ours"]["seconds"]
    report("hit after an unrelated prompt; the peer is no cache", uncached, switching)
    report("miss; the peer is no cache", uncached, slow["miss"]["seconds"])
    if length == 2048:
        stored = load(name, None)
        stored.prefill(prefix)
        stored.cache.flush()
        child = partial(process, "-m", "benchmarks.prefixes", name, length)
        report("hit from disk in a new process; no cache", uncached, medians({"": child}, 5)[""]["call"])
        decoding(lm, prefix)


def missing(lm: CachedLM, prefix: torch.Tensor) -> Figures:
    lm.cache.clear()
    return asking(prefix, lm.generate)()


def from_disk(name: str, length: str) -> Figures:
    torch.seed()
    lm = load(name, None)
    seconds = asking(prefix_of(lm, int(length)), lm.generate)()["seconds"]
    assert lm.cache.stats.tiers["disk"].hits == 1
    return {"call": seconds}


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
    steps = medians({side: partial(step_of, generate) for side, generate in sides.items()}, SLOW_REPEATS)
    report("a decoding step; the peer is stock", steps["stock"]["seconds"], steps["ours"]["seconds"])
    check = medians({"": partial(timed, lm._fingerprinter.identify)}, FAST_REPEATS)[""]["seconds"]
    print(f"Rechecking the model takes {duration(check)}.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(from_disk(*sys.argv[1:])))
    else:
        with workplace():
            torch.set_num_threads(THREADS)
            for case in ((GPT2, 409), (SMOL, 2048), (SMOL, 4096)):
                first_token(*case)
