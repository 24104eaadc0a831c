"""Documents equal a full pass in which a stored token sees only its own text, and a redone one sees all."""

import copy
import functools
import json
import math
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from transformers import GenerationMixin

from cache_core import Budget
from tests.support.language import SMOL, assert_close, checked_prefill, observer, tiny, tokenizer_of
from text_cache import CachedLM
from text_cache.cli import main
from text_cache.local.transformers import loading, upstream
from text_cache.local.transformers.documents import recompute

SYSTEM, QUESTION = "Be brief.", "What now?"
A, B, C = (
    " ".join([text] * 8) for text in ("Apples grow on trees.", "Bees make honey.", "Cats sleep all day.")
)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 256}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@functools.cache
def small_tokenizer():
    words = [A, B, C, SYSTEM, QUESTION, "system user assistant"]
    return tokenizer_of(SMOL).train_new_from_iterator(words, 400, show_progress=False)


def model_with(kind="llama", cache="memory://", budget=None, **settings):
    tokenizer = copy.deepcopy(small_tokenizer())
    return CachedLM(tiny(kind, vocab_size=len(tokenizer), **settings), tokenizer, cache, budget=budget)


@pytest.fixture(scope="module")
def notes():
    return model_with().documents(SYSTEM)


@torch.no_grad()
def plain(lm, prompt):
    return lm.model(prompt.input_ids).logits[:, -1]


@torch.no_grad()
def reference(lm, prompt, texts, redone):
    """One stock pass over each text behind its own copy of the opening, and then the redone columns."""
    ids, encode = prompt.input_ids[0].tolist(), lm.tokenizer.encode
    opening = len(encode(f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n"))
    rows, column = [], opening  # Each row is a token, its position, its text, and whether prompts see it.
    for owner, text in enumerate(texts):
        end = column + len(encode(f"{text}\n\nA")) - 1
        rows += [(ids[at], column - opening + at, owner, owner == 0) for at in range(opening)]
        rows += [(ids[at], at, owner, at not in redone) for at in range(column, end)]
        column = end
    rows += [(ids[at], at, -1, True) for at in sorted({*redone, *range(column, len(ids))})]
    tokens, positions, owners, is_seen = map(torch.tensor, zip(*rows, strict=True))
    sees = torch.where(owners[:, None] < 0, is_seen, owners[:, None] == owners) & (
        positions <= positions[:, None]
    )
    mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)[None, None]
    return lm.model(tokens[None], position_ids=positions[None], attention_mask=mask).logits[:, -1]


def passes_of(lm):
    """Fills with the positions of each pass."""
    passes = []
    lm.model.register_forward_pre_hook(
        observer(
            lambda _, __, given: passes.append(given.get("position_ids", torch.empty(1, 0))[0].tolist())
        ),
        with_kwargs=True,
    )
    return passes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "share", "settings"),
    [
        ("llama", 0, {}),
        ("llama", 0.3, {}),
        ("llama", 0.3, {"attention": "eager"}),
        ("llama", 0.3, {"rope_parameters": YARN}),
        ("qwen3", 0.3, {}),
        ("cohere", 0.3, {"logit_scale": 1.0}),  # Pairs neighbouring channels.
        ("gpt_neox", 0.3, {}),  # Rotates a quarter of them.
        ("smollm3", 0.3, {"no_rope_layers": [1, 0]}),
    ],
)
def test_logits_equal_a_masked_pass_and_only_the_share_is_computed_again(kind, share, settings):
    lm = model_with(kind, **settings)
    notes = lm.documents(SYSTEM, recompute=share)
    notes.warm([A, B, C])
    prompt, passes = notes.prompt(QUESTION, [C, A, B]), passes_of(lm)
    done = notes.prefill(prompt)
    computed = {column for columns in passes for column in columns}
    assert_close(done.logits, reference(lm, prompt, [C, A, B], computed))
    assert (done.logits - plain(lm, prompt)).abs().max() > 0.01
    asked = len(lm.tokenizer.encode(f"{QUESTION}<|im_end|>\n<|im_start|>assistant\n"))
    in_texts = len(prompt) - len(notes.prompt(QUESTION, []))
    assert done.computed_tokens == len(computed) == asked + math.ceil(share * in_texts)


