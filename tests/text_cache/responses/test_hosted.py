"""The real SDKs, wrapped, against a server on loopback."""

import asyncio
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import anthropic
import openai
import pytest

from tests.support.providers import provider, run_agent
from tests.support.sdks import (
    HELLO,
    LONG,
    REQUESTS,
    SCHEMA,
    SECRET,
    ask,
    ask_async,
    both_ways,
    client_of,
    every_api,
    marked,
    resource,
)
from text_cache import Prices, ResponseCache, first_difference


@pytest.mark.slow
@every_api
@both_ways
@pytest.mark.parametrize("stream", [False, True])
def test_a_replay_is_what_the_plain_sdk_gives(server, responses, api, is_async, stream):
    plain = ask(client_of(server, api, is_async), api, stream=stream)
    server.requests.clear()
    for cache in (responses, ResponseCache()):
        client = cache.wrap(client_of(server, api, is_async))
        assert ask(client.with_options(timeout=9), api, stream=stream) == plain
        assert type(client) is type(client_of(server, api, is_async))
    assert len(server.requests) == 1
    assert not any(SECRET.encode() in file.read_bytes() for file in Path("default-cache").rglob("*.*"))


@pytest.mark.slow
@every_api
def test_the_sdks_stream_helpers_work_on_replays(server, responses, api):
    finals = []
    for _ in range(2):
        with resource(responses.wrap(client_of(server, api)), api).stream(
            **(REQUESTS[api] | {"tools": anthropic.omit if api == "messages" else openai.omit})
        ) as stream:
            final = {
                "chat": "get_final_completion",
                "responses": "get_final_response",
                "messages": "get_final_message",
            }
            finals.append(getattr(stream, final[api])())
    assert finals[0] == finals[1] and "Answer 1 \u2713" in repr(finals[1]) and len(server.requests) == 1


@pytest.mark.slow
@every_api
@both_ways
@pytest.mark.parametrize(
    ("fault", "stream"),
    [("status", False), ("error", False), ("status", True), ("error", True), ("cut", True)],
)
def test_errors_and_broken_streams_are_not_stored(server, responses, api, is_async, fault, stream):
    server.fault = fault
    with suppress(openai.APIError, anthropic.APIError):
        ask(responses.wrap(client_of(server, api, is_async)), api, stream=stream)
    assert len(server.requests) == 1 and responses.cache.keys() == []


@pytest.mark.slow
@every_api
def test_a_stream_is_live_and_not_stored_if_its_reader_leaves(server, responses, api):
    server.delay = 0.3
    client = responses.wrap(client_of(server, api))
    with resource(client, api).create(**REQUESTS[api], stream=True) as stream:
        next(stream)
    assert responses.cache.keys() == []
    server.delay = 0
    assert "wer 2" in repr(ask(client, api, stream=True))


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_concurrent_equal_requests_make_one_call(server, responses, stream):
    server.delay = 0.2
    client = responses.wrap(client_of(server, "chat"))
    with ThreadPoolExecutor(6) as pool:  # No stream is read until all are open.
        answers = list(
            pool.map(lambda _: client.chat.completions.create(**REQUESTS["chat"], stream=stream), range(6))
        )
    assert len({repr(list(answer)) for answer in reversed(answers)}) == 1

    async def together():
        client = responses.wrap(client_of(server, "messages", is_async=True))
        tasks = [asyncio.create_task(ask_async(client, "messages", stream=stream)) for _ in range(6)]
        if stream:
            while responses.cache.stats.hits < 10:  # Until all have joined the first one's stream.
                await asyncio.sleep(0.01)
            tasks.pop(0).cancel()
        return await asyncio.gather(*tasks)

    assert len(set(map(repr, asyncio.run(together())))) == 1 and len(server.requests) == 2


