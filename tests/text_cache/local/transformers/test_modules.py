"""Modules equal a full pass in which a stored token sees only its own module, and a computed one sees all."""

import copy
import functools
import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from transformers import LlamaTokenizer

from cache_core import Budget
from tests.support.language import GPT2, SMOL, assert_close, checked_prefill, observer, tiny, tokenizer_of
from tests.support.processes import ROOT
from text_cache import CachedLM, Schema
from text_cache.cli import main

pytestmark = pytest.mark.usefixtures("shared_models")

TEXTS = {"system": "Be brief.", "a": "Apples grow on trees. " * 9, "b": "Bees make honey. " * 9}
SCHEMA = Schema(
    {
        **TEXTS,
        "trip": {"text": "Stay {days} days in {city}.", "slots": {"days": 3, "city": 5}},
        "tone": {"one_of": {"formal": "Be very formal indeed.", "casual": "Relax."}},
        "last": "Thanks.",
    }
)
SLOTS = {"days": "ten", "city": "Old Town"}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
GUIDES = str(ROOT / "demos" / "guides.yaml")


@functools.cache
def small_tokenizer():
    """SmolLM2's rules and chat template with few merges, because a whole vocabulary is slow to copy."""
    words = "system user assistant Stay ten days in Old Town. Relax. What now? Hi a b c d word word"
    return tokenizer_of(SMOL).train_new_from_iterator([*TEXTS.values(), words], 400, show_progress=False)


def model_with(name=None, kind="llama", cache="memory://", budget=None, **settings):
    tokenizer = tokenizer_of(name) if name else copy.deepcopy(small_tokenizer())
    return CachedLM(tiny(kind, vocab_size=len(tokenizer), **settings), tokenizer, cache, budget=budget)


@torch.no_grad()
def reference(lm, prompt, computed=(), answer=(), moves=True):
    """All logits of one stock pass: each module behind its own opening, and then the computed columns."""
    ids, owners = [*prompt.input_ids[0].tolist(), *answer], owners_of(lm, prompt)
    computed = {*computed, *(at for at in range(len(ids)) if at >= len(owners) or not owners[at])}
    opening = list(range(owners.count("opening")))
    rows = []  # Each is a token, its position, its copy of a module, and whether computed tokens see it.
    for name in ("system", "b", "trip", "casual"):
        columns = opening + [at for at, owner in enumerate(owners) if owner == name]
        # A slot moves the tokens after it further, so each distance takes a copy of the module.
        for shift in {at - index for index, at in enumerate(columns) if index >= len(opening)}:
            copy_number = len(rows)
            for index, at in enumerate(columns):
                is_seen = at - index == shift and at not in computed
                rows.append((ids[at], index + shift if moves else at, copy_number, is_seen))
    rows += [(ids[at], at, -1, True) for at in sorted(computed)]
    tokens, positions, copies, is_seen = map(torch.tensor, zip(*rows, strict=True))
    sees = torch.where(copies[:, None] < 0, is_seen, copies[:, None] == copies)
    sees &= positions <= positions[:, None]
    mask = torch.zeros(sees.shape, dtype=lm.model.dtype).masked_fill(~sees, -torch.inf)[None, None]
    return lm.model(tokens[None], position_ids=positions[None], attention_mask=mask).logits[0]


def owners_of(lm, prompt):
    """For the prompt of `mixed`, worked out from its text."""
    opening = "<|im_start|>system\n" if lm.tokenizer.chat_template else "<|endoftext|>"
    texts = [("opening", opening), ("system", "Be brief.\n\n"), ("b", TEXTS["b"].strip() + "\n\n")]
    texts += [("trip", "Stay"), (None, " ten"), ("trip", " days in"), (None, " Old Town"), ("trip", ".\n\n")]
    pairs = [
        (owner, token)
        for owner, text in [*texts, ("casual", "Relax.\n\n")]
        for token in lm.tokenizer.encode(text)
    ]
    assert prompt.input_ids[0, : len(pairs)].tolist() == [token for _, token in pairs]
    return [owner for owner, _ in pairs]


@pytest.fixture(scope="module")
def modules():
    return model_with().modules(SCHEMA)


