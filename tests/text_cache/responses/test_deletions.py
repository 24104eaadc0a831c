"""Which entries go when a response or a file is deleted at the provider."""

import asyncio
import json
import sys
from contextlib import suppress

import httpx2
import openai
import pytest

from text_cache import ResponseCache

URL = "http://127.0.0.1/v1"
ANN, BOB = ({"authorization": f"Bearer {name}"} for name in ("ann", "bob"))
HI = {"model": "m", "input": "Hi"}


def transport(deleted=lambda _: httpx2.Response(200, json={"deleted": True}), meanwhile=lambda: None, **part):
    def answer(request):
        if request.method != "POST":
            return deleted(request)
        meanwhile()
        output = [
            {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": "Hi", **part}]}
        ]
        body = {"id": "resp_1", "object": "response", "status": "completed", "output": output}
        if json.loads(request.content).get("stream"):
            event = json.dumps({"type": "response.completed", "response": body})
            return httpx2.Response(200, text=f"event: response.completed\r\ndata: {event}\r\n\r\n")
        return httpx2.Response(200, json=body, headers={"set-cookie": "visit=1"})

    return httpx2.MockTransport(answer)


def client_of(responses, *arguments, **options):
    return responses.http_client(httpx2.Client(transport=transport(*arguments, **options), base_url=URL))


def timing_out(request):
    raise httpx2.ReadTimeout("Too slow", request=request)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("status", "body", "left"),
    [
        (200, {"deleted": True}, 0),
        (204, None, 0),
        (200, {"deleted": False}, 1),
        (200, {"error": {"message": "No such response"}}, 1),
        *((status, {}, 1) for status in (307, 400, 404, 429, 500, None)),
    ],
)
def test_only_a_confirmed_delete_erases(responses, status, body, left, is_async):
    deleted = (lambda _: httpx2.Response(status, json=body)) if status else timing_out
    client_of(responses).post("/responses", json=HI)
    inner = (httpx2.AsyncClient if is_async else httpx2.Client)(transport=transport(deleted))
    with suppress(httpx2.ReadTimeout):
        response = responses.http_client(inner).delete(f"{URL}/responses/resp_1")
        response = asyncio.run(response) if is_async else response
        assert (response.status_code, response.json() if response.content else None) == (status, body)
    assert len(responses.list()) == left


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("place", ["authorization", "x-goog-api-key", "x-gateway-token", "cookie", "?key"])
def test_a_delete_erases_only_its_own_credentials_entries(responses, place, stream):
    def key(name):
        return {"params": {"key": name}} if place == "?key" else {"headers": {place: name}}

    client = client_of(responses)
    for name in ("ann", "bob"):
        client.post("/responses", json=HI | {"stream": stream}, **key(name))
    client.delete("/responses/resp_1", **key("carl"))
    client.delete("/responses/resp_1")
    assert len(responses.list()) == 2
    client.delete("/responses/resp_1", **key("ann"))
    assert len(responses.list()) == 1
    again = client.post("/responses", json=HI | {"stream": stream}, **key("bob"))
    assert again.headers["x-response-cache"] == "exact"


def test_a_wrapped_client_erases_its_entries_after_a_cookie_and_under_any_salt(responses):
    http = sys.modules[openai.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0]]  # Or httpx.

    def answer(request):
        reply = transport().handler(request)
        return http.Response(reply.status_code, headers=reply.headers.raw, content=reply.content)

    sdk = openai.OpenAI(
        api_key="ann", base_url=URL, http_client=http.Client(transport=http.MockTransport(answer))
    )
    responses.wrap(sdk, salt="a").responses.create(**HI)
    responses.wrap(sdk, share_between_keys=True).responses.create(**HI)
    assert len(responses.list()) == 2
    responses.wrap(sdk).responses.delete("resp_1")
    assert not responses.list()


@pytest.mark.parametrize(
    "path",
    ["files/content", "files/word", "files/resp_1", "responses/word", "responses/msg_1", "responses/resp"],
)
def test_only_id_fields_count(responses, path):
    client = client_of(responses, text="word", metadata={"file_id": "word"})
    for stream in (False, True):
        client.post("/responses", json={"model": "word", "input": "word", "stream": stream})
    client.delete(path)
    assert len(responses.list()) == 2


@pytest.mark.parametrize("excerpt", [0, 3, 200])
@pytest.mark.parametrize(
    ("fields", "part", "path"),
    [
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f-12"}]}]},
            {},
            "files/f-12",
        ),
        ({"stream": True}, {"annotations": [{"type": "file_citation", "file_id": "f-12"}]}, "files/f-12"),
        ({"previous_response_id": "resp_0"}, {}, "responses/resp_0"),
    ],
)
def test_an_answer_goes_with_what_it_was_made_from(fields, part, path, excerpt):
    responses = ResponseCache("memory://", excerpt=excerpt)
    client = client_of(responses, **part)
    client.post("/responses", json=HI | fields, headers={"x-cache-replayable": "true"})
    assert len(responses.list()) == 1
    client.delete(path)
    assert not responses.list()


@pytest.mark.parametrize(
    ("deleter", "name", "left"), [(ANN, "resp_1", 0), (BOB, "resp_1", 1), (ANN, "text", 1)]
)
def test_the_same_holds_for_an_answer_that_is_still_arriving(responses, deleter, name, left):
    client = client_of(responses, meanwhile=lambda: client.delete(f"/responses/{name}", headers=deleter))
    client.post("/responses", json=HI, headers=ANN)
    assert len(responses.list()) == left
