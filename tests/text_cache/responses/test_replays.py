"""Which answers are replayed, and for which requests."""

import asyncio
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import anthropic
import openai
import pytest

from tests.support.providers import chat_answer
from tests.support.questions import asking
from tests.support.sdks import (
    HELLO,
    LONG,
    REQUESTS,
    ask,
    ask_async,
    both_ways,
    client_of,
    marked,
    offline_openai,
    resource,
)
from text_cache import ResponseCache

JSON_MODE = {"response_format": {"type": "json_object"}}
WITH_SYSTEM = [{"role": "system", "content": LONG}, *HELLO]
either_form = pytest.mark.parametrize("stream", [False, True], ids=["body", "stream"])


def completion(content, reason="stop", **message):
    return {"choices": [{"message": {"content": content, **message}, "finish_reason": reason}]}


def message(reason, *blocks):
    return {"stop_reason": reason, "content": list(blocks)}


def response(status, reason=None, text="Os"):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    return {
        "object": "response",
        "status": status,
        "incomplete_details": {"reason": reason},
        "output": output,
    }


TEXT = {"type": "text", "text": "Os"}


@pytest.mark.parametrize(
    ("fields", "answer", "flaw"),
    [
        ({}, completion(""), "empty"),
        ({}, completion(" \n"), "empty"),
        ({}, completion(None, "length", reasoning_content="Hm"), "empty"),
        ({}, message("end_turn"), "empty"),
        ({}, message("max_tokens", {"type": "thinking", "thinking": "Hm"}), "empty"),
        ({}, response("completed", text=""), "empty"),
        ({}, completion("Os", "content_filter"), "filtered"),
        ({}, completion(None, refusal="No."), "filtered"),
        ({}, message("refusal", TEXT), "filtered"),
        ({}, response("incomplete", "content_filter"), "filtered"),
        ({}, {"choices": []}, "failed"),
        ({}, {"error": {"message": "Overloaded"}}, "failed"),
        ({}, message("server_timeout", TEXT), "failed"),
        ({}, message("schema_enforcement_failed", TEXT), "failed"),
        ({}, response("failed"), "failed"),
        (JSON_MODE, completion('{"city": "Os', "length"), "cut off"),
        ({"tools": [{"name": "look"}]}, message("max_tokens", TEXT), "cut off"),
        (
            {"text": {"format": {"type": "json_schema"}}},
            response("incomplete", "max_output_tokens"),
            "cut off",
        ),
        ({}, completion("Os", "length"), None),
        ({"response_format": {"type": "text"}}, completion("Os", "length"), None),
        (JSON_MODE, completion("{}"), None),
        ({}, completion(None, "tool_calls", tool_calls=[{"id": "call"}]), None),
        ({}, {"choices": ["a", "b"]}, None),
    ],
)
def test_only_a_usable_answer_is_stored(fields, answer, flaw):
    responses, request = ResponseCache("memory://"), asking("Where?") | fields
    assert responses.get_or_call(request, lambda _: answer) == answer
    assert bool(responses.get(request)) == (flaw is None)
    refusals = [name for name in responses.cache.stats.counters if name.startswith("not stored")]
    assert refusals == ([f"not stored: {flaw}"] if flaw else [])


@pytest.mark.slow
@either_form
@pytest.mark.parametrize(
    ("api", "good", "bad"),
    [
        ("chat", '"tool_calls"}', '"length"}'),
        ("chat", '"tool_calls"}', '"content_filter"}'),
        ("messages", '"stop_reason": "tool_use"', '"stop_reason": "server_timeout"'),
        ("messages", '"stop_reason": "tool_use"', '"stop_reason": "max_tokens"'),
        ("responses", '"status": "completed", "output"', '"status": "incomplete", "output"'),
    ],
)
def test_a_retry_after_an_unusable_answer_reaches_the_provider(server, responses, api, good, bad, stream):
    client = responses.wrap(client_of(server, api))
    server.edit = lambda text: text.replace(good, bad)
    ask(client, api, stream=stream)
    server.edit = str
    assert ask(client, api, stream=stream) == ask(client, api, stream=stream)
    assert len(server.requests) == 2


@either_form
def test_store_if_decides(server, stream):
    responses = ResponseCache(store_if=lambda request, answer: request.get("temperature") == 0)
    client = responses.wrap(client_of(server, "chat"))
    for temperature in (1, 1, 0, 0):
        ask(client, "chat", temperature=temperature, stream=stream)
    assert [request["temperature"] for request in server.requests] == [1, 1, 0]


def test_a_failing_store_if_loses_no_answer(responses):
    with pytest.warns(UserWarning, match="store_if raised KeyError"):
        assert responses.get_or_call({}, lambda _: "Paid", store_if=lambda asked, _: asked["x"]) == "Paid"
    assert responses.get({}) is None


