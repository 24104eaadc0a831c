"""The oracle is a stock `Llama` that computes the same tokens in the same batches."""

import contextlib
import ctypes
import os
import pickle
import re
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest

import text_cache
from cache_core import Budget
from tests.support.processes import ROOT, run_python
from text_cache.local.runs import Run
from text_cache.local.usage import Usage

SMALL = {"n_ctx": 512, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
PROMPT, OTHER = (np.random.default_rng(seed).integers(40, 120, 150).tolist() for seed in (1, 2))
MESSAGES = [{"role": "system", "content": "Be brief. " * 8}, {"role": "user", "content": "Which way?"}]
WAY = {"type": "object", "properties": {"way": {"enum": ["left", "right"]}}, "required": ["way"]}
TOOLS = [{"type": "function", "function": {"name": "turn", "parameters": WAY}}]


@pytest.fixture
def llama_cpp(gguf_file):
    import llama_cpp

    return llama_cpp


@pytest.fixture
def cached(gguf_file, tmp_path):
    def load(path=gguf_file, **options):
        return text_cache.CachedLlama(path, **SMALL | {"cache": tmp_path / "kv"} | options)

    return load


@pytest.fixture
def stock(llama_cpp, gguf_file):
    return lambda path=gguf_file, **options: llama_cpp.Llama(str(path), **SMALL | options)


def answer(llm, prompt, steps=4, **options):
    """Return each step's logits, from which its greedy token follows."""
    logits = []
    tokens = llm.generate(
        prompt, temp=0, logits_processor=[lambda _, row: logits.append(row.copy()) or row], **options
    )
    for _ in range(steps):
        next(tokens)
    tokens.close()
    return np.array(logits)


def ask(llm, prompt, **options):
    usages = []
    return answer(llm, prompt, on_usage=usages.append, **options), usages[0]


def assert_reuses(llm, prompt, length, oracle, source):
    """Check a hit of `length` tokens, whose KV was computed as a part of the prompt `source`."""
    logits, usage = ask(llm, prompt)
    assert usage == Usage(length, len(prompt) - length)
    oracle.eval(source)
    oracle.n_tokens = length
    oracle.eval(prompt[length:])
    np.testing.assert_array_equal(logits, answer(oracle, prompt))


def test_a_miss_and_resident_hits_equal_stock_and_restore_nothing(cached, stock, llama_cpp, monkeypatch):
    llm, oracle = cached(), stock()
    assert isinstance(llm, llama_cpp.Llama)
    monkeypatch.delattr(llama_cpp, "llama_state_seq_set_data_ext")
    for prompt, length in (PROMPT, 0), (PROMPT, 149), (PROMPT[:70] + OTHER, 70), ([7], 0), ([7], 0):
        logits, usage = ask(llm, prompt)
        assert usage.cached_tokens == length
        np.testing.assert_array_equal(logits, answer(oracle, prompt))
    assert (llm.cache.stats.hits, llm.cache.stats.misses) == (2, 3)


@pytest.mark.parametrize(
    "options", [{}, {"flash_attn": True}, {"flash_attn": True, "type_k": 8, "type_v": 8}]
)
@pytest.mark.parametrize("length", [1, 32, 77])
def test_a_restart_goes_on_from_any_token(cached, stock, options, length):
    first = cached(**options)
    answer(first, PROMPT)
    first.close()
    assert_reuses(cached(**options), PROMPT[:length] + [7] * 9, length, stock(**options), PROMPT)


def test_redis_shares_prefixes(cached, stock, redis_server):
    first, second = cached(cache=redis_server.url), cached(cache=redis_server.url)
    answer(first, PROMPT)
    first.cache.flush()
    assert_reuses(second, PROMPT, 149, stock(), PROMPT)
    assert second.cache.stats.tiers["redis"].hits == 1


def test_another_process_stores_without_torch(cached, stock, gguf_file, tmp_path):
    code = f"""
import sys; sys.modules.update(torch=None, transformers=None)
from text_cache import CachedLlama
llm = CachedLlama(sys.argv[1], cache=sys.argv[2], **{SMALL})
llm({PROMPT}, max_tokens=1)
"""
    run_python(code, str(gguf_file), str(tmp_path / "kv"))
    assert_reuses(cached(), PROMPT, 149, stock(), PROMPT)


def test_interleaved_conversations_equal_each_alone(cached, stock):
    llm = cached()
    conversations = [(list(PROMPT), stock()), (list(OTHER), stock())]
    for turn in range(3):
        for history, oracle in conversations:
            logits, usage = ask(llm, history)
            assert usage.computed_tokens == (6 if turn else 150)  # The answer's last token has no KV.
            np.testing.assert_array_equal(logits, answer(oracle, history))
            history += logits.argmax(1).tolist() + [50 + turn] * 5


def test_only_runs_that_are_not_resident_are_restored(cached, stock, llama_cpp, monkeypatch):
    llm, loads, load = cached(), [], llama_cpp.llama_state_seq_set_data_ext
    answer(llm, PROMPT)
    answer(llm, PROMPT[:100] + OTHER)
    monkeypatch.setattr(llama_cpp, load.__name__, lambda *args: loads.append(1) or load(*args))
    assert_reuses(llm, PROMPT, 149, stock(), PROMPT)
    assert len(loads) == 2


def test_nothing_is_cut_out_before_an_answer_ends(cached):
    llm = cached()
    tokens = llm.generate(PROMPT)
    next(tokens), next(tokens)
    assert not llm.cache.keys()
    answer(llm, OTHER)  # The unfinished request is stored before it is overwritten.
    with pytest.raises(RuntimeError, match="another request"):
        next(tokens)
    assert ask(llm, PROMPT)[1].cached_tokens == 149


@pytest.mark.parametrize("kind", ["llama", "recurrent"])
def test_salts_separate_stored_and_resident_kv(cached, gguf_files, kind, monkeypatch):
    llm, lengths = cached(gguf_files(kind)), []
    evaluate = llm.eval
    monkeypatch.setattr(llm, "eval", lambda tokens: lengths.append(len(tokens)) or evaluate(tokens))
    for salt in "ann", "bob", None, "", "ann":
        llm(PROMPT, max_tokens=1, salt=salt)
    assert lengths == ([150] if kind == "llama" else [149, 1]) * 4 + [1]


def test_a_stream_keeps_its_salt_until_it_is_read(cached):
    llm, usages = cached(), []
    chat = {"messages": MESSAGES, "max_tokens": 2, "stream": True, "on_usage": usages.append}
    for stream in [llm.create_chat_completion(**chat, salt=salt) for salt in ("ann", "bob", "ann")]:
        list(stream)
    assert [usage.cached_tokens > 0 for usage in usages] == [False, False, True]


@pytest.mark.parametrize(
    "chat_format, options",
    [
        (None, {}),
        (None, {"stream": True}),
        (None, {"temperature": 1.5, "seed": 3, "repeat_penalty": 1.3}),
        (None, {"response_format": {"type": "json_object", "schema": WAY}}),
        (None, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "turn"}}}),
        ("chatml-function-calling", {"tools": TOOLS, "tool_choice": "auto"}),
    ],
)
def test_chat_is_unchanged(cached, stock, chat_format, options):
    def said(llm, **ours):
        reply = llm.create_chat_completion(MESSAGES, **{"max_tokens": 24, "temperature": 0} | options, **ours)
        if options.get("stream"):
            return [chunk["choices"] for chunk in reply]
        message = reply["choices"][0]["message"]
        return message["content"], [call["function"] for call in message.get("tool_calls", [])]

    llm, oracle = (load(chat_format=chat_format, n_ctx=2048) for load in (cached, stock))
    usages = []
    assert said(llm, salt="ann") == said(oracle)
    answer(llm, OTHER)
    assert said(llm, salt="ann", on_usage=usages.append) == said(oracle)
    assert usages[0].computed_tokens == 1


