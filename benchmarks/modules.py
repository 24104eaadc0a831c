"""Prompt modules on SmolLM2: the first token, and the cost in right answers, beside the plain prompt.

Name a part to run only that: `speed` or `quality`.
"""

import itertools
import random
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.measure import THREADS, Figures, medians, report, timed, workplace
from benchmarks.prefixes import ONE_TOKEN, load
from tests.support.language import SMOL
from tests.support.lookups import FACTS, TOWNS, world
from text_cache import CachedLM, Schema

DOCUMENT_TOKENS, ROUNDS = 600, 5
WORLDS, QUESTIONS_PER_WORLD = 10, 6
SYSTEM = "Answer from the notes below."


def first_token(lm: CachedLM) -> None:
    """Each round asks a new combination. Exact prefix caching has seen each document alone, too."""
    tokenizer = lm.tokenizer
    documents = {
        town: tokenizer.decode(tokenizer(text).input_ids[:DOCUMENT_TOKENS])
        for town, text in world(0, fillers=100)[0].items()
    }
    modules, unblended = lm.modules(Schema(documents)), lm.modules(Schema(documents), recompute=0)
    modules.warm()
    combinations = random.Random(0).sample(list(itertools.combinations(TOWNS, 3)), ROUNDS)

    def side(
        answer: Callable[[Any], Any], prepare: Callable[[], None] = lambda: None, maker: Any = modules
    ) -> Callable[[], Figures]:
        unasked = iter(combinations)

        def run() -> Figures:
            prepare()
            use = next(unasked)
            return timed(lambda: answer(maker.prompt(f"What does {use[1]} export?", use)))

        return run

    exact = load(SMOL)
    for town in TOWNS:
        exact.prefill(modules.prompt("?", [town]).input_ids)
    seen_alone = set(exact.cache.keys())

    def forget_combinations() -> None:
        for key in set(exact.cache.keys()) - seen_alone:
            exact.cache.delete(key)

    sides = {
        "no cache": side(lambda prompt: lm.model.generate(prompt.input_ids, **ONE_TOKEN)),
        "exact prefix caching": side(lambda p: exact.generate(p.input_ids, **ONE_TOKEN), forget_combinations),
        "the default": side(lambda prompt: modules.generate(prompt, **ONE_TOKEN)),
        "recompute=0": side(lambda prompt: unblended.generate(prompt, **ONE_TOKEN), maker=unblended),
    }
    seconds = {name: figures["seconds"] for name, figures in medians(sides, ROUNDS).items()}
    counts = modules.prefill(modules.prompt(f"What does {TOWNS[1]} export?", TOWNS[:3]))
    print(f"3 of 6 documents: {counts.cached_tokens:,} cached + {counts.computed_tokens} computed tokens")
    for ours, peer in itertools.product(("the default", "recompute=0"), ("no cache", "exact prefix caching")):
        report(f"first token at {ours}; the peer is {peer}", seconds[peer], seconds[ours])


def quality(lm: CachedLM, used: int, fillers: int) -> None:
    """An answer is right if the first of the possible values that it names is the true one."""
    right: Counter[str] = Counter()
    chance = random.Random(used)
    for seed in range(WORLDS):
        documents, answers = world(seed, fillers)
        modules = lm.modules(Schema({"system": SYSTEM, **documents}))
        for _ in range(QUESTIONS_PER_WORLD):
            towns, fact = chance.sample(TOWNS, used), chance.choice(list(FACTS))
            prompt = modules.prompt(f"What is the {fact} of {towns[0]}?", ["system", *towns])
            decoding = {
                "max_new_tokens": 20,
                "do_sample": False,
                "eos_token_id": lm.tokenizer.encode(".<|im_end|>"),
            }
            for name, output in (
                ("plain prompt", lm.generate(prompt.input_ids, **decoding)),
                ("modules", modules.generate(prompt, **decoding)),
            ):
                text = lm.tokenizer.decode(output[0, len(prompt) :])
                right[name] += first_named(FACTS[fact], text) == answers[towns[0], fact].lower()
    scores = ", ".join(f"{name} {count}" for name, count in right.items())
    print(f"{used} of 6 documents, {len(prompt)} tokens; right of {WORLDS * QUESTIONS_PER_WORLD}: {scores}")


def first_named(values: Sequence[str], text: str) -> str | None:
    found = re.search(rf"\b({'|'.join(values)})\b", text, re.IGNORECASE)
    return found[0].lower() if found else None


if __name__ == "__main__":
    parts = sys.argv[1:] or ["speed", "quality"]
    with workplace():
        torch.set_num_threads(THREADS)
        if "speed" in parts:
            first_token(load(SMOL))
        if "quality" in parts:
            for used in (1, 3):
                quality(load(SMOL), used, fillers=6)
