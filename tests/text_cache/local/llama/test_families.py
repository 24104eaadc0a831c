"""Sliding-window, hybrid and recurrent models. The oracle is a stock `Llama` with the same batches."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

import text_cache
from cache_core import Budget
from tests.support.processes import ROOT, run_python
from tests.text_cache.local.llama.test_model import OTHER, PROMPT, SMALL, answer, ask
from text_cache.local.chat import SHARED_SALT, ChatRequest, load_chat_model
from text_cache.local.runs import Run

WITH_STATE = ["recurrent", "hybrid", "sliding hybrid", "delta"]
KINDS = ["llama", "sliding", "sinks", *WITH_STATE]
END = 2
SYSTEM = [*PROMPT[:70], END]


@pytest.fixture
def cached(gguf_files, tmp_path):
    def load(kind="delta", **options):
        return text_cache.CachedLlama(gguf_files(kind), **SMALL | {"cache": tmp_path / "kv"} | options)

    return load


@pytest.fixture
def stock_logits(gguf_files):
    from llama_cpp import Llama

    def compute(prompt, stops, kind="delta", **options):
        with closing(Llama(str(gguf_files(kind)), **SMALL | options)) as oracle:
            for start, end in pairwise([0, *stops]):
                oracle.eval(prompt[start:end])
            return answer(oracle, prompt)

    return compute


def snapshot_keys(llm):
    """Return the snapshots' keys by length. Their bytes have a header, a count of cells and a position."""
    entries = llm.cache.get_many(llm.cache.keys()).items()
    return {int(run.tensors[0][12:16].view("<i4")[0]) + 1: key for key, run in entries if not len(run.tokens)}


def branching_prompts(count):
    """Each prompt repeats, extends or leaves an earlier one."""
    chance, prompts = np.random.default_rng(0), [SYSTEM]
    while len(prompts) < count:
        parent = prompts[chance.integers(len(prompts))]
        kept = parent[: min(chance.integers(1, 2 * len(parent)), 300)]
        new = chance.integers(3, 260, chance.choice([0, 1, 20, 70]))
        prompts.append(kept + np.where(new < 8, END, new).tolist())
    return prompts


def first_logits(path, cache, prompts):
    """Go through the prompts, and return their logits and how many tokens were cached."""
    # In batches of one token, llama.cpp's results don't depend on where a prompt is split.
    with closing(text_cache.CachedLlama(path, cache=cache, n_ubatch=1, **SMALL)) as llm:
        results = [ask(llm, prompt) for prompt in prompts]
        assert not {"bypasses", "rejected_runs"} & set(llm.cache.stats.counters)
    return [logits for logits, _ in results], sum(usage.cached_tokens for _, usage in results)


