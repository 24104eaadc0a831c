"""What a cache has done and what it holds."""

from dataclasses import dataclass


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