@pytest.mark.parametrize(
    "options, shared",
    [
        ({"n_ctx": 1024, "n_batch": 64, "seed": 5}, True),
        ({"flash_attn": True}, False),
        ({"type_k": 0}, False),
        ({"rope_freq_base": 500.0}, False),
        ({"rope_freq_scale": 0.5}, False),
        ({"yarn_attn_factor": 2.0}, False),
        ({"kv_overrides": {"llama.attention.layer_norm_rms_epsilon": 0.1}}, False),
        ({"n_ctx": 8192}, False),
    ],
)
def test_keys_cover_the_settings_that_kv_depends_on(cached, options, shared):
    first = cached()
    answer(first, PROMPT)
    first.close()
    assert bool(ask(cached(**options), PROMPT)[1].cached_tokens) == shared


def test_keys_come_from_the_files_content(cached, tmp_path):
    from tests.support.gguf_files import write_tiny

    for name, seed, length in ("a", 0, 0), ("a", 1, 0), ("b", 0, 149):
        llm = cached(write_tiny(tmp_path / f"{name}.gguf", seed=seed))
        assert ask(llm, PROMPT)[1].cached_tokens == length
        llm.close()


@pytest.fixture
def adapter(llama_cpp, tmp_path):
    import gguf

    from tests.support.gguf_files import WIDTH

    def write(seed):
        writer = gguf.GGUFWriter(tmp_path / "lora.gguf", "llama")
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        for name, shape in ("a", (4, WIDTH)), ("b", (WIDTH, 4)):
            weights = np.random.default_rng(seed).normal(0, 0.2, shape).astype(np.float32)
            writer.add_tensor(f"blk.0.attn_q.weight.lora_{name}", weights)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
        writer.close()
        return str(tmp_path / "lora.gguf")

    return write


