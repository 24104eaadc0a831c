"""Work that shares a new prefix: choices scored behind it, and threads that arrive with it together.

SmolLM2 in float32. Every turn starts with an empty cache.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from benchmarks.measure import THREADS, Figures, medians, report, timed, workplace
from benchmarks.prefixes import load, prefix_of
from tests.support.language import SMOL
from text_cache import CachedLM
from text_cache.local.usage import Usage

CHOICES, CHOICE_TOKENS, SCORED_PREFIX = 8, 4, 1000
REQUESTS, QUESTION_TOKENS, SYSTEM_TOKENS = 8, 8, 2000
ROUNDS = 3


def cold(lm: CachedLM, work: Callable[[], object]) -> Figures:
    lm.cache.clear()
    return timed(work)


def scoring(lm: CachedLM) -> None:
    prefix, choices = prefix_of(lm, SCORED_PREFIX), torch.randint(1000, 40000, (CHOICES, CHOICE_TOKENS))
    scores = {}

    @torch.no_grad()
    def full_pass(ids: torch.Tensor) -> torch.Tensor:
        whole = torch.cat([prefix, ids[None]], dim=1)
        logits: torch.Tensor = lm.model(whole, use_cache=False, logits_to_keep=len(ids) + 1).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, ids[:, None]).sum()

    def full_passes() -> None:
        scores["peer"] = torch.stack([full_pass(ids) for ids in choices])

    def ours() -> None:
        scores["ours"] = lm.score(prefix, choices)

    turns = {
        "peer": partial(timed, full_passes),
        "cold": partial(cold, lm, ours),
        "warm": partial(timed, ours),
    }
    figures = medians(turns, ROUNDS)
    for state in ("cold", "warm"):
        title = f"{CHOICES} choices behind {SCORED_PREFIX:,} tokens, {state}, against full passes"
        report(title, figures["peer"]["seconds"], figures[state]["seconds"])
    print(f"Largest difference in a score: {(scores['ours'] - scores['peer']).abs().max():.1e}")


def arriving(lm: CachedLM) -> None:
    system = prefix_of(lm, SYSTEM_TOKENS)

    def ask(_: int) -> int:
        ids = torch.cat([system, torch.randint(1000, 40000, (1, QUESTION_TOKENS))], dim=1)
        usages: list[Usage] = []
        lm.generate(ids, attention_mask=torch.ones_like(ids), on_usage=usages.append, max_new_tokens=1)
        return usages[0].computed_tokens

    def together(requests: int) -> Figures:
        computed: list[int] = []
        with ThreadPoolExecutor(requests) as pool:
            figures = cold(lm, lambda: computed.extend(pool.map(ask, range(requests))))
        return figures | {"tokens": sum(computed)}

    one, many = medians({str(n): partial(together, n) for n in (1, REQUESTS)}, ROUNDS).values()
    title = f"{REQUESTS} threads with one new {SYSTEM_TOKENS:,}-token prompt, against one thread"
    report(title, one["seconds"], many["seconds"])
    print(f"Tokens computed: {one['tokens']:,} by one thread, {many['tokens']:,} by {REQUESTS}")


if __name__ == "__main__":
    with workplace():
        torch.set_num_threads(THREADS)
        model = load(SMOL)
        scoring(model)
        arriving(model)
