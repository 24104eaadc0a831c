"""Copies, pickles, forks and new processes go on where the original was."""

import copy
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support.forks import holding, in_a_fork
from tests.support.language import checked_generate, checked_prefill, joined, tiny, tokens
from tests.support.processes import ROOT, run_python
from tests.text_cache.local.transformers.test_hybrid import RESUMABLE, SYSTEM, hybrid, turn
from tests.text_cache.local.transformers.test_prefixes import TOKEN_BYTES
from text_cache import CachedLM, ResponseCache

DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}
every_copy = pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)


@every_copy
@pytest.mark.parametrize("settings", [{}, DYNAMIC_ROPE], ids=["plain", "dynamic rope"])
def test_a_copied_model_hits_until_its_own_weights_change(copied, settings, monkeypatch):
    lm = CachedLM(tiny(**settings), cache="folder")
    answered, _ = checked_generate(lm, tokens(70))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    other = copied(lm)
    assert checked_generate(other, answered)[1] == 75
    with torch.no_grad():
        other.model.model.layers[0].self_attn.k_proj.weight.mul_(2)
    assert [checked_prefill(either, tokens(70)) for either in (other, lm)] == [0, 69]


@every_copy
def test_a_model_loaded_by_name_is_copied_also_before_it_could_be_hashed(copied):
    tiny().save_pretrained("model")
    with torch.autocast("cpu"):
        lm = CachedLM.from_pretrained("model", cache="folder")
    other = copied(lm)
    checked_prefill(lm, tokens(40))
    lm.cache.flush()
    assert checked_prefill(other, tokens(40)) == 39


def test_in_memory_a_deep_copy_shares_the_prefixes_and_a_pickle_holds_none(lm):
    unused = len(pickle.dumps(lm))
    lm.prefill(tokens(400))
    assert checked_prefill(copy.deepcopy(lm), tokens(400)) == 399
    assert len(pickle.dumps(lm)) < unused + 10 * TOKEN_BYTES
    assert checked_prefill(pickle.loads(pickle.dumps(lm)), tokens(400)) == 0


@pytest.mark.slow
def test_a_new_process_goes_on_from_pickles_and_its_work_stays_without_a_flush():
    code = """
        import pickle, sys
        from tests.support.language import checked_generate, tiny, tokens
        from text_cache import CachedLM
        with open(sys.argv[1], "rb") as file:
            for lm, prompt in pickle.load(file):
                print(checked_generate(lm, prompt)[1])
        CachedLM(tiny()).prefill(tokens(100))
    """
    lms = [hybrid(kind, cache="folder") for kind in RESUMABLE[:3]]
    turns = [(lm, joined(checked_generate(lm, joined(SYSTEM, turn(1)))[0], turn(2))) for lm in lms]
    Path("turns.pickle").write_bytes(pickle.dumps(turns))
    variables = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(ROOT)}
    assert run_python(code, "turns.pickle", env=variables).split() == ["100"] * 3
    lm = CachedLM(tiny())
    assert lm.cache.stats.tiers["disk"].bytes > 100 * TOKEN_BYTES
    assert checked_prefill(lm, tokens(110)) == 100
    assert lm.cache.stats.tiers["disk"].hits == 1


def test_a_fork_answers_while_other_threads_hold_every_lock_of_the_model(two_threads):
    lm = CachedLM(tiny(**DYNAMIC_ROPE), cache="memory://")
    lm.prefill(tokens(40))
    engine = lm._engine
    engine._supports.clear()  # So that the child checks the model too.

    def child():
        assert checked_generate(lm, tokens(50))[1] == 40

    with holding(
        engine.one_at_a_time, engine._self_checking, engine.fingerprinter._lock, engine.prefixes._storing
    ):
        in_a_fork(child)


def test_a_fork_does_not_wait_for_a_call_that_its_parent_is_making():
    responses, calling, may_answer = ResponseCache("memory://"), threading.Event(), threading.Event()

    def child():
        assert responses.get_or_call({}, lambda _: "own") == "own"

    with ThreadPoolExecutor(1) as pool:
        pool.submit(responses.get_or_call, {}, lambda _: calling.set() or may_answer.wait())
        calling.wait()
        try:
            with holding(responses._flights._lock):
                in_a_fork(child)
        finally:
            may_answer.set()


@every_copy
def test_a_copied_response_cache_shares_its_folder_and_keeps_its_ttl(copied, advance):
    responses = ResponseCache("folder", ttl=100)
    responses.get_or_call({"input": "a"}, lambda _: 1)
    other = copied(responses)
    assert [other.get_or_call({"input": text}, lambda _: 2) for text in "ab"] == [1, 2]
    assert responses.get({"input": "b"}).response == 2
    advance(101)
    assert responses.get({"input": "b"}) is None