def test_keys_cover_an_adapter_and_its_scale(cached, stock, adapter):
    for seed, scale in (None, 1), (0, 1), (1, 1), (1, 0.5):
        options = {"lora_path": None if seed is None else adapter(seed), "lora_scale": scale}
        llm = cached(**options)
        assert ask(llm, PROMPT)[1].cached_tokens == 0
        llm.close()
    assert_reuses(cached(**options), PROMPT, 149, stock(**options), PROMPT)


@pytest.mark.parametrize("kind", ["adapter", "control vector", "attention"])
def test_a_context_changed_through_c_neither_reads_nor_stores_kv(cached, stock, llama_cpp, adapter, kind):
    def change(model):
        if kind == "adapter":
            loaded = llama_cpp.llama_adapter_lora_init(model.model, adapter(0).encode())
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(loaded)
            assert llama_cpp.llama_set_adapters_lora(model.ctx, adapters, 1, (ctypes.c_float * 1)(1)) == 0
        elif kind == "control vector":
            width = model.n_embd()
            vector = (ctypes.c_float * width)(*np.linspace(-1, 1, width))
            assert (
                llama_cpp.llama_set_adapter_cvec(ctypes.c_void_p(model.ctx), vector, width, width, 1, 1) == 0
            )
        else:
            llama_cpp.llama_set_causal_attn(model.ctx, False)

    llm, bystander, oracle = cached(), cached(), stock()
    before = answer(llm, PROMPT)
    unfinished = llm.generate(PROMPT + OTHER)
    next(unfinished)
    keys = set(llm.cache.keys())
    change(llm), change(oracle)
    next(unfinished)
    expected = answer(oracle, PROMPT)
    assert np.abs(expected - before).max() > 0.01
    np.testing.assert_array_equal(answer(llm, PROMPT), expected)
    np.testing.assert_array_equal(answer(llm, OTHER), answer(oracle, OTHER))
    assert llm.cache.stats.counters["bypass: changed context"] == 2
    assert set(llm.cache.keys()) == keys
    llm.close()
    assert_reuses(bystander, PROMPT, 149, stock(), PROMPT)


def test_kv_that_was_shifted_through_c_is_not_stored(cached, stock, llama_cpp):
    llm, shortened = cached(), PROMPT[:10] + PROMPT[50:]
    llm.eval(PROMPT)
    memory = llama_cpp.llama_get_memory(llm.ctx)
    llama_cpp.llama_memory_seq_rm(memory, 0, 10, 50)
    llama_cpp.llama_memory_seq_add(memory, 0, 50, -1, -40)
    llm.input_ids[: len(shortened)], llm.n_tokens = shortened, len(shortened)
    np.testing.assert_array_equal(answer(llm, shortened + OTHER), answer(stock(), shortened + OTHER))
    assert llm.cache.stats.counters["bypass: changed context"] == 1 and not llm.cache.keys()


