"""A Prometheus collector over `Cache.stats`."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cache_core.cache import Cache

PREFIX = "prompt_cache_"
LABELS = ["cache", "kind"]

_OF_A_CACHE = {
    "misses": "Look-ups that had to be computed.",
    "errors": "Damaged entries and failures of the store.",
}
# The type, the field of `TierStats`, the metric's name and its meaning.
_OF_A_TIER = [
    (CounterMetricFamily, "hits", "hits", "Look-ups that this tier served."),
    (CounterMetricFamily, "evictions", "evictions", "Entries that this process evicted to keep the budget."),
    (GaugeMetricFamily, "entries", "entries", "Entries held. A store's are those of all processes."),
    (GaugeMetricFamily, "bytes", "size_bytes", "Bytes held. A store's are those of all processes."),
    (GaugeMetricFamily, "budget", "budget_bytes", "The most bytes that this tier may hold."),
]


class CacheCollector(Collector):
    """Reads caches at each scrape. Each keyword is a `cache` label: `CacheCollector(chat=lm.cache)`."""

    def __init__(self, **caches: Cache[Any]) -> None:
        for name, cache in caches.items():
            if not isinstance(cache, Cache):
                raise TypeError(f"{name} must be a Cache, such as model.cache, not {type(cache).__name__}.")
        self._caches = caches

    def collect(self) -> Iterator[Metric]:
        snapshots = [([name, cache.namespace.kind], cache.stats) for name, cache in self._caches.items()]
        reuse = GaugeMetricFamily(
            PREFIX + "token_reuse_ratio", "The share of prompt tokens that were reused.", labels=LABELS
        )
        for labels, stats in snapshots:
            if stats.token_reuse is not None:
                reuse.add_metric(labels, stats.token_reuse)
        if reuse.samples:
            yield reuse
        for field, meaning in _OF_A_CACHE.items():
            counter = CounterMetricFamily(PREFIX + field, meaning, labels=LABELS)
            for labels, stats in snapshots:
                counter.add_metric(labels, getattr(stats, field))
            yield counter
        for family, field, name, meaning in _OF_A_TIER:
            metric = family(PREFIX + name, meaning, labels=[*LABELS, "tier"])
            for labels, stats in snapshots:
                for tier, tier_stats in stats.tiers.items():
                    # A store that didn't answer has no budget, and its size is unknown rather than zero.
                    if family is CounterMetricFamily or tier_stats.budget is not None:
                        metric.add_metric([*labels, tier], getattr(tier_stats, field))
            yield metric
        events = CounterMetricFamily(
            PREFIX + "events", "Tokens, bypasses, refusals.", labels=[*LABELS, "event"]
        )
        for labels, stats in snapshots:
            for event, count in stats.counters.items():
                events.add_metric([*labels, event], count)
        yield events