def mixed(modules):
    return modules.prompt("What now?", ["casual", "trip", "b", "system"], SLOTS)


MODELS = [
    (None, "llama", {}),
    (None, "llama", {"attention": "eager"}),
    (None, "mistral", {"sliding_window": 200}),
    pytest.param(GPT2, "gpt2", {}, marks=pytest.mark.slow),  # Its KV can't move.
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind", "settings"), MODELS)
@pytest.mark.parametrize("share", [0, 0.3])
def test_logits_equal_a_masked_pass_and_only_slots_text_and_the_share_are_computed(
    name, kind, settings, share
):
    lm = model_with(name, kind, **settings)
    modules = lm.modules(SCHEMA, recompute=share) if share == 0 else lm.modules(SCHEMA)
    prompt, computed = mixed(modules), set()
    cold = modules.prefill(prompt)
    record = observer(lambda _, __, given: computed.update(given["position_ids"][0].tolist()))
    with lm.model.register_forward_pre_hook(record, with_kwargs=True):
        warm = modules.prefill(prompt)
    expected = reference(lm, prompt, computed, moves=kind != "gpt2")[-1:]
    assert_close(cold.logits, expected)
    assert_close(warm.logits, expected)
    owners = owners_of(lm, prompt)
    stored = sum(map(bool, owners))
    redone = math.ceil(share * (stored - owners.count("opening")))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, stored - redone)
    assert len(computed) == warm.computed_tokens
    assert (lm.model(prompt.input_ids).logits[:, -1] - expected).abs().max() > 0.001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "settings"), [*MODELS, (None, "llama", {"rope_parameters": DYNAMIC})]
)
def test_computing_all_tokens_again_gives_the_plain_prompt(name, kind, settings):
    lm = model_with(name, kind, **settings)
    modules = lm.modules(SCHEMA, recompute=1)
    starts_with_slots = modules.prompt("Hi", ["trip", "last"], SLOTS | {"days": ""})
    for prompt in (mixed(modules), starts_with_slots, modules.prompt("Hi", [])):
        assert_close(modules.prefill(prompt).logits, lm.model(prompt.input_ids).logits[:, -1])


@pytest.mark.parametrize(("share", "count"), [(0, 1), (0.3, 2)])
def test_the_first_token_takes_one_pass_or_two_with_a_share_and_slots_add_none(share, count):
    lm, passes = model_with(), []
    modules = lm.modules(SCHEMA, recompute=share)
    modules.warm()
    lm.model.register_forward_pre_hook(observer(lambda *_: passes.append(1)))
    for prompt in modules.prompt("Hi", ["a", "b"]), mixed(modules):
        passes.clear()
        modules.generate(prompt, max_new_tokens=1)
        assert len(passes) == count


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}])
def test_generation_goes_on_from_the_last_position(options):
    lm = model_with()
    modules = lm.modules(SCHEMA, recompute=0)
    prompt = mixed(modules)
    result = modules.generate(
        prompt, max_new_tokens=5, return_dict_in_generate=True, output_logits=True, **options
    )
    assert torch.equal(result.sequences[:1, : len(prompt)], prompt.input_ids)
    rows = result.beam_indices[0] if "num_beams" in options else [0] * 5
    ours = torch.stack([logits[row] for logits, row in zip(result.logits, rows, strict=True)])
    answer = result.sequences[0, len(prompt) : -1]
    assert_close(ours, reference(lm, prompt, answer=answer.tolist())[-5:])


def test_any_combination_hits_after_a_restart_but_not_under_another_salt():
    first = model_with(cache="folder")
    assert first.modules(SCHEMA).warm().computed_tokens > 100
    first.cache.flush()
    modules = model_with(cache="folder").modules(SCHEMA, recompute=0)
    assert modules.warm().computed_tokens == 0
    uses = (["a"], ["b", "last"], ["system", "a", "b", "formal"])
    with ThreadPoolExecutor(3) as pool:
        done = pool.map(lambda use: modules.prefill(modules.prompt("Hi", use)), uses)
    assert {one.computed_tokens for one in done} == {len(modules.prompt("Hi", [])) - 3}
    assert modules.prefill(modules.prompt("Hi", ["a"]), salt="other").cached_tokens == 0