@pytest.mark.parametrize("way", ["hole", "end", "clear", "copy", "state", "sequence", "file", "ids"])
def test_kv_that_was_removed_copied_or_loaded_through_c_is_not_stored(cached, stock, llama_cpp, way):
    llm, foreign = cached(), cached(cache="memory://")
    llm.eval(PROMPT), foreign.eval(OTHER)
    memory, state = llama_cpp.llama_get_memory(llm.ctx), (ctypes.c_uint8 * 2**22)()
    size = llama_cpp.llama_state_seq_get_data(foreign.ctx, state, len(state), 0)
    if way == "hole":
        llama_cpp.llama_memory_seq_rm(memory, ctypes.c_int32(0), ctypes.c_int32(10), 50)
    elif way == "end":
        llama_cpp.llama_memory_seq_rm(memory, -1, -1, -1)
    elif way == "clear":
        llama_cpp.llama_memory_clear(memory, True)
    elif way == "copy":
        llama_cpp.llama_state_seq_set_data(llm.ctx, state, size, 1)
        llama_cpp.llama_memory_seq_cp(memory, 1, 0, -1, -1)
    elif way == "state":
        size = llama_cpp.llama_state_get_data(foreign.ctx, state, len(state))
        llama_cpp.llama_state_set_data(llm.ctx, state, size)
    elif way == "sequence":
        llama_cpp.llama_state_seq_set_data(llm.ctx, state, size, 0)
    elif way == "file":
        ids = (llama_cpp.llama_token * 150)(*OTHER)
        llama_cpp.llama_state_seq_save_file(foreign.ctx, b"state", 0, ids, 150)
        llama_cpp.llama_state_seq_load_file(llm.ctx, b"state", 0, ids, 150, ctypes.pointer(ctypes.c_size_t()))
    else:
        llm.input_ids[:150] = OTHER
    answer(llm, llm.input_ids[:150].tolist() + PROMPT[:5])
    assert llm.cache.stats.counters["bypass: loaded state"] == 1 and not llm.cache.keys()
    llm.reset()
    answer(llm, PROMPT)
    llm.close()
    assert_reuses(cached(), PROMPT, 149, stock(), PROMPT)


def test_a_file_that_is_overwritten_under_its_model_stores_nothing(cached, gguf_file):
    llm = cached(shutil.copy(gguf_file, "own.gguf"))
    with Path("own.gguf").open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    answer(llm, PROMPT), answer(llm, OTHER)
    assert llm.cache.stats.counters["bypass: file overwritten"] == 1 and not llm.cache.keys()


@pytest.mark.parametrize("n_ctx", [512, 0])
def test_batches_of_one_token(cached, stock, n_ctx):
    options = {"n_batch": 1, "n_ctx": n_ctx}
    with contextlib.closing(cached(**options)) as llm:
        np.testing.assert_array_equal(answer(llm, PROMPT), answer(stock(**options), PROMPT))
    assert_reuses(cached(**options), PROMPT, 149, stock(**options), PROMPT)


def test_a_model_with_no_vocabulary(cached, stock, monkeypatch):
    from tests.support import gguf_files

    def add_none(writer, tokens, *_):
        writer.add_tokenizer_model("no_vocab")
        writer.add_vocab_size(len(tokens))

    monkeypatch.setattr(gguf_files, "_add_tokenizer", add_none)
    path = gguf_files.write_tiny("bare.gguf")
    llm, oracle, branch = cached(path), stock(path), PROMPT[:70] + OTHER
    answer(llm, PROMPT), answer(oracle, PROMPT)
    logits, usage = ask(llm, branch)
    np.testing.assert_array_equal(logits, answer(oracle, branch))
    assert usage.divergence.position == 70 and str(usage.divergence)


def test_flash_attention_is_stocks_behind_a_long_prompt_too(cached, stock):
    """From 512 keys on, llama.cpp has a quicker kernel for a step, which rounds differently."""
    options, environment = {"n_ctx": 1024, "n_threads": 2, "flash_attn": True}, dict(os.environ)
    np.testing.assert_array_equal(answer(cached(**options), PROMPT * 4), answer(stock(**options), PROMPT * 4))
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    "kind, options, reason",
    [
        ("sliding", {"swa_full": False}, "sliding window"),
        ("sliding", {"kv_overrides": {"gemma3.attention.sliding_window": 16}}, "sliding window"),
        ("llama", {"embedding": True}, "embeddings"),
        ("llama", {"logits_all": True}, "logits_all"),
        ("llama", {"logits_all": True, "draft_model": lambda ids: ids[-2:]}, "draft model"),
    ],
)
def test_what_cannot_be_restored_runs_as_stock(cached, stock, gguf_files, kind, options, reason):
    llm, oracle = cached(gguf_files(kind), **options), stock(gguf_files(kind), **options)
    for prompt in PROMPT, OTHER, PROMPT, PROMPT[:70] + OTHER:
        np.testing.assert_array_equal(answer(llm, prompt), answer(oracle, prompt))
    assert llm.cache.stats.counters[f"bypass: {reason}"] == 4
    assert not llm.cache.keys()


