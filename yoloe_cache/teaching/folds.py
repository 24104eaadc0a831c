"""Which pictures a class is taught from, and which of them are held out together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np

from yoloe_cache.teaching.truth import Truth

MAX_PICTURES = 1_000


def limited(truths: Sequence[Truth]) -> list[Truth]:
    """Draw at most `MAX_PICTURES`. The classes take turns, so that a rare one keeps all of its own."""
    by_class: dict[str | None, list[int]] = defaultdict(list)
    for number in np.random.default_rng(0).permutation(len(truths)).tolist():
        for name in dict.fromkeys(one.name for one in truths[number].objects) or [None]:
            by_class[name].append(number)
    drawn = dict.fromkeys(n for n in chain.from_iterable(zip_longest(*by_class.values())) if n is not None)
    return [truths[number] for number in sorted(list(drawn)[:MAX_PICTURES])]


def folds_of_groups(truths: Sequence[Truth], count: int) -> dict[str, int]:
    """Deal the groups out so that each fold has a like share of every class."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    totals = Counter(one.name for truth in truths for one in truth.objects)
    for truth in truths:
        groups[truth.group].update(one.name for one in truth.objects)
    held: list[Counter[str]] = [Counter() for _ in range(count)]
    sizes, folds = [0] * count, {}
    for group, objects in sorted(groups.items(), key=lambda g: -sum(n / totals[c] for c, n in g[1].items())):
        loads = [sum(fold[name] / totals[name] ** 2 for name in objects) for fold in held]
        *_, folds[group] = min(zip(loads, sizes, range(count), strict=True))
        held[folds[group]] += objects
        sizes[folds[group]] += 1
    return folds
