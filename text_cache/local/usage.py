"""What a request reused: the report to its caller, and the counts in the cache's statistics."""

from collections.abc import Callable
from dataclasses import dataclass, field

from cache_core import Cache
from text_cache.local.divergence import Divergence
from text_cache.local.runs import Run


@dataclass(frozen=True)
class Usage:
    """One request's prompt tokens, summed over its rows and without padding.

    `divergence` is where the first row that left a stored prompt did so. It holds text of both prompts, so
    printing a `Usage` leaves it out.
    """

    cached_tokens: int
    computed_tokens: int
    divergence: Divergence | None = field(default=None, repr=False, compare=False)


OnUsage = Callable[[Usage], object]


def usage_reporter(on_usage: OnUsage | None) -> OnUsage:
    if on_usage is not None and not callable(on_usage):
        raise TypeError(f"on_usage is a function, such as a list's append, not {type(on_usage).__name__}.")
    return on_usage or (lambda _: None)


def count_reuse(cache: Cache[Run], usage: Usage, *, hits: int, hot_hits: int, rows: int = 1) -> None:
    """Count a request of which `hits` rows reused tokens, `hot_hits` of them without reading the store."""
    tokens = {"cached_tokens": usage.cached_tokens, "computed_tokens": usage.computed_tokens}
    cache.count({"hits": hits, "misses": rows - hits, **tokens}, hot_hits=hot_hits)


def count_bypass(cache: Cache[Run], reason: object, tokens: int, rows: int = 1) -> Usage:
    """Count a request that ran uncached, and return its usage."""
    cache.count({"misses": rows, "computed_tokens": tokens, "bypasses": 1, f"bypass: {reason}": 1})
    return Usage(0, tokens)