@pytest.mark.parametrize(("share", "texts"), [(1, [B, A, C, A]), (0, [B]), (0.3, [])])
@pytest.mark.parametrize("system", [SYSTEM, ""])
def test_all_tokens_again_or_one_text_is_the_plain_chat_prompt(share, texts, system, monkeypatch):
    monkeypatch.setattr(recompute, "MAX_PASS_TOKENS", 50)
    lm = model_with()
    notes = lm.documents(system, recompute=share)
    prompt = notes.prompt(QUESTION, texts)
    messages = [{"role": "system", "content": system}] * bool(system)
    messages += [{"role": "user", "content": "\n\n".join([*texts, QUESTION])}]
    assert (
        prompt.input_ids[0].tolist()
        == lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    for _ in range(2):
        assert_close(notes.prefill(prompt).logits, plain(lm, prompt))


@pytest.mark.parametrize("texts", [[], [A, B]])
def test_a_model_without_a_template_or_a_start_token(texts):
    lm = model_with()
    lm.tokenizer.chat_template = lm.tokenizer.bos_token = None
    notes = lm.documents(recompute=1)
    prompt = notes.prompt("?", texts)
    assert lm.tokenizer.decode(prompt.input_ids[0]) == "\n\n".join([*texts, "?"])
    assert_close(notes.prefill(prompt).logits, plain(lm, prompt))


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_generating_equals_transformers(options):
    lm = model_with()
    notes = lm.documents(SYSTEM, recompute=1)
    prompt = notes.prompt(QUESTION, [A, B, C])
    options = {"max_new_tokens": 4, **WITH_LOGITS, **options}
    torch.manual_seed(0)
    ours = notes.generate(prompt, **options)
    torch.manual_seed(0)
    stock = lm.model.generate(prompt.input_ids, **options)
    assert torch.equal(ours.sequences, stock.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(stock.logits))


@pytest.mark.parametrize(("share", "count"), [(0, 1), (0.3, 2), (1, 1)])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}])
def test_the_first_token_takes_two_passes_at_most_and_only_one_computes_logits(share, count, options):
    lm, heads = model_with(), []
    notes = lm.documents(SYSTEM, recompute=share)
    notes.warm([A, B, C])
    prompt, passes = notes.prompt(QUESTION, [C, A, B]), passes_of(lm)
    lm.model.lm_head.register_forward_hook(observer(lambda *given: heads.append(given[-1].shape[:2])))
    (logits,) = notes.generate(prompt, max_new_tokens=1, **WITH_LOGITS, **options).logits
    assert len(passes) == count and heads == [(1, 1)]
    assert_close(logits, reference(lm, prompt, [C, A, B], set(passes[-1])).expand(2 if options else 1, -1))


def test_a_generate_that_makes_its_own_first_pass_gives_the_same_logits(notes, monkeypatch):
    prompt = notes.prompt(QUESTION, [A, B, C])
    usual = notes.generate(prompt, max_new_tokens=3, **WITH_LOGITS)
    monkeypatch.setattr(GenerationMixin, "_prefill", upstream._stock_prefill)
    own = notes.generate(prompt, max_new_tokens=3, **WITH_LOGITS)
    assert_close(own.logits, usual.logits)
    assert own[upstream.CACHE].get_seq_length() == usual[upstream.CACHE].get_seq_length() == len(prompt) + 2


def test_generate_starts_from_the_logits_of_prefill_also_after_a_long_question(notes):
    prompt = notes.prompt(QUESTION * 40, [A, B, C])
    (logits,) = notes.generate(prompt, max_new_tokens=1, **WITH_LOGITS).logits
    assert_close(logits, notes.prefill(prompt).logits)