def test_bypass_refresh_salt_headers_and_state(server, responses):
    hits = []
    client = responses.wrap(client_of(server, "responses"), on_hit=hits.append)

    def number(client=client, **options):
        return int(ask(client, "responses", **options).output_text.split()[1])

    assert [number(), number(extra_headers={"Cache-Control": "no-store"}), number()] == [1, 2, 1]
    assert [number(extra_headers={"Cache-Control": "no-cache"}), number(metadata={"any": "thing"})] == [3, 3]
    assert [number(responses.wrap(client, salt="a")), number(extra_headers={"OpenAI-Beta": "x"})] == [4, 5]
    assert [number(extra_body={"new": 1}), number(conversation="c"), number(conversation="c")] == [6, 7, 8]
    responses.report(hits[-1])
    assert number() == 9


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_cache_is_copied_while_its_wrapped_client_streams(server, responses, copied):
    client = responses.wrap(client_of(server, "chat"), on_hit=lambda hit: None)
    answer = ask(client, "chat")
    with client.chat.completions.create(**REQUESTS["chat"], stream=True):
        other = copied(responses)
    assert ask(other.wrap(client_of(server, "chat")), "chat") == answer and len(server.requests) == 2


def test_a_client_with_its_own_httpx_client(server, responses):
    import httpx

    sent = []
    own = httpx.Client(event_hooks={"request": [sent.append]})
    client = responses.wrap(client_of(server, "chat", http_client=own))
    assert ask(client, "chat", stream=True) == ask(client, "chat", stream=True) and len(sent) == 1
    client.close()
    assert own.is_closed
    with pytest.raises(TypeError, match="openai or anthropic"):
        responses.wrap(object())


@pytest.mark.slow
def test_an_agent_is_billed_a_quarter_and_the_report_agrees_with_the_bill():
    units = []
    for breakpoints in (False, True):
        responses = ResponseCache("memory://")
        with provider() as server:
            run_agent(responses.wrap(client_of(server, "messages"), breakpoints=breakpoints))
        units.append(server.units)
        assert responses.provider_usage().cost == pytest.approx(server.units)
    assert responses.provider_usage().share == pytest.approx(1 - units[1] / units[0])
    assert units[1] <= 0.25 * units[0]
    assert responses.provider_usage(Prices(3, 0, 0)).cost == 3 * responses.provider_usage().uncached


@pytest.mark.slow
def test_anthropics_markers_respect_the_callers_and_the_rules(server, responses):
    def text(words, **marker):
        return {
            "type": "text",
            "text": words,
            **({"cache_control": {"type": "ephemeral", **marker}} if marker else {}),
        }

    def sent(**options):
        untouched = copy.deepcopy(options)
        ask(responses.wrap(client_of(server, "messages")), "messages", **options)
        assert options == untouched
        return marked(server.requests[-1])

    thought = {
        "role": "assistant",
        "content": [text("So"), {"type": "thinking", "thinking": "…", "signature": "s"}],
    }
    history = [*HELLO, thought, {"role": "user", "content": [text("More", ttl="1h"), text("Now")]}]
    assert sent(system="Be brief", tools=[]) == [("system", None)]
    assert sent(system="Be brief", messages=history) == [
        ("system", "1h"),
        ("user", "1h"),
        ("user", "1h"),
        ("user", None),
    ]
    assert sent(messages=history[:2], tools=[]) == []
    assert sent(messages=history[:2]) == [("tools", None), ("assistant", None)]
    assert (
        len(sent(system=[text(f"{n}", ttl="5m") for n in range(3)], cache_control={"type": "ephemeral"})) == 3
    )
    with pytest.raises(anthropic.BadRequestError, match="maximum of 4"):
        sent(system=[text(f"{n}", ttl="5m") for n in range(5)])


def test_worked_examples_are_read_when_only_the_question_changes(server, responses):
    client = responses.wrap(client_of(server, "messages"))
    for question in "abcde":
        turns = [*HELLO, {"role": "assistant", "content": LONG}, {"role": "user", "content": question}]
        ask(client, "messages", messages=turns, tools=[])
    assert responses.provider_usage().share > 0.6


