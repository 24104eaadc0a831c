"""Documents on SmolLM2: right answers and the first token for several shares, beside the plain prompt.

Name parts to run only those. `speed` times first tokens on a few questions of every task, and a task's name
counts its right answers. The choice of tokens was tuned on `lookups` alone.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import click
import numpy as np
import torch

from benchmarks.measure import THREADS, Figures, medians, report, timed, workplace
from benchmarks.modules import SYSTEM, first_named
from benchmarks.prefixes import ONE_TOKEN, load
from tests.support.articles import NUMBERS, articles
from tests.support.diaries import GOODS, shopping_diary
from tests.support.language import SMOL
from tests.support.lookups import FACTS, TOWNS, world
from text_cache import CachedLM
from text_cache.local.runs import shared_length
from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.attention import reusing_prefixes

SHARES = (0, 0.15, 0.3, 0.5)
TIMED_QUESTIONS, TIMED_LONG_QUESTIONS = 7, 3
WORLDS, QUESTIONS_PER_WORLD, TEXTS_PER_PROMPT, MAX_ANSWER_TOKENS = 6, 10, 3, 20


class Case(NamedTuple):
    question: str
    texts: list[str]
    choices: Sequence[str]
    answer: str
    likely_start: str = ""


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


@torch.no_grad()
def is_right(lm: CachedLM, generate: Any, case: Case) -> bool:
    """Whether the first of the choices that the greedy answer names, in its first sentence, is the true one.

    Tokens that follow the likely start are checked in one pass, which changes only the time taken.
    """
    started = generate(**ONE_TOKEN, return_dict_in_generate=True)
    answer, cache = [int(started.sequences[0, -1])], started[upstream.CACHE]
    likely = lm.tokenizer.encode(case.likely_start)
    while not (named := first_named(case.choices, text := lm.tokenizer.decode(answer))):
        if len(answer) >= MAX_ANSWER_TOKENS or "." in text or lm.tokenizer.eos_token in text:
            return False
        guess = likely[len(answer) :] if answer == likely[: len(answer)] else []
        output = lm.model(torch.tensor([[answer[-1], *guess]]), **{upstream.CACHE: cache})
        chosen = output.logits[0].argmax(-1).numpy()
        agreed = shared_length(np.array(guess), chosen)
        answer += chosen[: agreed + 1].tolist()
        if agreed < len(guess):
            cache.crop(agreed - len(guess))
    return named == case.answer.lower()


def quality(lm: CachedLM, title: str, cases: list[Case], shares: Sequence[float]) -> None:
    sides = {share: lm.documents(SYSTEM, recompute=share) for share in shares}
    right: Counter[str] = Counter()
    for case in cases:
        for share, notes in sides.items():
            prompt = notes.prompt(case.question, case.texts)
            right[f"recompute={share}"] += is_right(lm, partial(notes.generate, prompt), case)
        right["plain prompt"] += is_right(lm, partial(lm.generate, prompt.input_ids), case)
    scores = ", ".join(f"{name} {count}" for name, count in right.items())
    print(f"{title}, about {len(prompt)} tokens; right of {len(cases)}: {scores}", flush=True)


def speed(lm: CachedLM, title: str, cases: list[Case], shares: Sequence[float]) -> None:
    """Each round asks another question. Our side includes tokenising."""
    sides = {share: lm.documents(SYSTEM, recompute=share) for share in shares}
    notes = sides[shares[0]]
    notes.warm({text for case in cases for text in case.texts})
    prompts = [notes.prompt(case.question, case.texts).input_ids for case in cases]

    def first_token(notes: Any, unasked: Iterator[Case]) -> Figures:
        case = next(unasked)
        return timed(lambda: notes.generate(notes.prompt(case.question, case.texts), **ONE_TOKEN))

    def plain(unasked: Iterator[torch.Tensor]) -> Figures:
        with reusing_prefixes():  # The same kernels as ours, so that only reuse is measured.
            return timed(partial(lm.model.generate, next(unasked), **ONE_TOKEN))

    ours = {f"recompute={share}": partial(first_token, notes, iter(cases)) for share, notes in sides.items()}
    times = medians({"plain": partial(plain, iter(prompts)), **ours}, len(cases))
    tokens = sum(ids.shape[1] for ids in prompts) // len(prompts)
    for name in ours:
        row = f"first token, {title}, {tokens:,} tokens, {name}"
        report(row, times["plain"]["seconds"], times[name]["seconds"])


TASKS = {"lookups": lookups, "readings": readings, "purchases": purchases}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["speed", *TASKS]))
@click.option("--share", "shares", type=float, multiple=True, default=SHARES, show_default=True)
@click.option("--questions", type=click.IntRange(1), help="Only the first few of each task.")
def main(parts: tuple[str, ...], shares: tuple[float, ...], questions: int | None) -> None:
    with workplace():
        torch.set_num_threads(THREADS)
        lm = load(SMOL)
        if not parts or "speed" in parts:
            for name, task in TASKS.items():
                speed(lm, name, list(islice(task(), questions or TIMED_QUESTIONS)), shares)
            long = islice(lookups(fillers=50), questions or TIMED_LONG_QUESTIONS)
            speed(lm, "long lookups", list(long), shares)
        for name, task in TASKS.items():
            if not parts or name in parts:
                quality(lm, name, list(islice(task(), questions)), shares)


if __name__ == "__main__":
    main()
