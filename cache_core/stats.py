"""What a cache has done and what it holds."""

from collections.abc import Mapping
from dataclasses import dataclass


def token_reuse(counters: Mapping[str, int]) -> float | None:
    """Return the share of prompt tokens that were reused, or None where no tokens were counted."""
    cached, total = _tokens(counters)
    return cached / total if total else None


def describe_token_reuse(counters: Mapping[str, int]) -> str:
    """Put that share in words, which are empty where no tokens were counted."""
    cached, total = _tokens(counters)
    return f"{cached / total:.1%} of prompt tokens reused ({cached:,} of {total:,})" if total else ""


def _tokens(counters: Mapping[str, int]) -> tuple[int, int]:
    cached = counters.get("cached_tokens", 0)
    return cached, cached + counters.get("computed_tokens", 0)


@dataclass(frozen=True)
class TierStats:
    """One tier. Hits and evictions are this object's; a store's entries and bytes are the whole kind's."""

    hits: int
    evictions: int
    entries: int
    bytes: int
    budget: int | None


@dataclass(frozen=True)
class Stats:
    """A snapshot of one `Cache` object since it was opened.

    `tiers` has "hot" and then the store, if there is one. `counters` holds what callers count beside.
    """

    hits: int
    misses: int
    errors: int
    tiers: dict[str, TierStats]
    counters: dict[str, int]

    def __str__(self) -> str:
        reuse = describe_token_reuse(self.counters)
        return f"{reuse}: {self!r}" if reuse else repr(self)

    @property
    def token_reuse(self) -> float | None:
        """Return the share of prompt tokens reused. Judge prefixes by this, because one token makes a hit."""
        return token_reuse(self.counters)

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    @property
    def evictions(self) -> int:
        return sum(tier.evictions for tier in self.tiers.values())

    @property
    def bytes(self) -> int:
        """Return the bytes in the fullest tier. Tiers hold copies, so a sum would count values twice."""
        return max(tier.bytes for tier in self.tiers.values())
