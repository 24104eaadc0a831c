"""What is found, kept and evicted."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cache_core import Budget
from tests.support.language import assert_close, checked_generate, checked_prefill, joined, tiny, tokens
from tests.support.workloads import WORKLOADS, longest_prefix, replay
from text_cache import CachedLM

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # Layers, keys and values, heads, width, float32.
TIERS = ["hot", "disk"]


def limited(tier, tokens):
    size = int(tokens * TOKEN_BYTES * 1.05)
    if tier == "hot":
        return CachedLM(tiny(), cache="memory://", budget=Budget(hot=size))
    return CachedLM(tiny(), budget=Budget(hot=0, disk=size))


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS)
def test_replays_reach_the_oracles_hit_rate(lm, workload):
    reused = []

    def answer(prompt):
        sequences, cached = checked_generate(lm, torch.tensor([prompt]), max_new_tokens=4)
        reused.append(cached)
        return sequences[0].tolist()

    assert replay(workload, answer) == reused
    assert sum(reused) > 500


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_under_eviction_every_answer_is_right_and_budgets_hold(seed):
    rng = random.Random(seed)
    budget = Budget(hot=rng.randrange(130, 300) * TOKEN_BYTES, disk=rng.randrange(130, 400) * TOKEN_BYTES)
    lm, seen, reused = CachedLM(tiny(), budget=budget), [[]], 0
    for _ in range(60):
        # Few distinct tokens, so that prompts also part and agree by chance.
        prompt = rng.choice(seen)[: rng.randrange(70)] + rng.choices([3, 4, 5], k=rng.randint(1, 40))
        cached = checked_prefill(lm, torch.tensor([prompt]))
        assert cached <= longest_prefix(prompt[:-1], seen)
        seen.append(prompt)
        reused += cached
        if rng.random() < 0.3:
            lm.cache.flush()
        assert all(tier.bytes <= tier.budget for tier in lm.cache.stats.tiers.values())
    assert reused and all(tier.evictions for tier in lm.cache.stats.tiers.values())


def test_a_shared_prefix_is_stored_once(lm):
    for seed in range(1, 6):
        lm.prefill(joined(tokens(300), tokens(10, seed)))
    assert 350 * TOKEN_BYTES < lm.cache.stats.bytes < 1.1 * 350 * TOKEN_BYTES


@pytest.mark.parametrize("tier", TIERS)
def test_leaves_are_evicted_before_their_root(tier):
    lm, root = limited(tier, 200), tokens(128)
    for seed in range(1, 9):
        assert checked_prefill(lm, joined(root, tokens(32, seed))) == (128 if seed > 1 else 0)
        lm.cache.flush()
    lm.prefill(tokens(128, seed=20))
    lm.cache.flush()
    assert checked_prefill(lm, root) == 64


def test_hot_hits_keep_the_root_alive_on_disk():
    lm, root = CachedLM(tiny(), budget=Budget(disk=200 * TOKEN_BYTES)), tokens(128)
    for seed in range(1, 9):
        lm.prefill(joined(root, tokens(32, seed)))
        lm.cache.flush()
    assert checked_prefill(CachedLM(tiny()), root) == 127


@pytest.mark.parametrize("tier", TIERS)
def test_a_prompt_over_the_budget_is_answered_and_its_start_kept(tier):
    lm = limited(tier, 100)
    with pytest.warns(UserWarning, match="only its start is kept"):
        checked_generate(lm, tokens(300))
        lm.cache.flush()
        assert 95 <= checked_prefill(lm, tokens(300)) <= 105


def test_each_use_renews_the_ttl(advance):
    lm = CachedLM(tiny(), ttl=100)
    counts = []
    for wait in (0, 80, 80, 120):
        advance(wait)
        counts.append(checked_prefill(lm, tokens(70)))
        lm.cache.flush()
    assert counts == [0, 69, 69, 0]


def test_salts_separate_tenants(lm):
    salts = [None, "", "a", "b"]
    assert [checked_prefill(lm, tokens(40), salt=salt) for salt in salts * 2] == [0] * 4 + [39] * 4


def test_clearing_leaves_nothing_to_reuse(lm):
    lm.prefill(tokens(40))
    lm.cache.clear()
    assert checked_prefill(lm, tokens(40)) == 0


def test_prompts_stay_in_memory_unless_a_folder_is_given(monkeypatch):
    assert list(CachedLM(tiny()).cache.stats.tiers) == ["hot", "disk"]
    monkeypatch.delenv("PROMPT_CACHE_URL")
    assert list(CachedLM(tiny()).cache.stats.tiers) == ["hot"]


@pytest.mark.slow
def test_threads_get_their_own_answers():
    lm = CachedLM(tiny(), budget=Budget(hot=300 * TOKEN_BYTES))
    prompts = [joined(tokens(40 + 7 * (n % 9), n % 2), tokens(5, n)) for n in range(48)]
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda prompt: lm.generate(prompt, **options), prompts))
    for prompt, ours in zip(prompts, results, strict=True):
        assert_close(torch.stack(ours.logits), torch.stack(lm.model.generate(prompt, **options).logits))
    assert lm.cache.stats.hits >= 30


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_hot_tier_stays_on_the_gpu():
    lm = CachedLM(tiny().cuda())
    assert [checked_prefill(lm, tokens(70).cuda()) for _ in range(2)] == [0, 69]
    assert all(run.tensors[0].is_cuda for run in lm.cache.get_many(lm.cache.keys()).values())
