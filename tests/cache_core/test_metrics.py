import pytest
from prometheus_client import CollectorRegistry, generate_latest

from cache_core import Budget, BytesCodec, Cache, Namespace
from cache_core.metrics import CacheCollector


def test_each_scrape_shows_the_stats_of_every_cache():
    stored = Cache(Namespace("things"), BytesCodec(), budget=Budget(hot=10, disk=1000))
    registry = CollectorRegistry()
    registry.register(CacheCollector(one=stored, other=Cache(Namespace("things"), BytesCodec(), "memory://")))

    def sample(name, cache="one", **labels):
        return registry.get_sample_value(f"prompt_cache_{name}", {"cache": cache, "kind": "things", **labels})

    assert sample("misses_total") == 0
    stored.put_many({"a": bytes(8), "b": bytes(8)})
    stored.get_many("abc")
    stored.count({'bypass: "odd"': 3})
    assert [sample("hits_total", tier=tier) for tier in ("hot", "disk")] == [1, 1]
    assert [sample("misses_total"), sample("misses_total", "other"), sample("errors_total")] == [1, 0, 0]
    assert [sample(name, tier="disk") for name in ("entries", "size_bytes", "budget_bytes")] == [2, 48, 1000]
    assert sample("evictions_total", tier="hot") == 2
    assert rb'event="bypass: \"odd\"",kind="things"} 3.0' in generate_latest(registry)


def test_what_is_no_cache_is_refused():
    with pytest.raises(TypeError, match=r"model\.cache"):
        CacheCollector(chat=object())