def test_a_model_that_restores_wrongly_fails_its_trial(cached, monkeypatch):
    from text_cache.local.llama import context

    def spoiled(*args, cut=context.cut):
        state = cut(*args)
        state[-2:] = 64
        return state

    monkeypatch.setattr(context, "cut", spoiled)
    llm = cached()
    answer(llm, PROMPT)
    assert llm.cache.stats.counters["bypass: failed self-check"] == 1


def test_what_follows_a_loaded_state_is_not_stored(cached, stock):
    llm, oracle, foreign = cached(), stock(), stock(rope_freq_base=500.0)
    foreign.eval(PROMPT[:100])
    for model in llm, oracle:
        model.load_state(foreign.save_state())
    for _ in range(2):
        np.testing.assert_array_equal(answer(llm, PROMPT), answer(oracle, PROMPT))
    assert llm.cache.stats.counters["bypass: loaded state"] == 2 and not llm.cache.keys()
    np.testing.assert_array_equal(answer(llm, PROMPT[:5] + OTHER), answer(stock(), PROMPT[:5] + OTHER))
    assert llm.cache.keys()


def test_kv_that_a_multimodal_handler_decodes_is_kept_and_not_stored(cached, stock):
    def handler(llama, **_):
        """Fill the context as the LLaVA handler does: the image's positions have no true token ids."""
        llama.reset()
        llama.eval(PROMPT[:40])
        llama._batch.set_batch(OTHER[:40], llama.n_tokens, False)
        llama._ctx.decode(llama._batch)
        llama.input_ids[40:80] = 0
        llama.n_tokens = 80
        llama.eval(PROMPT[40:50])
        return answer(llama, llama.input_ids[: llama.n_tokens].tolist())

    handler.clip_model_path = "projector.gguf"
    llm = cached(chat_handler=handler)
    expected = stock(chat_handler=handler).create_chat_completion(MESSAGES)
    np.testing.assert_array_equal(llm.create_chat_completion(MESSAGES, salt="ann"), expected)
    assert llm.cache.stats.counters["bypass: multimodal"] == 1 and not llm.cache.keys()


def test_going_on_without_a_reset_keeps_the_context(cached, stock):
    llm, oracle = cached(), stock()
    answer(llm, PROMPT, salt="ann"), answer(oracle, PROMPT)
    np.testing.assert_array_equal(answer(llm, OTHER, reset=False), answer(oracle, OTHER, reset=False))
    assert ask(llm, PROMPT)[1].cached_tokens == 0


@pytest.mark.parametrize("damage", ["short", "zeros", "noise", "layers", "elsewhere"])
def test_rejected_bytes_are_a_miss_and_are_replaced(cached, stock, damage):
    llm = cached()
    answer(llm, PROMPT)
    runs = llm.cache.get_many(llm.cache.keys())
    first, key = (
        next(k for k, run in runs.items() if run.tokens.tolist() == PROMPT[i : i + 32]) for i in (0, 64)
    )
    (state,) = runs[key].tensors
    noise = np.random.default_rng(0).integers(0, 256, len(state), np.uint8)
    layers = 16 + 32 * 12 + 16  # Behind the header and the cells' positions.
    bad = {
        "short": state[:-9],
        "zeros": 0 * state,
        "noise": np.concatenate([state[:16], noise[16:]]),
        "layers": np.concatenate([state[:layers], noise[layers:]]),
        "elsewhere": runs[first].tensors[0],
    }
    llm.cache.put(key, Run(runs[key].tokens, (bad[damage],)))
    llm.close()
    llm = cached()
    assert_reuses(llm, PROMPT, 64, stock(), PROMPT)
    answer(llm, OTHER)
    assert ask(llm, PROMPT)[1].cached_tokens == 149
    assert llm.cache.stats.counters["rejected_runs"] == 1