@pytest.fixture(scope="module")
def stored_by_another_process(gguf_files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv")
    code = f"""
    from tests.text_cache.local.llama.test_families import branching_prompts, first_logits
    for path in {[str(gguf_files(kind)) for kind in KINDS]}:
        first_logits(path, {str(folder)!r}, branching_prompts(12))
    """
    run_python(code, cwd=ROOT)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_branching_prompts_equal_stock_in_a_new_process(gguf_files, stored_by_another_process, kind):
    from llama_cpp import Llama

    prompts, oracle = branching_prompts(24)[::-1], Llama(str(gguf_files(kind)), n_ubatch=1, **SMALL)
    results, cached_tokens = first_logits(gguf_files(kind), stored_by_another_process, prompts)
    for prompt, logits in zip(prompts, results, strict=True):
        oracle.reset()
        np.testing.assert_allclose(logits, answer(oracle, prompt), rtol=0, atol=1e-4)
    assert cached_tokens > 0.6 * sum(map(len, prompts))


@pytest.mark.parametrize("options", [{}, {"flash_attn": True}])
@pytest.mark.parametrize("kind", WITH_STATE)
def test_a_restart_resumes_at_a_messages_end_and_before_the_last_token(cached, stock_logits, kind, options):
    with closing(cached(kind, **options)) as llm:
        answer(llm, SYSTEM + OTHER)
    llm = cached(kind, **options)
    for prompt, length in (SYSTEM + OTHER, 220), (SYSTEM + PROMPT, 71):
        logits, usage = ask(llm, prompt)
        assert usage.cached_tokens == length
        np.testing.assert_allclose(logits, stock_logits(prompt, [71, 220], kind, **options), atol=1e-4)


def test_a_next_turn_resumes_at_the_answers_end_whether_resident_or_not(cached):
    llm, history = cached(), list(PROMPT)
    for turn in range(3):
        logits, usage = ask(llm, history)
        assert usage.computed_tokens == (6 if turn else 150)
        history += logits.argmax(1).tolist() + [50] * 5
        if turn:
            answer(llm, OTHER)


def test_where_two_prompts_part_a_third_resumes(cached):
    llm = cached()
    assert [ask(llm, PROMPT[:50] + [token] * 20)[1].cached_tokens for token in (5, 6, 7, 7)] == [0, 0, 50, 69]


@pytest.mark.parametrize("damage", ["short", "zeros", "earlier", "later", "a run"])
@pytest.mark.parametrize("kind", ["recurrent", "delta"])
def test_a_rejected_entry_falls_back_to_an_earlier_snapshot(cached, stock_logits, kind, damage):
    llm, prompt = cached(kind), SYSTEM + OTHER
    answer(llm, prompt)
    llm.reset()
    keys, entries = snapshot_keys(llm), llm.cache.get_many(llm.cache.keys())
    earlier, state, later = (entries[keys[length]].tensors[0] for length in (71, 220, 224))
    bad = {"short": state[:-9], "zeros": 0 * state, "earlier": earlier, "later": later, "a run": state}
    a_run = next(key for key, run in entries.items() if run.tokens.tolist() == prompt[96:128])
    key = a_run if damage == "a run" else keys[220]
    llm.cache.put(key, Run(entries[key].tokens, (bad[damage],)))
    for length in 71, 220:
        logits, usage = ask(llm, prompt)
        assert usage.cached_tokens == length
        np.testing.assert_allclose(logits, stock_logits(prompt, [71, 220], kind), atol=1e-4)
    assert llm.cache.stats.counters["rejected_runs"] == 1


@pytest.mark.parametrize("kind", ["sliding", "recurrent", "delta"])
def test_salts_share_only_what_was_warmed_for_all(gguf_files, kind):
    system = "Be brief. " * 8
    request = ChatRequest([{"role": "system", "content": system}, {"role": "user", "content": "Which way?"}])
    warmer, model = (load_chat_model(gguf_files(kind), cache="folder", context=512) for _ in range(2))
    shared = warmer.warm(system, SHARED_SALT).computed_tokens
    warmer.cache.flush()

    def cached_tokens(salt):
        with closing(model.stream(request, salt)) as events:
            return next(events).cached_tokens

    assert cached_tokens("eve") == 0
    model.reuse_shared_texts()
    ann, bob, ann_again = map(cached_tokens, ["ann", "bob", "ann"])
    assert 80 < shared == ann == bob < ann_again


def test_snapshots_count_in_the_budget(cached):
    llm = cached(cache="memory://", budget=Budget(hot=150_000))
    lengths = [ask(llm, SYSTEM + [token] * 30)[1].cached_tokens for token in range(10, 18)]
    assert lengths == [0] + [71] * 7
    held = sum(run.tensors[0].nbytes for run in llm.cache.get_many(llm.cache.keys()).values())
    assert llm.cache.stats.evictions and held < llm.cache.stats.bytes <= 150_000


def test_an_interrupted_restore_leaves_no_kv_without_its_state(cached, stock_logits, monkeypatch):
    from text_cache.local.llama import context

    def interrupt(*_):
        raise KeyboardInterrupt

    llm = cached()
    answer(llm, PROMPT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(context, "resume", interrupt)
        answer(llm, PROMPT)
    np.testing.assert_allclose(answer(llm, PROMPT), stock_logits(PROMPT, [149]), atol=1e-4)


@pytest.mark.parametrize(
    "kind, part", [("sliding", "cut"), ("delta", "cut"), ("delta", "snapshot"), ("recurrent", "snapshot")]
)
def test_a_model_that_restores_wrongly_fails_its_self_check(cached, monkeypatch, kind, part):
    from text_cache.local.llama import context

    def spoiled(*args, read=getattr(context, part)):  # noqa: B008
        state = read(*args)
        state[-200:-180] = 64
        return state

    monkeypatch.setattr(context, part, spoiled)
    llm = cached(kind)
    answer(llm, PROMPT)
    assert llm.cache.stats.counters["bypass: failed self-check"] == 1


def test_an_architecture_that_llama_cpp_cannot_cut_is_never_tried(cached, monkeypatch):
    monkeypatch.setattr("text_cache.local.llama.support.POOLING_ARCHITECTURES", ["qwen35"])
    monkeypatch.delattr("llama_cpp.llama_memory_seq_cp")
    llm = cached()
    answer(llm, PROMPT)
    assert llm.cache.stats.counters["bypass: pooled attention"] == 1
