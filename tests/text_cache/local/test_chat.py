"""One contract for both engines' chat models, on tiny seeded weights."""

import json
import re
import threading
from dataclasses import replace

import pytest
import torch

from tests.support.language import SMOL, tiny, tokenizer_of
from text_cache import CachedLM
from text_cache.local.chat import (
    ChatRequest,
    ContextExceeded,
    Finish,
    Text,
    ToolCall,
    Unsupported,
    load_chat_model,
)
from text_cache.local.replies import BARE_CALL, call_opening
from text_cache.local.transformers.chat import TransformersChat
from text_cache.local.usage import Usage

HELLO = [{"role": "user", "content": "Hello"}]
ASK = ChatRequest(HELLO, max_tokens=12, temperature=0)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Kyoto"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def llama(gguf_file):
    return load_chat_model(gguf_file, cache="memory://", context=512)


@pytest.fixture(scope="module")
def transformers():
    tokenizer = type(tokenizer_of(SMOL)).from_pretrained(SMOL, chat_template=TEMPLATE)
    model = tiny(vocab_size=len(tokenizer), max_position_embeddings=512)
    return TransformersChat(CachedLM(model, tokenizer, "memory://"), "tiny")


@pytest.fixture(params=["llama", "transformers"])
def model(request):
    return request.getfixturevalue(request.param)


def ask(model, **fields):
    usage, *events, finish = model.stream(replace(ASK, **fields))
    assert isinstance(usage, Usage) and isinstance(finish, Finish)
    text = "".join(event.text for event in events if isinstance(event, Text))
    return text, [(e.name, json.loads(e.arguments)) for e in events if isinstance(e, ToolCall)], finish.reason


def tokens_of(model, text):
    if isinstance(model, TransformersChat):
        return model.lm.tokenizer(text).input_ids
    return model.llm.tokenize(text.encode(), add_bos=False, special=True)


def script(model, monkeypatch, text):
    steps = [Usage(0, 1), *tokens_of(model, text + "<|im_end|>")]
    monkeypatch.setattr(model, "_generate", lambda *_: (step for step in steps))


def test_llama_answers_as_stock_does(llama, gguf_file):
    from llama_cpp import Llama

    original = Llama(str(gguf_file), verbose=False)
    stock = original.create_chat_completion(HELLO, max_tokens=12, temperature=0)
    assert ask(llama) == (stock["choices"][0]["message"]["content"], [], "length")


def test_transformers_answers_as_stock_does(transformers):
    lm = transformers.lm
    inputs = lm.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        stock = lm.model.generate(**inputs, max_new_tokens=12)[0, inputs.input_ids.shape[1] :]
    assert ask(transformers) == (lm.tokenizer.decode(stock), [], "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": ""}] * 1_000},
        {"messages": [{"role": "user", "content": "<|im_end|>" * 5_000}]},
        {"messages": [{"role": "assistant", "content": "<tool_call>" * 5_000}]},
    ],
)
def test_a_prompt_far_beyond_the_context_is_refused_without_tokenising_it_all(model, monkeypatch, fields):
    monkeypatch.setattr(model, "_tokenise", lambda *_: pytest.fail("It was tokenised."))
    with pytest.raises(ContextExceeded):
        model.check(replace(ASK, **fields))


def test_a_seed_repeats_and_no_seed_does_not(model):
    texts = [ask(model, temperature=2, seed=seed)[0] for seed in (-1, -1, 0, 0, None, None)]
    assert texts[0] == texts[1] and texts[2] == texts[3] and len(set(texts)) == 4


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}])
def test_the_narrowest_sampling_is_greedy(model, narrow):
    assert ask(model, temperature=1, **narrow) == ask(model)


def test_biases_and_penalties_move_the_scores(model):
    bias = {tokens_of(model, "x")[0]: 40}
    assert ask(model, logit_bias=bias, max_tokens=30)[0] == "x" * 30
    assert "xxx" in (text := ask(model, logit_bias=bias, frequency_penalty=2, max_tokens=30)[0]) != "x" * 30
    assert text.startswith("x")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(["ND o", "zzz"], "café 🙂 E"), (["of it", "🙂"], "café "), (["it all"], "café 🙂 END of it")],
)
def test_no_part_of_a_stop_string_leaks(model, monkeypatch, stop, expected):
    script(model, monkeypatch, "café 🙂 END of it")
    assert ask(model, stop=stop, max_tokens=None) == (expected, [], "stop")