@pytest.mark.parametrize(
    ("stored", "asked", "is_equal"),
    [
        ({"temperature": 0}, {"temperature": 0.0}, True),
        ({"logit_bias": {"1": 5}}, {"logit_bias": {1: 5.0}}, True),
        ({}, {"stream": False, "n": 1, "seed": None}, True),
        ({"stop": "."}, {"stop": ["."]}, True),
        ({}, {"temperature": 1}, False),
        ({"logprobs": 1}, {"logprobs": True}, False),
        ({"tools": [{"default": 1}]}, {"tools": [{"default": 1.0}]}, False),
        ({}, {"prompt_cache_options": {"prewarm": True}}, False),
    ],
)
def test_spellings_of_a_request(responses, stored, asked, is_equal):
    responses.put(asking("Where?") | stored, "Here.")
    assert bool(responses.get(asking("Where?") | asked)) == is_equal


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_stream_left_at_its_finish_reason_is_stored_whole(server, responses, api, is_async):
    options = {"stream": True} | ({"stream_options": {"include_usage": True}} if api == "chat" else {})
    whole = ask(client_of(server, api), api, **options)
    server.requests.clear()
    server.delay = 0.05
    create = resource(responses.wrap(client_of(server, api, is_async)), api).create

    def goes_on(event):
        return not event.choices[0].finish_reason if api == "chat" else event.type != "message_delta"

    async def read():
        async with await create(**REQUESTS[api], **options) as stream:
            async for event in stream:
                if not goes_on(event):
                    return

    if is_async:
        asyncio.run(read())
    else:
        with create(**REQUESTS[api], **options) as stream:
            assert len(list(takewhile(goes_on, stream))) < len(whole)
    assert ask(responses.wrap(client_of(server, api)), api, **options) == whole
    assert len(server.requests) == 1


@pytest.mark.slow
@either_form
def test_equal_calls_fail_together(server, responses, stream):
    server.refuses, server.delay = lambda *_: 503, 1
    client = responses.wrap(client_of(server, "chat", is_async=True))

    async def twenty():
        calls = [ask_async(client, "chat", stream=stream) for _ in range(20)]
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [error.status_code for error in asyncio.run(twenty())] == [503] * 20
    assert len(server.requests) == 1


def test_one_keys_refusal_is_not_anothers(server, responses):
    server.refuses = lambda _, headers: 401 if "wrong" in headers["authorization"] else None
    server.delay = 0.3
    wrong, right = (responses.wrap(client_of(server, "chat", api_key=key)) for key in ("wrong", "right"))
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(ask, wrong, "chat")
        server.was_asked.wait()
        assert ask(right, "chat").choices
    assert isinstance(refused.exception(), openai.AuthenticationError)


def test_async_calls_make_one_call_and_survive_its_callers_cancellation(responses):
    calls = []

    async def call(request):
        calls.append(request)
        await asyncio.sleep(60 if len(calls) == 1 else 0.01)
        return f"Answer {len(calls)}"

    async def main():
        first, *others = [asyncio.create_task(responses.aget_or_call({"a": 1}, call)) for _ in range(9)]
        while not calls:
            await asyncio.sleep(0.001)
        first.cancel()
        return await asyncio.gather(*others)

    assert asyncio.run(main()) == ["Answer 2"] * 8


def test_each_sample_has_its_own_answer(server, responses):
    answers = iter("abc")
    got = [responses.get_or_call({}, lambda _: next(answers), sample=n) for n in (0, 1, 2, 1, 0)]
    assert got == list("abcba")
    client = responses.wrap(client_of(server, "chat"))
    first, second, again = (ask(client, "chat", extra_headers={"x-cache-sample": n}) for n in "121")
    assert first == again != second and "x-cache-sample" not in server.headers[0]
    with pytest.raises(openai.BadRequestError, match="whole number"):
        ask(client, "chat", extra_headers={"x-cache-sample": "first"})


def test_a_lifetime_for_one_request(server, responses, advance):
    client = responses.wrap(client_of(server, "chat"))
    responses.put({"short": 1}, "a", ttl=10)
    responses.put({"usual": 1}, "b")
    ask(client, "chat", extra_headers={"Cache-Control": "max-age=10"})
    ask(client, "chat")
    advance(11)
    ask(client, "chat")
    assert len(server.requests) == 2
    assert responses.get({"short": 1}) is None and responses.get({"usual": 1})
    assert responses.get_or_call({"usual": 1}, lambda _: "newer", ttl=10) == "newer"


def test_a_ttl_of_0_is_no_limit_but_max_age_0_asks_again(server, advance):
    endless, brief = ResponseCache("memory://", ttl=0), ResponseCache("memory://", ttl=10)
    client = endless.wrap(client_of(server, "chat"))
    ask(client, "chat")
    brief.put({"kept": 1}, "a", ttl=0)
    brief.put({"usual": 1}, "b")
    advance(10**8)
    assert brief.get_or_call({"kept": 1}, lambda _: "newer", ttl=0) == "a"
    assert brief.get({"usual": 1}) is None and brief.list()[0].expires_at is None
    ask(client, "chat")
    assert len(server.requests) == 1
    ask(client, "chat", extra_headers={"Cache-Control": "max-age=0"})
    assert len(server.requests) == 2


