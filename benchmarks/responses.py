"""Look-ups among 100,000 responses on disk, and an agent's bill with and without breakpoints.

Takes another number of entries.
"""

import itertools
import os
import random
import sys
from functools import partial

import anthropic
import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.measure import THREADS, duration, medians, report, timed, workplace
from tests.support.providers import provider, run_agent
from tests.support.questions import asking
from text_cache import ResponseCache
from text_cache.responses.cache import DEFAULT_MODEL
from text_cache.responses.request import KeyedRequest
from text_cache.responses.semantic.index import QuestionIndex
from text_cache.responses.store import ResponseEntry

ENTRIES = int(sys.argv[1]) if sys.argv[1:] else 100_000
EMBEDDED, REPEATS = 500, 51
ANSWER = "A sentence of the answer. " * 30


def fill(responses: ResponseCache) -> None:
    """Some questions are embedded. The others, all in the same scope, get noisy copies of those vectors."""
    for number in range(EMBEDDED):
        responses.put(asking(f"How do I return order {number}?"), ANSWER)
    real = [entry.question for entry in responses.cache.peek_many(responses.cache.keys())[0].values()]
    rng = np.random.default_rng(0)
    for start in range(len(real), ENTRIES, EMBEDDED):
        entries = {}
        for number, question in enumerate(real, start):
            vector = question.vector + rng.normal(0, 0.06, question.vector.shape).astype(np.float32)
            filler = question._replace(text=f"Question {number}", vector=vector / np.linalg.norm(vector))
            entries[KeyedRequest(asking(filler.text), "", None).key] = ResponseEntry(
                f'"{ANSWER}"'.encode(), 0, filler
            )
        responses.cache.put_many(entries)


def opening(responses: ResponseCache) -> float:
    """The part of opening a cache that grows with its entries. Loading the models is the rest."""
    vector = responses.cache.get(
        KeyedRequest(asking("How do I return order 0?"), "", None).key
    ).question.vector
    return timed(partial(QuestionIndex, responses.cache, os.environ["PROMPT_CACHE_URL"], len(vector)))[
        "seconds"
    ]


def look_ups() -> None:
    writer = ResponseCache(semantic=True)
    fill(writer)
    print(f"Opening the index with no snapshot, which reads every entry once: {duration(opening(writer))}")
    print(f"Opening the index from its snapshot: {duration(opening(writer))}")
    responses, model = ResponseCache(semantic=True), SentenceTransformer(DEFAULT_MODEL)
    numbers = itertools.count()

    def exact() -> None:
        assert responses.get(asking(f"Question {random.randrange(EMBEDDED, ENTRIES)}")).kind == "exact"

    def by_meaning(question: str) -> None:
        assert responses.get(asking(question.format(next(numbers)))).kind == "semantic"

    same_words = partial(by_meaning, "hi, how can i return order {}")
    other_words = partial(by_meaning, "How do I return my order {}?")
    print(f"The first look-up by meaning after that: {duration(timed(other_words)['seconds'])}")
    contenders = {
        "exact": exact,
        "same words": same_words,
        "other words": other_words,
        "embedding": lambda: model.encode("How can I return order 7?"),
    }
    times = medians({name: partial(timed, run) for name, run in contenders.items()}, REPEATS)
    entries = responses.cache.stats.tiers["disk"].entries
    print(f"An exact hit among {entries:,}: {duration(times['exact']['seconds'])}")
    for name in ("same words", "other words"):
        title = f"a hit by meaning, {name}; the peer is one embedding"
        report(title, times["embedding"]["seconds"], times[name]["seconds"])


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