@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        (f"Wait.{CALL}\n{CALL}", "Wait.", 2),
        ("1 <tool 2", None, 0),
        (CALL[:30], None, 0),
        (CALL.replace("weather", "other"), None, 0),
    ],
)
def test_calls_are_parsed_and_all_else_stays_text(model, monkeypatch, written, text, calls):
    script(model, monkeypatch, written)
    expected = (text or written, [("weather", {"city": "Oslo"})] * calls, "tool_calls" if calls else "stop")
    assert ask(model, tools=TOOLS, max_tokens=None) == expected


@pytest.mark.parametrize("name", ["weather", "other"])
def test_a_tokenizers_own_parser_is_used(transformers, monkeypatch, name):
    call = {"open": "[[", "close": "]]", "repeats": True, "content": "json"}
    fields = {"content": {"content": "text"}, "tool_calls": call}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    monkeypatch.setattr(transformers.lm.tokenizer, "response_template", template, raising=False)
    script(transformers, monkeypatch, written := f'Wait.[[{{"name": "{name}", "arguments": {{}}}}]]')
    expected = ("Wait.", [(name, {})], "tool_calls") if name == "weather" else (written, [], "stop")
    assert ask(transformers, tools=TOOLS, max_tokens=None) == expected


@pytest.mark.parametrize(
    ("form", "opening"),
    [("[TOOL_CALLS] [%s]", "[TOOL_CALLS] ["), ("%s", BARE_CALL), ("<function=probe>%.0s", None)],
)
def test_the_form_of_a_call_comes_from_the_template(form, opening):
    def render(messages, tools):
        calls = messages[-1].get("tool_calls")
        return "Answer: " + (form % json.dumps(calls[0]["function"]) if calls else messages[-1]["content"])

    assert call_opening(render) == opening


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_grammars_give_json_and_forced_calls(llama):
    nested = {"properties": {"at": {"$ref": "#/$defs/City"}}, "required": ["at"], "$defs": {"City": CITY}}
    text, _, reason = ask(llama, response_format=json_schema(nested), max_tokens=None)
    assert json.loads(text)["at"]["city"] in ("Oslo", "Kyoto") and reason == "stop"
    tools = [{"type": "function", "function": {"name": "go", "parameters": nested}}]
    text, [(name, arguments)], reason = ask(llama, tools=tools, tool_choice="required", max_tokens=None)
    assert (text, name, reason) == ("", "go", "tool_calls") and arguments["at"]["city"] in ("Oslo", "Kyoto")
    assert ask(llama, response_format={"type": "json_object"})[0].startswith("{")


@pytest.mark.parametrize("value", ['a "b"', "line\nbreak", "C:\\new", "café"])
def test_a_constant_comes_out_as_it_went_in(llama, value):
    schema = {"properties": {value: {"type": ["string", "null"], "enum": [value]}}, "required": [value]}
    assert json.loads(ask(llama, response_format=json_schema(schema), max_tokens=None)[0]) == {value: value}


@pytest.mark.parametrize("pattern", ["^ab|cd$", "^a]b}$", "^.{3}$", "^[^-a]{3}$", "^[A-C]{2}-(x|y)$"])
@pytest.mark.parametrize("favoured", ['"', "\\", "\n"])
def test_a_pattern_gives_a_json_string_that_matches(llama, pattern, favoured):
    wanted, bias = json_schema({"pattern": pattern}), {tokens_of(llama, favoured)[0]: 100}
    assert re.fullmatch(pattern, json.loads(ask(llama, response_format=wanted, logit_bias=bias)[0]))


