"""Tokens reused in four kinds of application, beside a brute-force search, on a tiny seeded model."""

from collections.abc import Callable
from typing import Any

import torch

from tests.support.language import tiny
from tests.support.workloads import WORKLOADS, replay
from text_cache import CachedLM


def measure(workload: Callable[..., Any]) -> str:
    lm = CachedLM(tiny(), cache="memory://")
    oracle = sum(replay(workload, lambda ids: lm.generate(torch.tensor([ids]), max_new_tokens=4)[0].tolist()))
    counts = lm.cache.stats.counters
    total = counts["cached_tokens"] + counts["computed_tokens"]
    return f"ours {counts['cached_tokens'] / total:.1%}  oracle {oracle / total:.1%}  of {total:,} tokens"


if __name__ == "__main__":
    for workload in WORKLOADS:
        print(f"{workload.__name__:<20} {measure(workload)}")