@both_ways
def test_a_caller_waits_for_an_equal_request_no_longer_than_its_timeout(server, responses, is_async):
    server.may_answer.clear()
    client = responses.wrap(client_of(server, "chat", is_async))

    async def call(timeout):
        if is_async:
            return await ask_async(client, "chat", timeout=timeout)
        return await asyncio.to_thread(ask, client, "chat", timeout=timeout)

    async def both():
        first = asyncio.create_task(call(9))
        await asyncio.to_thread(server.was_asked.wait, 9)
        with pytest.raises(openai.APITimeoutError):
            await call(0.05)
        server.may_answer.set()
        return await first

    assert asyncio.run(both()).choices and len(server.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_what_the_provider_repeats_of_a_caller_is_not_stored(server, responses, stream):
    tools = [{"type": "mcp", "server_label": "shop", "headers": {"Authorization": SECRET}}]
    client = responses.wrap(client_of(server, "responses"))
    options = {
        "tools": tools,
        "stream": stream,
        "store": False,
        "extra_headers": {"x-cache-replayable": "true"},
    }
    first, second = (ask(client, "responses", user=user, **options) for user in ("alice", "bob"))
    assert SECRET in repr(first) and "alice" in repr(first) and len(server.requests) == 1
    assert "shop" in repr(second) and "alice" not in repr(second)
    assert not any(SECRET.encode() in file.read_bytes() for file in Path("default-cache").rglob("*.*"))


def test_a_turn_of_over_20_blocks_still_reads_the_previous_one(server, responses):
    client, first = responses.wrap(client_of(server, "messages")), [{"role": "user", "content": LONG}]
    ask(client, "messages", messages=first)
    many = {"role": "user", "content": [{"type": "text", "text": str(n)} for n in range(30)]}
    usage = ask(client, "messages", messages=[*first, {"role": "assistant", "content": "Yes"}, many]).usage
    assert usage.cache_read_input_tokens > len(LONG) // 4


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("api", "field"), [("chat", "messages"), ("responses", "input")])
def test_openai_gets_a_breakpoint_on_the_system_prompt_from_5_6_on(server, responses, api, field, stream):
    client = responses.wrap(client_of(server, api), breakpoints=True)
    options = {"stream": stream} | (
        {"stream_options": {"include_usage": True}} if stream and api == "chat" else {}
    )
    for model in ("gpt-5.6-sol", "gpt-4o"):
        for question in ("One", "Two"):
            turns = [{"role": "system", "content": LONG}, {"role": "user", "content": question}]
            ask(client, api, model=model, **{field: turns}, **options)
    new, again, old, _ = server.requests
    assert marked(new) == [("system", None)] and new["prompt_cache_key"] == again["prompt_cache_key"]
    assert marked(old) == [] and "prompt_cache_key" not in old
    usage = responses.provider_usage()
    assert usage.read > 2 * len(LONG) // 4 and usage.cost == pytest.approx(server.units)


def test_first_difference():
    tools = [{"name": f"t{n}", "description": "d", "input_schema": SCHEMA} for n in range(3)]
    base = {"model": "m", "tools": tools, "system": "s", "messages": HELLO}
    changes = {
        "tools[2].description": {"tools": [*tools[:2], tools[2] | {"description": "e"}], "system": "t"},
        "tools[3]": {"tools": [*tools, tools[0]]},
        "tools[0].input_schema (the order of its keys)": {
            "tools": [tools[0] | {"input_schema": dict(reversed(SCHEMA.items()))}]
        },
        "tools[0].strict": {"tools": [tools[0] | {"strict": None}]},
        "system": {"system": "It is 10:03"},
        "messages[0].content": {"messages": [{"role": "user", "content": "Hi"}]},
        None: {
            "system": [{"type": "text", "text": "s", "cache_control": {}}],
            "messages": HELLO * 2,
            "max_tokens": 1,
        },
    }
    assert [first_difference(base, base | change) for change in changes.values()] == list(changes)
