"""A slow store delays no first token, and the defaults suit the device."""

import threading
import time

import pytest
import torch

from cache_core import Budget, backlog
from cache_core.stores.disk import DiskStore
from tests.support.language import checked_generate, checked_prefill, observer, tiny, tokens
from text_cache import CachedLM
from text_cache.local import rates
from text_cache.local.runs import READ_TOKENS, chain_bytes
from text_cache.local.transformers.kv import engine

LONG = tokens(3 * READ_TOKENS)
PASS_SECONDS = 30
MODEL = {"max_position_embeddings": 2048}


@pytest.fixture
def run_seconds(monkeypatch):
    """Sets how long a run takes to read, on a clock that only reads and `opened` models move."""
    read, cost = DiskStore.read, [0]

    def slow_read(store, namespace, keys):
        records = read(store, namespace, keys)
        if namespace.kind == "kv":
            time.perf_counter.elapsed += cost[-1] * len(records)
        return records

    def clock():
        return clock.elapsed

    clock.elapsed = 0.0
    monkeypatch.setattr(time, "perf_counter", clock)
    monkeypatch.setattr(DiskStore, "read", slow_read)
    monkeypatch.setattr(rates, "TOLERATED_SECONDS", 0.02)
    return cost.append


def opened(**options):
    """A model as a new process has it: with nothing in memory."""

    def take_time(*_):
        time.perf_counter.elapsed += PASS_SECONDS

    model = tiny(**MODEL)
    model.register_forward_hook(observer(take_time))
    return CachedLM(model, **options)


def reused(lm):
    cached = checked_prefill(lm, LONG)
    lm.cache.flush()
    lm._engine.rates._cache.flush()
    return cached, lm.cache.stats.counters.get("slow_store_skips", 0)


def test_a_slow_store_is_left_then_skipped_then_tried_again(run_seconds, advance):
    assert reused(opened()) == (0, 0)
    run_seconds(0.5)  # 24 seconds for all.
    assert reused(opened()) == (LONG.numel() - 1, 0)
    run_seconds(5)
    assert reused(opened()) == (READ_TOKENS, 1)
    assert reused(lm := opened()) == (0, 1)
    assert reused(lm) == (LONG.numel() - 1, 1)  # From memory.
    assert lm.cache.shared_counters()["slow_store_skips"] == 2
    run_seconds(0)
    advance(rates.MAX_RETRY_SECONDS + 1)
    assert reused(opened()) == (LONG.numel() - 1, 0)


def test_another_machines_rates_are_not_used(run_seconds, monkeypatch):
    reused(opened())
    run_seconds(5)
    monkeypatch.setattr(rates.platform, "node", lambda: "another")
    assert reused(opened()) == (LONG.numel() - 1, 0)


@pytest.fixture
def may_write(monkeypatch):
    """KV reaches the store only once this is set, and only the hot tier's budget may wait for it."""
    event, write = threading.Event(), DiskStore.write

    def held_write(store, namespace, *changes):
        assert namespace.kind != "kv" or event.wait(20), "A write held up the answer."
        return write(store, namespace, *changes)

    monkeypatch.setattr(DiskStore, "write", held_write)
    monkeypatch.setattr(backlog, "MAX_BYTES", 0)
    yield event
    event.set()


def test_kv_that_memory_holds_never_waits_for_the_store(may_write):
    lm = CachedLM(tiny())
    checked_generate(lm, tokens(100))
    assert lm.cache.stats.tiers["disk"].entries == 0
    may_write.set()
    lm.cache.flush()
    assert checked_prefill(CachedLM(tiny()), tokens(100)) == 99


def test_kv_past_the_backlogs_limit_waits_for_the_answers_end(may_write):
    def open_at_the_last_token(ids, scores):
        if ids.shape[1] == 107:
            may_write.set()
        return scores

    lm = CachedLM(tiny(), budget=Budget(hot=0))
    answer = lm.generate(tokens(100), max_new_tokens=8, logits_processor=[open_at_the_last_token])
    assert checked_prefill(CachedLM(tiny()), answer) == 107


def test_a_folder_holds_an_8b_models_32768_tokens_by_default():
    qwen3_8b = 36 * 2 * 8 * 128 * 2
    assert CachedLM(tiny()).cache.stats.tiers["disk"].budget > chain_bytes(32_768, [qwen3_8b])


@pytest.mark.parametrize(("given", "expected"), [(None, 50_000), (10**6, 10**6)])
def test_the_default_hot_budget_follows_a_moved_model(given, expected, monkeypatch):
    lm = CachedLM(tiny(), cache="memory://", budget=Budget(hot=given))
    lm.prefill(tokens(100))
    monkeypatch.setattr(engine, "hot_bytes", lambda _: 50_000)
    lm._engine._device = torch.device("meta")  # As if it had been there.
    assert checked_prefill(lm, tokens(100)) == 99
    assert lm.cache.stats.tiers["hot"].budget == expected


def test_a_model_is_loaded_onto_the_gpu_unless_it_is_given_a_place(monkeypatch):
    tiny().save_pretrained("model")
    moves = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: "gpu")
    monkeypatch.setattr(type(tiny()), "to", lambda model, device: moves.append(device) or model)
    for options in ({}, {"device": "cpu"}, {"device_map": "cpu"}):
        CachedLM.from_pretrained("model", **options)
    assert moves == ["gpu", "cpu"]
