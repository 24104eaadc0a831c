"""Prompt modules on SmolLM2: the first token, and the cost in right answers, beside the plain prompt.

Name a part to run only that.
"""

import itertools
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

import click
import torch

from benchmarks.answers import FIRST_TOKEN, SYSTEM, Case, Judge
from benchmarks.measure import THREADS, Figures, medians, report, timed, workplace
from benchmarks.prefixes import ONE_TOKEN, load
from tests.support.language import SMOL
from tests.support.lookups import FACTS, TOWNS, world
from text_cache import CachedLM, Schema

DOCUMENT_TOKENS = 600
WORLDS, QUESTIONS_PER_WORLD = 10, 6


def first_token(lm: CachedLM, rounds: int) -> None:
    """Each round asks a new combination. Exact prefix caching has seen each document alone, too."""
    tokenizer = lm.tokenizer
    documents = {
        town: tokenizer.decode(tokenizer(text).input_ids[:DOCUMENT_TOKENS])
        for town, text in world(0, fillers=100)[0].items()
    }
    modules, unblended = lm.modules(Schema(documents)), lm.modules(Schema(documents), recompute=0)
    modules.warm()
    combinations = random.Random(0).sample(list(itertools.combinations(TOWNS, 3)), rounds)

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
    seconds = {name: figures["seconds"] for name, figures in medians(sides, rounds).items()}
    counts = modules.prefill(modules.prompt(f"What does {TOWNS[1]} export?", TOWNS[:3]))
    print(f"3 of 6 documents: {counts.cached_tokens:,} cached + {counts.computed_tokens} computed tokens")
    for ours, peer in itertools.product(("the default", "recompute=0"), ("no cache", "exact prefix caching")):
        report(f"first token at {ours}; the peer is {peer}", seconds[peer], seconds[ours])


def quality(lm: CachedLM, used: int) -> None:
    right: Counter[str] = Counter()
    chance = random.Random(used)
    for seed in range(WORLDS):
        documents, answers = world(seed, fillers=6)
        modules = lm.modules(Schema({"system": SYSTEM, **documents}))
        for _ in range(QUESTIONS_PER_WORLD):
            towns, fact = chance.sample(TOWNS, used), chance.choice(list(FACTS))
            subject, texts = f"{fact} of {towns[0]}", [documents[town] for town in towns]
            question, answer = f"What is the {subject}?", answers[towns[0], fact]
            judge = Judge(lm, Case(question, texts, FACTS[fact], answer, f"The {subject} is"))
            prompt = modules.prompt(question, ["system", *towns])
            right["plain prompt"] += judge.is_right(lm.generate(prompt.input_ids, **FIRST_TOKEN))
            right["modules"] += judge.is_right(modules.generate(prompt, **FIRST_TOKEN))
    scores = ", ".join(f"{name} {count}" for name, count in right.items())
    print(f"{used} of 6 documents, {len(prompt)} tokens; right of {WORLDS * QUESTIONS_PER_WORLD}: {scores}")


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["speed", "quality"]))
@click.option("--rounds", type=click.IntRange(1, 20), default=5, show_default=True, help="Of `speed`.")
@click.option("--used", type=click.IntRange(1, 6), default=3, show_default=True, help="Texts in `quality`.")
def main(parts: tuple[str, ...], rounds: int, used: int) -> None:
    with workplace():
        torch.set_num_threads(THREADS)
        if not parts or "speed" in parts:
            first_token(load(SMOL), rounds)
        if not parts or "quality" in parts:
            quality(load(SMOL), used)


if __name__ == "__main__":
    main()