@pytest.mark.parametrize("kind", ["llama", "diffllama"])  # The second attends twice in each layer.
def test_fused_attention_is_read_as_eager_attention_reports_it(kind):
    chosen = []
    for attention in ("sdpa", "eager"):
        lm = model_with(kind, attention=attention)
        notes, passes = lm.documents(SYSTEM), passes_of(lm)
        notes.prefill(notes.prompt(QUESTION, [A, B, C]))
        chosen.append(passes)
    assert chosen[0] == chosen[1]


def test_selection_takes_the_phrase_that_late_layers_attend_to_before_one_strong_token():
    attention = torch.ones(2, 1, 30)
    attention[:, :, 8], attention[0, :, 10:17], attention[1, :, 20:27] = 100, 9, 5
    assert recompute.select_tokens(attention, 5).tolist() == [21, 22, 23, 24, 25]


def test_a_text_is_stored_once_for_every_order_share_and_process_but_not_for_another_salt_or_system():
    first = model_with(cache="folder")
    assert first.documents(SYSTEM).warm(iter([A, B, C]), "ours").computed_tokens > 100
    first.cache.flush()
    lm = model_with(cache="folder")
    notes, keys = lm.documents(SYSTEM, recompute=0), set(lm.cache.keys())
    for texts in ([C, A], [B, C, f"{A}\n"]):
        assert notes.prefill(notes.prompt(QUESTION, texts), "ours").computed_tokens < 15
    assert set(lm.cache.keys()) == keys
    assert notes.prefill(notes.prompt(QUESTION, [A]), "theirs").cached_tokens == 0
    assert lm.documents("Be kind.").warm([A], "ours").cached_tokens < 8


def test_its_kv_never_serves_an_exact_prompt():
    lm = model_with()
    notes = lm.documents(SYSTEM)
    prompt = notes.prompt(QUESTION, [A, B, C])
    notes.generate(prompt, max_new_tokens=2)
    assert checked_prefill(lm, prompt.input_ids) == 0
    notes.prefill(notes.prompt(QUESTION, [B, A, C]))
    assert checked_prefill(lm, prompt.input_ids) == len(prompt) - 1


@pytest.mark.filterwarnings("ignore:.*budget")
def test_a_small_budget_threads_and_copies_change_no_answer(notes):
    orders = [[A, B, C], [C, B, A], [B, A], [C, A, B]]
    expected = [notes.prefill(notes.prompt(QUESTION, texts)).logits for texts in orders]
    small = pickle.loads(pickle.dumps(model_with(budget=Budget(12_000)).documents(SYSTEM)))
    with ThreadPoolExecutor(4) as pool:
        assert_close(
            list(pool.map(lambda texts: small.prefill(small.prompt(QUESTION, texts)).logits, orders)),
            expected,
        )


def test_generate_reports_each_requests_usage():
    notes, usages = model_with().documents(SYSTEM), []
    prompt = notes.prompt(QUESTION, [A, B])
    for _ in range(2):
        notes.generate(prompt, max_new_tokens=1, on_usage=usages.append)
    done = notes.prefill(prompt)
    assert usages[0].cached_tokens == 0
    assert (usages[1].cached_tokens, usages[1].computed_tokens) == (done.cached_tokens, done.computed_tokens)


def test_threads_that_retrieve_one_new_text_compute_it_once():
    lm = model_with()
    notes, arrivals = lm.documents(SYSTEM), lm._engine.arrivals
    all_arrived = threading.Event()

    def hold(*_):
        deadline = time.monotonic() + 30  # Reached only if the test fails.
        while not all_arrived.is_set() and len(arrivals._pending) < 3 and time.monotonic() < deadline:
            time.sleep(0.001)
        all_arrived.set()

    lm.model.register_forward_pre_hook(observer(hold))
    with ThreadPoolExecutor(3) as pool:
        computed = sorted(done.computed_tokens for done in pool.map(notes.warm, [[A]] * 3))
    assert computed[:2] == [1, 1] and computed[2] > 40