def test_usage_says_where_a_prompt_left_even_after_the_model_is_closed(cached):
    llm, usages = cached(), []
    for time in "09:41", "09:57":
        llm(f"It is {time} now.", max_tokens=1, on_usage=usages.append)
    llm.close()
    first, second = (usage.divergence for usage in usages)
    assert first is None
    assert (second.shared, second.prompt, second.stored) == ("It is 09:", "57 now.", "41 now.")


def test_a_divergence_shows_a_long_token(cached, tmp_path):
    from tests.support.gguf_files import write_tiny

    rule, usages = "=" * 40, []
    llm = cached(write_tiny(tmp_path / "long.gguf", added=[rule]))
    for text in "Go on", f"Go{rule}":
        llm(text, max_tokens=1, on_usage=usages.append)
    assert usages[1].divergence.prompt == rule


@pytest.mark.parametrize("unknown", [-5, 10**6])
def test_an_unknown_token_is_an_error_as_on_stock(cached, stock, unknown):
    for llm in stock(), cached():
        answer(llm, PROMPT)
        with pytest.raises(RuntimeError, match="llama_decode"):
            answer(llm, [*PROMPT[:40], unknown])


def test_a_budget_keeps_a_prompts_start(cached):
    llm = cached(cache="memory://", budget=Budget(hot=30_000))
    with pytest.warns(UserWarning, match="only its start"):
        answer(llm, PROMPT)
        llm.reset()
        assert 64 <= ask(llm, PROMPT)[1].cached_tokens < 149
    assert llm.cache.stats.bytes <= 30_000


def test_a_pickle_shares_the_cache_and_a_dropped_model_is_freed(cached):
    llm = cached()
    llm.create_chat_completion(MESSAGES, max_tokens=1)
    llm(PROMPT, max_tokens=1)
    assert ask(pickle.loads(pickle.dumps(llm)), PROMPT)[1].cached_tokens == 149
    reference = weakref.ref(llm)
    del llm
    assert reference() is None


def test_bad_arguments_are_named(cached, llama_cpp):
    llm = cached()
    with pytest.raises(TypeError, match="salt is a string"):
        llm("Hi", salt=3, stream=True)
    with pytest.raises(TypeError, match="on_usage is a function"):
        llm.create_chat_completion(MESSAGES, on_usage=[])
    with pytest.raises(ValueError, match="does not exist"):
        cached("missing.gguf")
    with pytest.warns(UserWarning, match="ignores set_cache"):
        llm.set_cache(llama_cpp.LlamaRAMCache())


def test_upstreams_private_parts_are_where_we_expect(stock, gguf_file):
    from text_cache.local.llama import upstream

    class Adjusted(upstream.AdjustableLlama):
        def _adjust_context(self):
            assert self.model and not hasattr(self, "_ctx")
            self.context_params.n_ctx = 1024

    assert Adjusted(str(gguf_file), **SMALL).n_ctx() == 1024
    llm = stock(logits_all=True)
    assert upstream.keeps_all_logits(llm) and not upstream.has_fresh_logits(llm)
    llm.eval(PROMPT[:3])
    assert upstream.has_fresh_logits(llm)
    reply = upstream.complete(llm, lambda *_, **__: iter(llm.tokenize(b"Hi", False)), "Hello", max_tokens=2)
    assert reply["choices"][0]["text"] == "Hi"


def test_a_stored_run_keeps_its_format(llama_cpp):
    from text_cache.local.llama.reuse import StateCodec

    header = b'{"arrays": [["<i4", [1]], ["|u1", [2]]], "notes": null}'
    stored = b"7\0\0\0" + header + bytes(5) + b"\x05".ljust(16, b"\0") + b"KV".ljust(16, b"\0")
    run = StateCodec().decode(memoryview(stored))
    assert (run.tokens.tolist(), run.tensors[0].tobytes()) == ([5], b"KV")
    assert StateCodec().encode(run) == stored


def test_the_manuals_example_hits_when_it_is_run_again(gguf_file, capsys):
    """It is fenced as `py`, so that the test of all pages, which has no GGUF file, leaves it to this one."""
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/llama.md").read_text(), re.DOTALL)
    shutil.copy(gguf_file, "model.gguf")
    for expected in "cached_tokens=0,", "computed_tokens=1)":
        exec(example.replace("verbose=False", "verbose=False, n_threads_batch=1"), names := {})
        names["llm"].close()
        assert expected in capsys.readouterr().out
