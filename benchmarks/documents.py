"""Documents on SmolLM2: right answers and the first token for several shares, beside the plain prompt.

Name parts to run only those: `speed`, `lookups` (which the selection was tuned on) or `purchases`.
`diaries` runs only if named, because SmolLM2 fails it even with the plain prompt.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.measure import THREADS, Figures, medians, report, timed, workplace
from benchmarks.modules import SYSTEM, first_named
from benchmarks.prefixes import ONE_TOKEN, load
from tests.support.diaries import GOODS, PEOPLE, diary, shopping_diary
from tests.support.language import SMOL
from tests.support.lookups import FACTS, TOWNS, world
from text_cache import CachedLM, upstream
from text_cache.kv.attention import reusing_prefixes
from text_cache.kv.runs import shared_length

DEFAULT, SHARES = 0.3, (0, 0.15, 0.3, 0.5)
WORLDS, QUESTIONS_PER_WORLD, TEXTS_PER_PROMPT, MAX_ANSWER_TOKENS = 6, 10, 3, 20


class Case(NamedTuple):
    question: str
    texts: list[str]
    choices: Sequence[str]
    answer: str
    likely_start: str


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


def diaries() -> Iterator[Case]:
    chance = random.Random(0)
    for seed in range(WORLDS):
        entries = diary(seed, asides=6)
        for _ in range(QUESTIONS_PER_WORLD):
            texts = chance.sample(list(entries), TEXTS_PER_PROMPT)
            deed, person = chance.choice(list(entries[chance.choice(texts)].items()))
            yield Case(f"Who {deed}?", texts, PEOPLE, person, f"The person who {deed} was")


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


def speed(lm: CachedLM, title: str, case: Case, shares: Sequence[float], rounds: int) -> None:
    """Our side includes tokenising. Nothing of a prompt is kept, so asking again is no quicker."""
    sides = {share: lm.documents(SYSTEM, recompute=share) for share in shares}
    sides[DEFAULT].warm(case.texts)
    ids = sides[DEFAULT].prompt(case.question, case.texts).input_ids

    def first_token(notes: Any) -> Figures:
        return timed(lambda: notes.generate(notes.prompt(case.question, case.texts), **ONE_TOKEN))

    def plain() -> Figures:
        with reusing_prefixes():  # The same quicker layers as ours, so that only reuse is measured.
            return timed(lambda: lm.model.generate(ids, **ONE_TOKEN))

    contenders = {f"recompute={share}": partial(first_token, notes) for share, notes in sides.items()}
    times = medians({"plain": plain, **contenders}, rounds)
    for name in contenders:
        report(
            f"first token, {title}, {ids.shape[1]:,} tokens, {name}",
            times["plain"]["seconds"],
            times[name]["seconds"],
        )


if __name__ == "__main__":
    parts = sys.argv[1:] or ["speed", "lookups", "purchases"]
    with workplace():
        torch.set_num_threads(THREADS)
        smol = load(SMOL)
        if "speed" in parts:
            speed(smol, "look-ups", next(lookups()), SHARES, rounds=5)
            speed(smol, "purchases", next(purchases()), [DEFAULT], rounds=5)
            speed(smol, "look-ups", next(lookups(fillers=50)), SHARES, rounds=3)
        if "lookups" in parts:
            quality(smol, "look-ups", list(lookups()), SHARES)
        if "purchases" in parts:
            quality(smol, "purchases", list(purchases()), [DEFAULT])
        if "diaries" in parts:
            quality(smol, "diaries", list(diaries()), [0, DEFAULT])
