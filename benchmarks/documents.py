"""Documents on SmolLM2: right answers and the first token for several shares, beside the plain prompt.

Name parts to run only those. Each question is both timed and judged, but those of `long` are only timed.
The choice of tokens was tuned on `lookups` alone.
"""

import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import click
import torch

from benchmarks.answers import FIRST_TOKEN, SYSTEM, Case, Judge
from benchmarks.measure import THREADS, report, workplace
from benchmarks.prefixes import load
from tests.support.articles import NUMBERS, articles
from tests.support.diaries import GOODS, shopping_diary
from tests.support.language import SMOL
from tests.support.lookups import FACTS, TOWNS, world
from text_cache import CachedLM
from text_cache.local.transformers.kv.attention import reusing_prefixes

SHARES = (0, 0.15, 0.3, 0.5)
WORLDS, QUESTIONS_PER_WORLD, TEXTS_PER_PROMPT, LONG_QUESTIONS = 6, 10, 3, 3
PLAIN = "plain prompt"


def lookups(fillers: int = 6) -> Iterator[Case]:
    chance = random.Random(0)
    for seed in range(WORLDS):
        documents, answers = world(seed, fillers)
        for _ in range(QUESTIONS_PER_WORLD):
            towns, fact = chance.sample(TOWNS, TEXTS_PER_PROMPT), chance.choice(list(FACTS))
            town, texts = chance.choice(towns), [documents[town] for town in towns]
            subject = f"{fact} of {town}"
            yield Case(
                f"What is the {subject}?", texts, FACTS[fact], answers[town, fact], f"The {subject} is"
            )


def readings() -> Iterator[Case]:
    chance = random.Random(0)
    for seed in range(WORLDS):
        answers = articles(seed)
        for _ in range(QUESTIONS_PER_WORLD):
            texts = chance.sample(list(answers), TEXTS_PER_PROMPT)
            question, number = chance.choice(list(answers[chance.choice(texts)].items()))
            yield Case(question, texts, NUMBERS, number)


def purchases() -> Iterator[Case]:
    chance = random.Random(0)
    for seed in range(WORLDS):
        entries = shopping_diary(seed, asides=6)
        for _ in range(QUESTIONS_PER_WORLD):
            texts = chance.sample(list(entries), TEXTS_PER_PROMPT)
            person, good = chance.choice(list(entries[chance.choice(texts)].items()))
            yield Case(f"What did {person} buy?", texts, GOODS, good, f"{person} bought a")


def long_lookups() -> Iterator[Case]:
    return islice(lookups(fillers=50), LONG_QUESTIONS)


def compare(lm: CachedLM, title: str, cases: list[Case], shares: Sequence[float], is_judged: bool) -> None:
    """The sides take turns at each question, once its texts are stored. Ours include tokenising."""

    def blended(notes: Any, case: Case) -> Any:
        return notes.generate(notes.prompt(case.question, case.texts), **FIRST_TOKEN)

    def plain(ids: torch.Tensor) -> Any:
        with reusing_prefixes():  # The same kernels as ours, so that only reuse is measured.
            return lm.model.generate(ids, **FIRST_TOKEN)

    ours = {f"recompute={share}": lm.documents(SYSTEM, recompute=share) for share in shares}
    any_notes, seconds, lengths = next(iter(ours.values())), defaultdict(list), []
    right: Counter[str] = Counter()
    for case in cases:
        any_notes.warm(case.texts)
        prompt, judge = any_notes.prompt(case.question, case.texts), Judge(lm, case)
        lengths.append(len(prompt))
        sides = {name: partial(blended, notes, case) for name, notes in ours.items()}
        for name, first_token in {PLAIN: partial(plain, prompt.input_ids), **sides}.items():
            start = time.perf_counter()
            started = first_token()
            seconds[name].append(time.perf_counter() - start)
            if is_judged:
                right[name] += judge.is_right(started)
    title = f"{title}, {statistics.mean(lengths):,.0f} tokens"
    for name in ours:
        report(f"first token, {title}, {name}", *(statistics.median(seconds[side]) for side in (PLAIN, name)))
    if is_judged:
        scores = ", ".join(f"{name} {count}" for name, count in right.items())
        print(f"{title}; right of {len(cases)}: {scores}", flush=True)


TASKS = {"lookups": lookups, "readings": readings, "purchases": purchases, "long": long_lookups}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(TASKS)))
@click.option("--recompute", "shares", type=float, multiple=True, default=SHARES, show_default=True)
@click.option("--questions", type=click.IntRange(1), help="Only the first few of each task.")
def main(parts: tuple[str, ...], shares: tuple[float, ...], questions: int | None) -> None:
    with workplace():
        torch.set_num_threads(THREADS)
        lm = load(SMOL)
        for name in parts or TASKS:
            compare(lm, name, list(islice(TASKS[name](), questions)), shares, is_judged=name != "long")


if __name__ == "__main__":
    main()