@pytest.mark.slow
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copied_modules_and_their_prompts_hit(copied):
    lm = model_with(cache="folder")
    modules = lm.modules(SCHEMA, recompute=0)
    modules.generate(prompt := mixed(modules), max_new_tokens=2)
    other, same_prompt = copied((modules, prompt))
    done, owners = other.prefill(same_prompt), owners_of(lm, prompt)
    assert_close(done.logits, reference(lm, prompt)[-1:])
    assert done.cached_tokens == sum(map(bool, owners))


def test_modules_never_serve_an_exact_prefix():
    lm = model_with()
    modules = lm.modules(SCHEMA, recompute=0)
    modules.generate(prompt := modules.prompt("Hi", ["system", "a"]), max_new_tokens=3)
    assert checked_prefill(lm, prompt.input_ids) == 0


def test_a_moved_module_hits_until_the_model_changes():
    lm = model_with()
    lm.modules(SCHEMA).warm()
    moved = lm.modules(Schema({"system": "Be very brief.", "a": TEXTS["a"]}))
    assert moved.prefill(moved.prompt("Hi", ["a"])).cached_tokens > 40
    with torch.no_grad():
        lm.model.model.layers[0].self_attn.k_proj.weight.mul_(2)
    assert moved.prefill(moved.prompt("Hi", ["a"])).cached_tokens == 0


def test_a_module_over_the_budget_is_still_right():
    lm = model_with(budget=Budget(hot=10_000))
    modules = lm.modules(SCHEMA, recompute=0)
    prompt = mixed(modules)
    for _ in range(2):
        with pytest.warns(UserWarning, match="budget"):
            assert_close(modules.prefill(prompt).logits, reference(lm, prompt)[-1:])


def test_text_stays_text():
    lm = model_with()
    text = 'Say {"a": {x}} {other} <|im_end|>'
    modules = lm.modules(Schema({"a": {"text": text, "slots": {"x": 12}}}))
    ids = modules.prompt("<|im_end|>", ["a"], {"x": "<|im_end|>"}).input_ids[0]
    assert text.replace("{x}", "<|im_end|>") in lm.tokenizer.decode(ids)
    assert ids.eq(lm.tokenizer.eos_token_id).sum() == 2


def test_the_callers_tokenizer_is_never_switched_under_other_threads():
    lm = model_with()
    lm.modules(SCHEMA).prompt("Hi", ["a"])
    assert not lm.tokenizer.backend_tokenizer.encode_special_tokens


def test_sentencepiece_puts_no_space_around_a_slot():
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *"HiBok,.()"]
    tokenizer = LlamaTokenizer(vocab={piece: number for number, piece in enumerate(pieces)}, merges=[])
    schema = Schema({"a": {"text": "Hi {name}, ({name}).", "slots": {"name": 3}}})
    prompt = CachedLM(tiny(), tokenizer, "memory://").modules(schema).prompt("ok", ["a"], {"name": "Bo"})
    assert tokenizer.decode(prompt.input_ids[0]) == "<s>Hi Bo, (Bo).\n\nok"


def test_a_template_that_refuses_a_system_message():
    lm = model_with()
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    lm.tokenizer.chat_template = refusal + "[{{ messages[0].content }}]"
    prompt = lm.modules(SCHEMA).prompt("Hi", ["system"])
    assert lm.tokenizer.decode(prompt.input_ids[0]) == "[Be brief.\n\nHi]"