@pytest.mark.parametrize("ttl", [-1, False, float("nan"), "1d"])
def test_a_ttl_that_is_no_length_of_time_is_refused(ttl):
    with pytest.raises(ValueError, match="0 for no limit"):
        ResponseCache("memory://", ttl=ttl)


@pytest.mark.parametrize(
    ("api", "fields"), [("chat", {"prompt_cache_options": {"prewarm": True}}), ("messages", {"thread": "t"})]
)
def test_requests_that_work_on_the_providers_state_always_reach_it(server, responses, api, fields):
    client = responses.wrap(client_of(server, api))
    real = ask(client, api)
    for _ in range(2):
        ask(client, api, extra_body=fields)
    assert ask(client, api) == real and len(server.requests) == 3


def test_openais_fields_go_only_to_openai(server, responses):
    ask(responses.wrap(client_of(server, "chat")), "chat", messages=WITH_SYSTEM)
    assert marked(server.requests[0]) == [] and "prompt_cache_key" not in server.requests[0]
    sent = []
    client = offline_openai(lambda body: sent.append(body) or chat_answer(body, "Hi", 9, 0, 0)[0])
    ask(responses.wrap(client), "chat", messages=WITH_SYSTEM)
    assert marked(sent[0]) == [("system", None)]


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_request_refused_for_our_breakpoints_is_sent_without_them(server, responses, api):
    server.refuses = lambda request, _: 400 if marked(request) else None
    client = responses.wrap(client_of(server, api), breakpoints=True)
    for limit in (8, 9):
        ask(client, api, messages=WITH_SYSTEM, max_tokens=limit)
    assert [bool(marked(request)) for request in server.requests] == [True, False, False]


def test_blocks_that_take_no_marker_get_none(server, responses):
    blocks = [TEXT, {"type": "fallback"}, {"type": "mcp_tool_listing"}]
    turns = [*HELLO, {"role": "assistant", "content": blocks}, *HELLO]
    ask(responses.wrap(client_of(server, "messages")), "messages", messages=turns)
    sent = server.requests[0]["messages"][1]["content"]
    assert ["cache_control" in block for block in sent] == [True, False, False]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (anthropic.AnthropicBedrock, {"aws_region": "us-east-1", "api_key": "k"}),
        (anthropic.AnthropicVertex, {"region": "us-east5", "project_id": "p", "access_token": "k"}),
    ],
)
def test_bedrock_and_vertex_are_cached_for_each_model(server, responses, kind, options):
    if options.keys() - inspect.signature(kind).parameters.keys():
        pytest.skip("This SDK reaches Bedrock only with AWS's own package.")
    client = responses.wrap(kind(base_url=server.url, max_retries=0, **options))
    first, again, other = (ask(client, "messages", model=model) for model in ("a", "a", "b"))
    assert first == again != other and len(server.requests) == 2
    assert sorted(entry.model for entry in responses.list()) == ["a", "b"]


def test_a_client_built_on_an_sdks_is_refused_with_the_remedy(server, responses):
    class Instructor:
        def __getattr__(self, name):
            return getattr(sdk, name)

    sdk = client_of(server, "chat")
    with pytest.raises(TypeError, match="Wrap that client first"):
        responses.wrap(Instructor())


@pytest.mark.slow
@both_ways
def test_a_batch_of_embeddings_sends_only_its_new_inputs(server, responses, is_async):
    def embed(client, given, **options):
        answer = client.embeddings.create(model="e", input=given, **options)
        return asyncio.run(answer) if asyncio.iscoroutine(answer) else answer

    batches = [["a", "bb"], ["ccc", "a", "ccc", "bb"], "bb", [[1, 2], [3]], [3], ["bb", "a"]]
    plain = [embed(client_of(server, "chat"), batch) for batch in batches]
    server.requests.clear()
    client = responses.wrap(client_of(server, "chat", is_async))
    assert [embed(client, batch) for batch in batches] == plain
    embed(client, "a", dimensions=2)
    assert [request["input"] for request in server.requests] == [["a", "bb"], ["ccc"], [[1, 2], [3]], "a"]


def test_embeddings_that_dont_match_their_inputs_are_not_stored(server, responses):
    server.edit = lambda text: json.dumps(json.loads(text) | {"data": json.loads(text)["data"][:1]})
    responses.wrap(client_of(server, "chat")).embeddings.create(model="e", input=["a", "b"])
    assert responses.list() == []


def test_a_batch_is_sent_whole_if_the_answer_to_its_part_cant_be_read(server, responses):
    server.edit = lambda text: json.dumps(json.loads(text)["data"])
    answer = responses.http_client().post(
        f"{server.url}/embeddings", json={"model": "e", "input": ["a", "a"]}
    )
    assert [item["index"] for item in answer.json()] == [0, 1]


def test_a_running_stream_doesnt_show_its_user_to_another(server, responses):
    client = responses.wrap(client_of(server, "responses"))
    with client.responses.create(**REQUESTS["responses"], user="alice", stream=True):
        assert "alice" not in repr(ask(client, "responses", user="bob", stream=True))