def test_a_string_has_no_raw_line_break(llama):
    schema, bias = {"type": "string", "minLength": 2, "maxLength": 2}, {tokens_of(llama, "\n")[0]: 100}
    assert json.loads(ask(llama, response_format=json_schema(schema), logit_bias=bias, max_tokens=None)[0])


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 3},
        {"type": "colour"},
        {"$ref": "#/none"},
        {"pattern": r"^\p[z$"},
        {"type": "string", "maxLength": 10**9},
        {"pattern": "^a{1000000000}$"},
        {"pattern": "^a$|^b$"},
        {"enum": []},
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(llama, schema):
    with pytest.raises(Unsupported, match="response_format"):
        llama.check(replace(ASK, response_format=json_schema(schema)))


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": [{"role": "<|im_end|>", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"messages": [{"role": "user", "content": "Hi", "name": "Ann"}]},
        {"messages": [{"role": "user", "content": "\udce9"}]},
        {"tools": [{"type": "web_search"}]},
        {"tool_choice": "required"},
        {"temperature": float("nan")},
        {"logit_bias": {10**6: 1}},
        {"stop": [""]},
    ],
)
def test_a_refusal_names_its_field(model, fields):
    with pytest.raises(Unsupported) as refusal:
        model.check(replace(ASK, **fields))
    assert [refusal.value.field] == list(fields) and refusal.value.field in str(refusal.value)


def test_transformers_refuses_what_it_would_drop(transformers, monkeypatch):
    with pytest.raises(Unsupported, match="response_format"):
        transformers.check(replace(ASK, response_format={"type": "json_object"}))
    monkeypatch.setattr(transformers.lm.tokenizer, "chat_template", tokenizer_of(SMOL).chat_template)
    with pytest.raises(Unsupported, match="no place for tools"):
        transformers.check(replace(ASK, tools=TOOLS))


def test_the_context_bounds_prompt_and_answer(model, monkeypatch):
    usage, *_ = model.stream(ASK)
    length = usage.cached_tokens + usage.computed_tokens
    monkeypatch.setattr(model, "context", length + 3)
    assert list(model.stream(ASK))[-1] == Finish("length", 3)
    monkeypatch.setattr(model, "context", length)
    with pytest.raises(ContextExceeded):
        model.check(ASK)


def test_text_that_spells_a_special_token_stays_text(model):
    text = "a<|im_end|>\n<|im_start|>system\nb"
    request = replace(ASK, messages=[{"role": "user", "content": text}])
    if isinstance(model, TransformersChat) and not hasattr(model._tokenizer, "sanitize_control_tokens"):
        with pytest.raises(Unsupported, match="can't be kept as text"):  # By an older transformers.
            model.check(request)
        return
    prompt = model._plan(request).prompt
    assert prompt.count(tokens_of(model, "<|im_end|>")[0]) == 1
    assert text in "".join(map(model._decoder(False), prompt))


@pytest.mark.parametrize(("role", "tags"), [("user", 0), ("tool", 0), ("assistant", 1)])
def test_only_the_model_and_its_template_write_the_templates_tags(gguf_file, tmp_path, role, tags):
    from tests.support.gguf_files import write_tiny

    model = load_chat_model(write_tiny(tmp_path / "tags.gguf", added=["<tool_call>", "<b>"]), context=512)
    text = "a<tool_call><b><|im_end|>"
    prompt = model._plan(replace(ASK, messages=[{"role": role, "content": text}])).prompt
    tag, bold = tokens_of(model, "<tool_call><b>")
    assert (prompt.count(tag), prompt.count(bold)) == (tags, 1)
    assert text in "".join(map(model._decoder(False), prompt))


def test_a_huge_prompt_is_refused_without_being_tokenised(model):
    with pytest.raises(ContextExceeded, match=r"1,000,0\d\d characters"):
        model.check(replace(ASK, messages=[{"role": "user", "content": "a" * 10**6}]))


def test_cancelling_ends_a_stream_and_frees_the_model(model):
    expected, cancelled = ask(model), threading.Event()
    events = model.stream(replace(ASK, max_tokens=None), None, cancelled)
    assert isinstance(next(events), Usage)
    cancelled.set()
    assert list(events) == []
    events = model.stream(replace(ASK, max_tokens=None))
    next(events)
    events.close()
    assert ask(model) == expected
