"""Which answers are whole, as bodies and as streams."""

import asyncio
import json
import tracemalloc

import httpx2
import pytest

from text_cache import ResponseCache
from text_cache.responses import answer as answers
from text_cache.responses import store
from text_cache.responses.answer import Answer
from text_cache.responses.http import transcript as transcripts
from text_cache.responses.http.transcript import Transcript

JSON_MODE = {
    "chat": {"response_format": {"type": "json_object"}},
    "responses": {"text": {"format": {"type": "json_schema"}}},
    "messages": {"output_config": {"format": {"type": "json_schema"}}},
}
URL = "http://127.0.0.1/v1/chat/completions"
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Where?"}], "stream": True}
DONE = "data: [DONE]\n\n"


def sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def chunk(reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


WHOLE = sse(chunk(content="In Bergen."), chunk("stop"))


def chat(text, arguments, ending="stop"):
    message, events = {"content": text}, [chunk(content=piece) for piece in text]
    if arguments is not None:
        message["tool_calls"] = [{"id": "a", "function": {"name": "save", "arguments": arguments}}]
        events.append(chunk(tool_calls=[{"index": 0, "id": "a", "function": {"name": "save"}}]))
        events += [chunk(tool_calls=[{"index": 0, "function": {"arguments": piece}}]) for piece in arguments]
    return {"choices": [{"message": message, "finish_reason": ending}]}, [*events, chunk(ending)]


def responses(text, arguments):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    output += [] if arguments is None else [{"type": "function_call", "arguments": arguments}]
    body = {"object": "response", "status": "completed", "output": output}
    return body, [{"type": "response.completed", "response": body}]


def messages(text, arguments):
    blocks = [({"type": "text", "text": ""}, "text", "text", text)]
    if arguments is not None:
        blocks.append(({"type": "tool_use", "input": {}}, "input", "partial_json", arguments))
    events = []
    for index, (block, _, name, value) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": {name: piece}} for piece in value]
    events += [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}]
    content = [block | {name: value} for block, name, _, value in blocks]
    return {"stop_reason": "end_turn", "content": content}, events


def transcribed(text, choices=1):
    transcript, data = Transcript(choices), text.encode()
    for start in range(len(data)):
        transcript.feed(data[start : start + 1])
    transcript.close()
    return transcript


def flaws(body, events, request, good=()):
    return {answer.flaw(request, good) for answer in (Answer.of(body), transcribed(sse(*events)).answer)}


@pytest.mark.parametrize("api", [chat, responses, messages])
@pytest.mark.parametrize(
    ("text", "arguments", "owes_json", "flaw"),
    [
        ("Oslo", None, False, None),
        ("", '{"town": "Bergen"}', False, None),
        ("", "", False, None),
        ("", '{"town": "Ber', False, "invalid JSON"),
        ("", "{}{}", False, "invalid JSON"),
        ('{"tag": "</think>"}', None, True, None),
        ("<think>Hm</think> {}", None, True, None),
        ("I will look.", "{}", True, None),
        ('{"town": "Ber', None, True, "invalid JSON"),
        ('{"size": NaN}', None, True, "invalid JSON"),
        ("Oslo", None, True, "invalid JSON"),
        ("<think>Hm</think>\n\n", None, False, "empty"),
        ("\n<Thinking>Hm, and", None, False, "empty"),
        ("[THINK]Hm[/THINK]<think>So</think>", None, False, "empty"),
        ("Hm</think>\n", None, False, "empty"),
        ("<think>Hm</think>Oslo", None, False, None),
        ("Models write <think>", None, False, None),
        ("<think>Hm</think>", "{}", False, None),
    ],
)
def test_an_answer_holds_what_it_owes(api, text, arguments, owes_json, flaw):
    assert flaws(*api(text, arguments), JSON_MODE[api.__name__] if owes_json else {}) == {flaw}


@pytest.mark.parametrize(
    ("ending", "flaw"),
    [
        *((ending, None) for ending in ("STOP", "eos", "end_turn", "stop_sequence", "model_length")),
        *((ending, "filtered") for ending in ("content_filter: RECITATION", "SAFETY", "sensitive")),
        *((ending, "failed") for ending in ("network_error", "function_call_filter: MALFORMED", None)),
        ("Tired", "unknown ending: tired"),
        ("\x1b\ud800" + "x" * 99, "unknown ending: ??" + "x" * 38),
    ],
    ids=ascii,
)
def test_only_a_known_ending_is_good(ending, flaw, monkeypatch):
    monkeypatch.setattr(answers, "_named_endings", set())
    assert flaws(*chat("Oslo", None, ending), {}) == {flaw}


def test_a_caller_adds_an_ending_and_the_other_checks_remain():
    assert flaws(*chat("Oslo", None, "Tired"), {}, ["TIRED"]) == {None}
    assert flaws(*chat("", "{", "Tired"), {}, ["TIRED"]) == {"invalid JSON"}