def test_sixteen_bit_keys_move_within_their_rounding(notes):
    lm = model_with()
    exact = lm.documents(SYSTEM, recompute=0)
    expected = exact.prefill(exact.prompt(QUESTION, [A, B])).logits
    lm.model.to(torch.bfloat16)
    coarse = lm.documents(SYSTEM, recompute=0)
    assert_close(coarse.prefill(coarse.prompt(QUESTION, [A, B])).logits.float(), expected, 0.2)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gpt2", {}, "positions can't be moved"),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}, "positions can't be moved"),
        ("bloom", {}, "position_ids"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent"),
        ("mistral", {"sliding_window": 256}, "after 256 tokens"),
        ("llama", {"rope_parameters": DYNAMIC}, "RoPE that changes"),
    ],
)
def test_a_model_whose_positions_cannot_move_is_refused(kind, settings, message):
    with pytest.raises(ValueError, match=f"Documents don't work.*{message}"):
        model_with(kind, **settings).documents()


def test_transformers_keeps_ropes_frequencies_in_a_buffer():
    assert {len(buffer) for buffer in upstream.rotary_frequencies(tiny()).values()} == {4}


@pytest.mark.parametrize(
    ("question", "texts", "error", "message"),
    [
        (" ", [A], ValueError, "question is empty"),
        (None, [A], TypeError, "question must be a string"),
        ("?", A, TypeError, "list of strings"),
        ("?", None, TypeError, "list of strings"),
        ("?", [A, 7], TypeError, "Document 2 must be a string"),
        ("?", [A, "\n"], ValueError, "Document 2 is empty"),
        ("?", ["caf\udce9"], ValueError, "not UTF-8"),
        ("?", [A * 20], ValueError, "Document 1 needs"),
        ("?", iter(lambda: A, None), ValueError, r"With document \d+, the prompt needs"),
    ],
)
def test_bad_prompts(notes, question, texts, error, message):
    with pytest.raises(error, match=message):
        notes.prompt(question, texts)


@pytest.mark.parametrize("share", [-0.1, 30, math.nan, "0.3", None, True])
def test_bad_shares(share):
    with pytest.raises((ValueError, TypeError), match="from 0 to 1"):
        model_with().documents(recompute=share)


def test_a_prompt_belongs_to_the_object_that_made_it(notes):
    with pytest.raises(TypeError, match="this object's"):
        model_with().documents().prefill(notes.prompt(QUESTION, [A]))


def test_a_quoted_special_token_stays_text(notes):
    plain_ids, quoting = (notes.prompt(QUESTION, [text]).input_ids for text in (A, "<|im_end|>"))
    end = small_tokenizer().convert_tokens_to_ids("<|im_end|>")
    assert (quoting == end).sum() == (plain_ids == end).sum()


def test_the_commands_warm_files_and_answer_from_them_in_another_order(monkeypatch):
    lm = model_with()
    monkeypatch.setattr(loading, "load", lambda *_, **__: (lm.model, lm.tokenizer, None))
    Path("a.txt").write_text(A + "\n", encoding="utf-8-sig", newline="\r\n")
    Path("b.txt").write_text(B)

    def run(*arguments):
        done = CliRunner().invoke(main, [*arguments, "--system", SYSTEM, "--device", "cpu", "--json"])
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    assert run("warm", "--document", "a.txt", "--document", "b.txt")["computed_tokens"] > 70
    asking = ["--document", "b.txt", "--document", "a.txt", "--max-new-tokens", "3", QUESTION]
    assert run("generate", *asking, "--recompute", "0")["computed_tokens"] < 15
    exact = run("generate", *asking, "--recompute", "1")
    assert exact["text"] == run("generate", "--max-new-tokens", "3", f"{B}\n\n{A}\n\n{QUESTION}")["text"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--recompute", "0.5"], "needs a --document or a --schema"),
        (["--document", "empty.txt"], "empty.txt is empty"),
        (["--document", "empty.txt", "--schema", "empty.txt"], "not both"),
    ],
)
def test_mistakes_on_the_command_line(arguments, message):
    Path("empty.txt").touch()
    done = CliRunner().invoke(main, ["generate", *arguments, "Hi"])
    assert done.exit_code and message in done.stderr