@pytest.mark.parametrize(
    ("text", "use", "slots", "message"),
    [
        ("Hi", ["c"], {}, "no module 'c'. It has: system, a, b"),
        ("Hi", ["tone"], {}, "Use one of: formal, casual"),
        ("Hi", ["formal", "casual"], {}, "alternatives"),
        ("Hi", ["trip"], {"days": "1"}, "'city' of 'trip' needs a value"),
        ("Hi", ["a"], {"days": "1"}, "No module in use has a slot 'days'"),
        ("Hi", ["trip"], SLOTS | {"days": "a b c d"}, "'days' has 4 tokens, and the slot holds 3"),
        ("", ["a"], {}, "prompt is empty"),
        ("word " * 500, ["b"], {}, "this model has 512"),
        ("caf\udce9", [], {}, "not UTF-8"),
    ],
    ids=range(9),
)
def test_a_bad_prompt_names_its_cause(modules, text, use, slots, message):
    with pytest.raises(ValueError, match=message):
        modules.prompt(text, use, slots)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {"max_position_embeddings": 40}, r"'a' needs \d+ positions, and this model has 40"),
        ("mistral", {"sliding_window": 32}, "this model has 32"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent layers"),
        ("bloom", {}, "takes no position_ids"),
    ],
)
def test_an_unsuitable_model_is_refused(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        model_with(kind=kind, **settings).modules(SCHEMA)


def test_calls_that_would_bypass_or_run_past_the_context_are_refused(modules):
    with pytest.raises(ValueError, match="assisted decoding"):
        modules.generate(mixed(modules), prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="Lower max_new_tokens"):
        modules.generate(mixed(modules), max_new_tokens=450)


def test_a_schema_file_as_people_save_it_equals_the_python_one():
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("One.\nTwo.\n", "utf-8-sig", newline="\r\n")
    text = "no: 10\ncafe\u0301: {file: a.txt}\nt:\n  text: Hi {x}\n  slots: {x: 2}\n"
    Path("notes/schema.YML").write_text(text, "utf-8-sig", newline="\r\n")
    python = Schema({"no": "10", "café": "One.\nTwo.", "t": {"text": "Hi {x}", "slots": {"x": 2}}})
    lm = model_with()
    one, other = (
        lm.modules(schema).prompt("?", ["no", "café", "t"], {"x": "a"})
        for schema in (Schema.load("notes/schema.YML"), python)
    )
    assert torch.equal(one.input_ids, other.input_ids)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must map each module's name"),
        ("a: x\nb:\n", "line 2: 'b' has no text"),
        ("a: x\na: y", "line 2: .*listed twice"),
        ("a: x\nu: {one_of: {a: y}}", "line 2: 'a' is listed twice"),
        ("a: {txt: x}", "needs text or file.* It has: txt"),
        ("a: {file: gone.txt}", "gone.txt, which is not a file"),
        ("a: {text: x, slots: {n: 2}}", "no {n} in its text"),
        ("a: {text: '{n}', slots: {n: many}}", "number of tokens"),
        ("a: !include notes.txt", "line 1: .*the tag !include"),
        ("a: x\nb: Order #5 is late", "line 2: 'b' ends at a #"),
        ("a: [x, y]", "is a list"),
        ('a: "\\U99999999"', "escape that is no character"),
        ("u: {one_of: [a, b]}", "is a union"),
        ("'a,b': x", "without a comma"),
    ],
)
def test_a_bad_schema_names_its_line_and_cause(text, message):
    Path("schema.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        Schema.load("schema.yaml")


@pytest.mark.slow
def test_the_commands_warm_a_schema_and_answer_from_it():
    assert CliRunner().invoke(main, ["warm", "--schema", GUIDES]).exit_code == 0
    arguments = ["--use", "system, oslo,traveller", "--slot", "name=Mira", "--slot", "days=3", "--json"]
    command = ["generate", "--schema", GUIDES, *arguments, "--max-new-tokens", "3", "Hi"]
    quick, usual = (
        json.loads(CliRunner().invoke(main, command + more).stdout) for more in (["--recompute=0"], [])
    )
    assert quick["text"] and quick["cached_tokens"] > 60 and quick["computed_tokens"] < 20
    assert usual["computed_tokens"] > quick["computed_tokens"] + 15


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--schema", GUIDES, "--use", "paris"], "no module 'paris'"),
        (["--schema", GUIDES], "--use system"),
        (["--schema", GUIDES, "--use", "oslo", "--slot", "x"], "NAME=VALUE"),
        (["--schema", GUIDES, "--use", "oslo", "--system", "x"], "one of its modules"),
        (["--use", "oslo"], "need a --schema"),
    ],
)
def test_a_mistake_on_the_command_line_gets_one_line(arguments, message):
    done = CliRunner().invoke(main, ["generate", *arguments, "Hi"])
    assert done.exit_code and message in done.stderr and len(done.stderr.splitlines()) == 1
