"""Responses that were stored without their details, under keys as spelled, and with them."""

import json
import shutil
from pathlib import Path

import httpx2
import pytest

from tests.formats.write_long_response_fixture import URL, asking, client_of
from tests.formats.write_responses_fixture import REQUEST
from tests.support.providers import chat_answer
from tests.support.sdks import HELLO, offline_openai
from text_cache import ResponseCache
from text_cache.responses.store import Details


def opened(name):
    return ResponseCache(shutil.copytree(Path(__file__).with_name(name), "copy"))


def answer(responses, **options):
    client = offline_openai(lambda body: chat_answer(body, "New", 9, 0, 0)[0])
    client = responses.wrap(client, salt="tenant", share_between_keys=True)
    return client.chat.completions.create(**REQUEST, **options).choices[0].message.content


@pytest.mark.parametrize("name", ["responses-plain", "responses-detailed"])
def test_entries_hit_until_they_are_refreshed(name):
    responses = opened(name)
    assert (answer(responses), responses.get(REQUEST).response) == ("Wrapped", "Put")
    assert answer(responses, extra_headers={"Cache-Control": "no-cache"}) == answer(responses) == "New"
    assert len(responses.list()) == 2


def test_entries_without_details_count_as_old_and_are_not_passed_over_in_silence():
    responses = opened("responses-plain")
    with pytest.warns(UserWarning, match="2 entries were passed over"):
        assert responses.erase(salt="tenant") == 0
    assert responses.erase(older_than=1e9) == 2


def test_details_are_read():
    (entry,) = opened("responses-detailed").list(salt="tenant", model="m")
    assert (entry.request["messages"], entry.tokens, entry.expires_at) == (HELLO, 14, None)


def test_recordings_are_replayed():
    responses = ResponseCache("memory://", offline=True)
    assert responses.import_recordings(Path(__file__).with_name("recordings-1")) == 2
    client = responses.wrap(offline_openai(None, api_key="another"), salt="tenant")
    assert client.chat.completions.create(**REQUEST).choices[0].message.content == "Wrapped"
    assert responses.get_or_call(REQUEST, None) == "Put"


def said(message, ending="stop"):
    return {"choices": [{"index": 0, "message": message, "finish_reason": ending}]}


@pytest.mark.parametrize("details", [7, 0], ids=["detailed", "plain"])
@pytest.mark.parametrize("way", ["get_or_call", "body", "stream"])
@pytest.mark.parametrize(
    ("body", "flaw"),
    [
        (said({"content": "Old"}), None),
        (said({"content": "Old"}, "surprise"), "unknown ending: surprise"),
        (said({"tool_calls": [{"function": {"arguments": '{"to": "a'}}]}, "tool_calls"), "invalid JSON"),
    ],
)
def test_answers_that_were_stored_under_laxer_rules_are_judged_when_they_are_read(body, flaw, way, details):
    responses, new = ResponseCache("memory://"), said({"content": "New"})

    def spelled(answer):
        events = [f"data: {json.dumps(answer).replace('message', 'delta')}\n\n", "data: [DONE]\n\n"]
        return events if way == "stream" else answer

    def text(answer):
        return "".join(spelled(answer)) if way == "stream" else json.dumps(answer)

    def ask():
        if way == "get_or_call":
            return json.dumps(responses.get_or_call(REQUEST, lambda _: new))
        inner = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, text=text(new))))
        request = REQUEST | {"stream": way == "stream"}
        return responses.http_client(inner).post("http://127.0.0.1/chat/completions", json=request).text

    ask()
    ((key, entry),) = responses.cache.get_many(responses.cache.keys()).items()
    old = Details(*entry.details[:details]) if details else None
    responses.cache.put_many({key: entry._replace(body=json.dumps(spelled(body)).encode(), details=old)})
    assert ask() == ask() == text(new if flaw else body)
    assert responses.cache.stats.counters.get(f"not replayed: {flaw}", 0) == bool(flaw)


@pytest.mark.parametrize(
    ("name", "erased"), [("plain", [1, 0]), ("detailed", [1, 0]), ("long", [0, 1]), ("checkpoints", [0, 1])]
)
def test_a_delete_reaches_an_entry_unless_it_is_on_record_as_anothers(name, erased):
    responses = opened(f"responses-{name}")
    for key, count in zip(("bob", "ann"), erased, strict=True):
        before = len(responses.list())
        client_of(responses, key).delete(f"{URL}/chat")
        assert before - len(responses.list()) == count


@pytest.mark.parametrize(
    ("name", "where"), [("long", "after character 200"), ("checkpoints", "between characters 769 and 832")]
)
def test_a_miss_is_explained_with_and_without_checkpoints(name, where):
    opened(f"responses-{name}")
    client = client_of(ResponseCache("copy", offline=True), "ann")
    assert client.post(URL, json=asking("Monday")).status_code == 200
    assert client.post(URL, json=asking("Monday", seed=1)).text.endswith(
        'in:\\n  seed: stored absent, asked 1"}}'
    )
    assert f"the texts part {where}, asked" in client.post(URL, json=asking("Friday")).text
    assert "asked http://127.0.0.1/v2/" in client.post(URL.replace("v1", "v2"), json=asking("Monday")).text
