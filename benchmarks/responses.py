"""Look-ups among 100,000 responses on disk, and an agent's bill with and without breakpoints."""

import itertools
import random
from functools import partial

import anthropic
import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.measure import THREADS, duration, medians, report, timed, workplace
from tests.support.providers import provider, run_agent
from tests.support.questions import asking
from text_cache import ResponseCache
from text_cache.response_cache import DEFAULT_MODEL
from text_cache.responses.entries import Entry
from text_cache.responses.requests import Identity

ENTRIES, REPEATS = 100_000, 301
ANSWER = "A sentence of the answer. " * 30


def fill(responses: ResponseCache) -> None:
    """1,000 questions are embedded. The others, all in the same scope, get noisy blends of those vectors."""
    for number in range(1000):
        responses.put(asking(f"How do I return order {number}?"), ANSWER)
    real = [entry.question for entry in responses.cache.peek_many(responses.cache.keys())[0].values()]
    rng = np.random.default_rng(0)
    for start in range(len(real), ENTRIES, 1000):
        entries = {}
        for number, question in enumerate(real, start):
            vector = question.vector + rng.normal(0, 0.06, question.vector.shape).astype(np.float32)
            filler = question._replace(text=f"Question {number}", vector=vector / np.linalg.norm(vector))
            entries[Identity(asking(filler.text), "", None).key] = Entry(f'"{ANSWER}"'.encode(), 0, filler)
        responses.cache.put_many(entries)


def look_ups() -> None:
    fill(ResponseCache(semantic=True))
    responses, model, numbers = (
        ResponseCache(semantic=True),
        SentenceTransformer(DEFAULT_MODEL),
        itertools.count(),
    )

    def exact() -> None:
        assert responses.get(asking(f"Question {random.randrange(1000, ENTRIES)}")).kind == "exact"

    def semantic() -> None:
        assert responses.get(asking(f"How can I return order {next(numbers)}?")).kind == "semantic"

    print(f"The first semantic look-up, which reads every entry: {duration(timed(semantic)['seconds'])}")
    contenders = {
        "exact": exact,
        "semantic": semantic,
        "embedding": lambda: model.encode("How can I return order 7?"),
    }
    times = medians({name: partial(timed, run) for name, run in contenders.items()}, REPEATS)
    entries = responses.cache.stats.tiers["disk"].entries
    print(f"An exact hit among {entries:,}: {duration(times['exact']['seconds'])}")
    report(
        "a semantic hit; the peer is one embedding",
        times["embedding"]["seconds"],
        times["semantic"]["seconds"],
    )


def bill(breakpoints: bool) -> float:
    with provider() as server:
        client = anthropic.Anthropic(api_key="none", base_url=server.url)
        run_agent(ResponseCache("memory://").wrap(client, breakpoints=breakpoints))
    return server.units


if __name__ == "__main__":
    with workplace():
        torch.set_num_threads(THREADS)
        look_ups()
        report(
            "input-token units of a 20-step agent; the peer has no breakpoints",
            bill(False),
            bill(True),
            "{:,.0f}".format,
        )
