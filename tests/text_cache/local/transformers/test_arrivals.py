"""Requests that overlap in time: who computes, who waits, and what each is told."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from tests.support.language import assert_close, checked_prefill, joined, left_padded, observer, tiny, tokens
from tests.text_cache.local.transformers.test_hybrid import SYSTEM as SYSTEM_MESSAGE
from tests.text_cache.local.transformers.test_hybrid import hybrid
from text_cache import CachedLM

SYSTEM = tokens(100)
TIMEOUT = 30  # Reached only if a test fails.
WITH_LOGITS = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}


def asking(number, system=SYSTEM):
    return joined(system, torch.tensor([[10 + number]]), tokens(9, number))


def ask(lm, ids, **options):
    """The logits, and the number of cached tokens."""
    usages = []
    logits = lm.generate(ids, on_usage=usages.append, **WITH_LOGITS, **options).logits
    (usage,) = usages
    assert usage.cached_tokens + usage.computed_tokens == ids.numel()
    return torch.stack(logits), usage.cached_tokens


@contextmanager
def first_request_held(lm, ids, error=None):
    """Inside, that request is computing its prompt. It goes on, or fails, when the block ends."""
    computing, may_go_on = threading.Event(), threading.Event()

    def hold(*_):
        if not computing.is_set():
            computing.set()
            assert may_go_on.wait(TIMEOUT)
            if error:
                raise error

    lm.model.register_forward_pre_hook(observer(hold))
    with ThreadPoolExecutor(8) as pool:
        first = pool.submit(ask, lm, ids)
        assert computing.wait(TIMEOUT)
        try:
            yield pool
        finally:
            may_go_on.set()
    assert first.exception() is error
    assert not lm._engine.arrivals._pending


def cached_together(lm, system=SYSTEM, error=None):
    """What five requests reuse that arrive while a first is computing."""
    prompts = [asking(number, system) for number in range(6)]
    with first_request_held(lm, prompts[0], error) as pool:
        later = [pool.submit(ask, lm, ids) for ids in prompts[1:]]
        while len(lm._engine.arrivals._pending) < 6 and not any(future.done() for future in later):
            time.sleep(0.001)
    for ids, future in zip(prompts[1:], later, strict=True):
        assert_close(future.result()[0], torch.stack(lm.model.generate(ids, **WITH_LOGITS).logits))
    return sorted(future.result()[1] for future in later)


def test_a_shared_start_is_computed_once(lm):
    assert cached_together(lm) == [100] * 5


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), KeyboardInterrupt()])
def test_if_the_first_fails_one_other_computes(lm, error):
    assert cached_together(lm, error=error) == [0, 100, 100, 100, 100]


def test_a_hybrid_model_waits_for_a_snapshot():
    assert cached_together(hybrid(), SYSTEM_MESSAGE) == [71] * 5
    # Without a message's end, the second request takes the snapshot, where it parts from the first.
    assert cached_together(hybrid()) == [0, 100, 100, 100, 100]


def test_who_gains_little_does_not_wait(lm):
    lm.prefill(SYSTEM)
    document = tokens(300, seed=5)
    with first_request_held(lm, joined(SYSTEM, document)) as pool:
        for ids, options, cached in [
            (tokens(100, seed=7), {}, 0),
            (joined(SYSTEM, document), {"salt": "another"}, 0),
            (asking(1), {}, 100),
            (joined(SYSTEM, document[:, :40]), {}, 100),
        ]:
            assert pool.submit(ask, lm, ids, **options).result(TIMEOUT)[1] == cached


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
@pytest.mark.parametrize("make", [lambda: CachedLM(tiny(), cache="memory://"), hybrid])
def test_a_prompt_serves_others_before_its_first_token_is_chosen(make, options):
    lm, cached = make(), []

    def interrupt(ids, scores):
        cached.append(pool.submit(checked_prefill, lm, SYSTEM).result(TIMEOUT))
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        lm.generate(SYSTEM, max_new_tokens=5, logits_processor=[interrupt], **options)
    assert cached == [99]


def test_a_request_from_a_callback_does_not_wait_for_its_caller(lm):
    cached = []

    def once(*_):
        hook.remove()
        cached.append(checked_prefill(lm, SYSTEM))

    hook = lm.model.register_forward_pre_hook(observer(once))
    assert (checked_prefill(lm, SYSTEM), cached) == (0, [0])


def test_usage_of_a_batch_and_of_a_bypass(lm):
    usages, batch = [], left_padded(asking(1), asking(2)[:, :105])
    for options in ({}, {}, {"use_cache": False}):
        lm.generate(**batch, max_new_tokens=1, on_usage=usages.append, **options)
    assert [(one.cached_tokens, one.computed_tokens) for one in usages] == [(0, 215), (213, 2), (0, 215)]
    with pytest.raises(TypeError, match="on_usage is a function"):
        lm.generate(SYSTEM, on_usage=usages)
