"""The first token behind a prefix: ours beside no cache, a deep copy and continuous batching.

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
from cache_core import Budget
from tests.support.language import GPT2, SMOL
from text_cache import CachedLM
from text_cache.cli.demo import SYSTEM
from text_cache.local.transformers.kv.attention import reusing_prefixes

PREFIX_TOKENS, NEW_TOKENS, DECODED_TOKENS = 2048, 8, 16
HIT_ROUNDS, MISS_ROUNDS = 11, 2
ONE_TOKEN = {"max_new_tokens": 1, "do_sample": False}


def load(name: str, cache: str | None = "memory://", budget: Budget | None = None) -> CachedLM:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return CachedLM.from_pretrained(name, cache=cache, budget=budget, device="cpu", dtype=torch.float32)


def prefix_of(lm: CachedLM, length: int) -> torch.Tensor:
    return lm.tokenizer(SYSTEM * (length // 400 + 1), return_tensors="pt").input_ids[:, :length]


def new_tokens(count: int = NEW_TOKENS) -> torch.Tensor:
    return torch.randint(1000, 40000, (1, count))


def asking(prefix: torch.Tensor, generate: Callable[..., Any], **options: Any) -> Callable[[], Figures]:
    def run() -> Figures:
        ids = torch.cat([prefix, new_tokens()], dim=1)
        return timed(lambda: generate(ids, attention_mask=torch.ones_like(ids), **(ONE_TOKEN | options)))

    return run


def deep_copy_recipe(model: Any, prefix: torch.Tensor) -> Callable[..., Any]:
    with torch.no_grad(), reusing_prefixes():  # Only to fill it sooner.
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


def missing(lm: CachedLM, prefix: torch.Tensor) -> Figures:
    lm.cache.clear()
    return asking(prefix, lm.generate)()


def after_another_prompt(lm: CachedLM, prefix: torch.Tensor) -> Figures:
    lm.prefill(torch.full_like(prefix[:, :64], 9))
    return asking(prefix, lm.generate)()


def decoding_step(prefix: torch.Tensor, generate: Callable[..., Any]) -> Figures:
    times: list[float] = []

    def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": DECODED_TOKENS + 1, "max_new_tokens": DECODED_TOKENS + 1}
    asking(prefix, generate, logits_processor=[note_time], **lengths)()
    return {"seconds": (times[-1] - times[0]) / DECODED_TOKENS}


def seconds_of(sides: dict[Any, Callable[[], Figures]], rounds: int) -> Figures:
    return {side: figures["seconds"] for side, figures in medians(sides, rounds).items()}


def beside_transformers(name: str, length: int, miss_rounds: int) -> None:
    """Outside our calls `lm.model` computes as stock does, so it serves as the peers' model."""
    lm = load(name)
    model, prefix = lm.model, prefix_of(lm, length)
    print(f"\n{name}, {length:,} cached + {NEW_TOKENS} new tokens")
    recipe, floor = deep_copy_recipe(model, prefix), asking(prefix[:, :0], model.generate)
    slow = seconds_of(
        {"none": asking(prefix, model.generate), "miss": partial(missing, lm, prefix)}, miss_rounds
    )
    sides = {"switching": partial(after_another_prompt, lm, prefix), "ours": asking(prefix, lm.generate)}
    sides["the floor: the new tokens alone"] = floor
    sides["the floor with our kernels"] = reusing_prefixes()(floor)
    sides["the deep-copy recipe"] = asking(prefix, recipe)
    if length == PREFIX_TOKENS:
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        own = CachedLM(stock, cache="memory://")
        own.prefill(prefix)
        sides["ours on a caller's model"] = asking(prefix, own.generate)
    with continuous_batching(name, prefix) as paged:
        hits = seconds_of(sides | {"continuous batching": asking(prefix, paged)}, HIT_ROUNDS)
    ours, switching = hits.pop("ours"), hits.pop("switching")
    for peer, seconds in {"no cache": slow["none"], **hits}.items():
        report(f"hit; the peer is {peer}", seconds, ours)
    report("hit after an unrelated prompt; the floor", hits["the floor: the new tokens alone"], switching)
    report("miss; the peer is no cache", slow["none"], slow["miss"])
    if length == PREFIX_TOKENS:
        decoders = {"stock": recipe, "ours": lm.generate}
        steps = seconds_of({side: partial(decoding_step, prefix, run) for side, run in decoders.items()}, 3)
        report("a decoding step; the peer is stock", steps["stock"], steps["ours"])
        check = seconds_of({"": partial(timed, lm._engine.fingerprinter.identify)}, 21)[""]
        print(f"Rechecking the model takes {duration(check)}.")


def in_new_processes(source: str) -> None:
    """A process's first call, served by the store that PROMPT_CACHE_URL names."""
    child = partial(process, "-m", "benchmarks.prefixes")
    child("ours")  # It fills the store.
    uncached, ours = child("none"), medians({"": partial(child, "ours")}, 3)[""]
    title = f"{PREFIX_TOKENS:,} tokens from {source}, first call in a process; no cache"
    report(title, uncached["call"], ours["call"])


def first_call(side: str) -> Figures:
    torch.seed()
    lm = load(SMOL, None)
    generate = lm.generate if side == "ours" else lm.model.generate
    return {"call": asking(prefix_of(lm, PREFIX_TOKENS), generate)()["seconds"]}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(first_call(sys.argv[1])))
    else:
        with workplace():
            torch.set_num_threads(THREADS)
            in_new_processes("disk")
            beside_transformers(GPT2, 409, MISS_ROUNDS)
            beside_transformers(SMOL, PREFIX_TOKENS, MISS_ROUNDS)
            beside_transformers(SMOL, 2 * PREFIX_TOKENS, 1)