def test_unknown_endings_make_few_counters(monkeypatch):
    monkeypatch.setattr(answers, "_named_endings", set())
    names = {Answer.of(chat("Oslo", None, f"id {number}")[0]).flaw({}) for number in range(99)}
    assert len(names) == answers.MAX_NAMED_ENDINGS + 1


@pytest.mark.parametrize(
    "data", ["Oslo", {"status": "ok", "output": [{"town": "Oslo"}]}, {"choices": [{"message": "a"}]}, [1]]
)
def test_a_callers_own_data_is_sound(data):
    assert Answer.of(data).flaw(JSON_MODE["chat"]) is None


@pytest.mark.parametrize("place", [{}, {"index": 0}])
def test_parallel_calls_are_told_apart_and_free_text_is_not_parsed(place):
    calls = [{"id": name, "function": {"name": "save", "arguments": "{}"}} | place for name in "ab"]
    calls.append({"index": 2, "type": "custom", "custom": {"name": "run", "input": "print("}})
    body = {"choices": [{"message": {"tool_calls": calls}, "finish_reason": "tool_calls"}]}
    assert flaws(body, [*(chunk(tool_calls=[call]) for call in calls), chunk("tool_calls")], {}) == {None}


def client_for(chunks, kind=httpx2.Client):
    sent = []

    def provider(request):
        sent.append(request)
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=chunks())

    return ResponseCache("memory://").http_client(kind(transport=httpx2.MockTransport(provider))), sent


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("stream", "replay"),
    [
        (WHOLE, WHOLE),
        (WHOLE[:-1], WHOLE),
        (sse(chunk("null", content="So")) + WHOLE, sse(chunk("null", content="So")) + WHOLE),
        (WHOLE + DONE[:-2], WHOLE + DONE),
        ((WHOLE + DONE).replace("\n", "\r\n"), WHOLE + DONE),
        ("data:\n\nevent: ping\ndata: 1\n\n" + WHOLE + "data: \n\n" + DONE, WHOLE + DONE),
        (sse(chunk(content="In")), None),
        (WHOLE + 'data: {"usage', None),
        (WHOLE + "event: error\ndata: {}\n\n", None),
        (WHOLE + sse({"choices": [{"error": {"code": 502}}]}), None),
        (sse(chunk("content_filter", content="In"), chunk("stop")), None),
        (sse(*messages("Oslo", None)[1][:-1]), None),
    ],
    ids=range(12),
)
def test_a_whole_stream_is_replayed(stream, replay, is_async):
    def pieces():
        return (bytes([byte]) for byte in stream.encode())

    async def async_pieces():
        for piece in pieces():
            yield piece

    async def ask_twice():
        return [(await client.post(URL, json=REQUEST)).text for _ in range(2)]

    client, sent = client_for(async_pieces, httpx2.AsyncClient) if is_async else client_for(pieces)
    texts = asyncio.run(ask_twice()) if is_async else [client.post(URL, json=REQUEST).text for _ in range(2)]
    assert texts == [stream, replay or stream] and len(sent) == (1 if replay else 2)


def test_a_stream_without_done_needs_all_its_choices():
    assert transcribed(WHOLE, choices=2).answer.flaw({}) == "failed"


def test_a_large_event_is_searched_once(monkeypatch):
    pattern, searched = transcripts._EVENT_END, []

    class Counting:
        def finditer(self, data, start):
            searched.append(len(data) - start)
            return pattern.finditer(data, start)

    monkeypatch.setattr(transcripts, "_EVENT_END", Counting())
    stream = sse(chunk("stop", content="x" * 5000))
    assert transcribed(stream).events == [stream] and sum(searched) < 5 * len(stream)


@pytest.mark.slow
@pytest.mark.parametrize("readers", [1, 2])
@pytest.mark.parametrize("piece", [sse(chunk(content="x" * 20_000)), "x" * 20_000], ids=["many", "one"])
def test_a_stream_past_the_limit_is_passed_on_and_not_held(monkeypatch, readers, piece):
    monkeypatch.setattr(store, "MAX_RESPONSE_BYTES", 100_000)
    pieces = [piece] * 500 + ["\n\n" + WHOLE + DONE]
    client, sent = client_for(lambda: map(str.encode, pieces))
    streams = [
        client.send(client.build_request("POST", URL, json=REQUEST), stream=True) for _ in range(readers)
    ]
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="over the limit"):
            sizes = [sum(map(len, stream.iter_bytes())) for stream in streams]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sizes == [sum(map(len, pieces))] * readers and len(sent) == 1 and peak < sizes[0] / 3
    client.send(client.build_request("POST", URL, json=REQUEST), stream=True).close()
    assert len(sent) == 2
