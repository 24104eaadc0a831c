"""Recording once, and replaying with no key and no network."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest
from click.testing import CliRunner

from tests.support.processes import ROOT
from tests.support.providers import provider
from tests.support.proxies import proxy
from tests.support.sdks import HELLO, SECRET, ask, client_of, every_api
from text_cache import OfflineError, ResponseCache
from text_cache.cli import main

SUITE = """
def test_it(client):
    assert client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}]).choices
    assert list(client.responses.create(model="m", input="Hi", stream=True))
"""


def replaying(recorder, cache="memory://"):
    recorder.export_recordings("recordings")
    responses = ResponseCache(cache, offline=True)
    responses.import_recordings("recordings")
    return responses


def files():
    return {file: file.read_bytes() for file in Path("recordings").iterdir()}


@pytest.mark.slow
def test_the_documented_fixture_replays_with_the_provider_gone_and_changes_no_file():
    guide = (ROOT / "docs/api-cache.md").read_text()
    Path("conftest.py").write_text(re.search("`conftest.py`:\n\n```py\n(.*?)```", guide, re.S)[1])
    Path("test_suite.py").write_text(SUITE)

    def run(**variables):
        environment = os.environ | {"OPENAI_BASE_URL": server.url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [sys.executable, "-m", "pytest"], env=environment | variables, capture_output=True
        )
        assert done.returncode == 0, done.stdout.decode()

    with provider() as server:
        run(RECORD="1", OPENAI_API_KEY=SECRET)
    before = files()
    written = [file.stat().st_mtime_ns for file in before]
    run(RECORD="0", OPENAI_API_KEY="")
    assert [file.stat().st_mtime_ns for file in before] == written
    assert files() == before and len(before) == 2 and SECRET.encode() not in b"".join(before.values())


@pytest.mark.slow
@every_api
@pytest.mark.parametrize("stream", [False, True])
def test_recordings_outlast_the_key_and_the_lifetime(server, responses, api, stream, advance):
    recorded = ask(responses.wrap(client_of(server, api)), api, stream=stream)
    offline = replaying(responses, "replayed")
    before = files()
    advance(1e9)
    client = offline.wrap(client_of(server, api, api_key="other", max_retries=2))
    assert ask(client, api, stream=stream) == recorded
    with pytest.raises(
        (openai.APIStatusError, anthropic.APIStatusError), match="top_k: stored absent, asked 1"
    ):
        ask(client, api, stream=stream, extra_body={"top_k": 1})
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match="never recorded"):
        client.models.list()
    assert len(server.requests) == 1
    offline.export_recordings("recordings")
    assert files() == before


def test_embeddings_are_recorded_input_by_input(server, responses):
    recorded = responses.wrap(client_of(server, "chat")).embeddings.create(model="m", input=["a", "b"])
    client = replaying(responses).wrap(client_of(server, "chat", api_key="other", organization="org"))
    assert client.embeddings.create(model="m", input=["b"]).data[0].embedding == recorded.data[1].embedding
    with pytest.raises(openai.APIStatusError, match='asked "c"'):
        client.embeddings.create(model="m", input=["b", "c"])


def test_a_callers_own_requests_are_recorded_without_their_key(responses):
    request = {"model": "m", "messages": HELLO, "api_key": SECRET}
    responses.get_or_call(request, lambda _: "Hi")
    offline = replaying(responses)
    assert b"api_key" not in b"".join(files().values())
    assert offline.get_or_call(request | {"api_key": "other"}, None, refresh=True) == "Hi"
    with pytest.raises(OfflineError, match=r'differs in:\n  model: stored "m", asked "n"$'):
        offline.get_or_call(request | {"model": "n"}, None, bypass=False)


def test_only_a_recording_run_keeps_refusals(server):
    recorder = ResponseCache(keep_refusals=True)
    server.edit = lambda text: text.replace('"stop"', '"content_filter"')
    options = {"tools": openai.omit}
    filtered = ask(recorder.wrap(client_of(server, "chat")), "chat", **options)
    part = {"type": "text", "text": "Hi", "prompt_cache_breakpoint": {"mode": "explicit"}}
    for responses in (recorder, None):
        client = (responses or replaying(recorder)).wrap(client_of(server, "chat"))
        with pytest.raises(openai.BadRequestError):
            ask(client, "chat", stream=True, messages=[{"role": "user", "content": [part] * 5}])
    assert (
        ask(client, "chat", **options) == filtered and filtered.choices[0].finish_reason == "content_filter"
    )
    server.refuses = lambda request, headers: 400
    with pytest.raises(openai.BadRequestError):
        ask(ResponseCache().wrap(client_of(server, "chat")), "chat", **options)


@pytest.mark.slow
def test_an_offline_proxy_replays_imports_and_tells_no_one_anothers_question(server, responses):
    recorded = ask(responses.wrap(client_of(server, "chat")), "chat")
    for words in ("export recordings", "import recordings"):
        assert "1 recording." in CliRunner().invoke(main, ["responses", *words.split()]).output
    ask(responses.wrap(client_of(server, "chat")), "chat", messages=[{"role": "user", "content": "Private"}])
    with proxy(server.url, "--offline") as process:
        client = client_of(process, "chat", api_key="other")
        assert ask(client, "chat") == recorded
        with pytest.raises(openai.APIStatusError, match="Hello") as refusal:
            ask(client, "chat", messages=[{"role": "user", "content": "Private too"}])
    assert '"Private"' not in str(refusal.value) and len(server.requests) == 2


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: "<<<<<<< HEAD\n" + text, "line 1"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer"),
        (lambda text: json.dumps(json.loads(text) | {"tokens": "many"}), "tokens"),
        (lambda text: "{}", "format"),
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), None),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_imported(responses, edit, cause):
    responses.put({"n": 1}, "é")
    responses.put({"n": 2}, "è")
    responses.export_recordings("recordings")
    last = max(files())
    last.write_bytes(edit(last.read_text("utf-8")).encode())
    target = ResponseCache("memory://")
    if cause:
        with pytest.raises(ValueError, match=f"{last.name}.*{cause}"):
            target.import_recordings("recordings")
        assert not target.list()
    else:
        assert target.import_recordings("recordings") == 2 and target.get({"n": 1}).response == "é"


@pytest.mark.parametrize("header", ["x-goog-api-key", "Ocp-Apim-Subscription-Key", "Helicone-Auth"])
def test_a_gateways_key_separates_entries_but_not_recordings(server, responses, header):
    def ask_with(cache, key):
        return ask(cache.wrap(client_of(server, "chat", default_headers={header: key})), "chat")

    ask_with(responses, "first")
    recorded = ask_with(responses, "second")
    assert ask_with(replaying(responses), "third") == recorded
    assert len(server.requests) == 2 and header.lower().encode() not in b"".join(files().values())


def invalid(message, **fields):
    return {"error": {"type": "invalid_request_error", "message": message, **fields}}


def google(message, status="INVALID_ARGUMENT", **fields):
    return [{"error": {"code": 400, "message": message, "status": status, **fields}}]


@pytest.mark.parametrize(
    ("error", "is_recorded"),
    [
        (google("API key not valid. Please pass a valid API key."), False),
        (google("Request contains an invalid argument.", details=[{"reason": "API_KEY_INVALID"}]), False),
        (google("User location is not supported for the API use.", "FAILED_PRECONDITION"), False),
        ({"code": "Client specified an invalid argument", "error": "Incorrect API key provided: x"}, False),
        (invalid("Your credit balance is too low to access the Anthropic API."), False),
        (invalid("You have reached your specified API usage limits."), False),
        (invalid("Your organization must be verified to stream this model.", param="stream"), False),
        (invalid("Hard limit has been reached", code="billing_hard_limit_reached"), False),
        (invalid("Timeout while downloading the picture."), False),
        ({"error": {"code": "1113", "message": "Something that we don't know."}}, False),
        (invalid("This model's maximum context length is 8192 tokens."), True),
        (invalid("max_tokens: 99999 > 64000, which is the maximum allowed number of output tokens"), True),
        (invalid("Invalid schema for function 'get_balance': 'x' is not of type 'object'."), True),
        (google("Unable to submit request because it has an empty text parameter."), True),
        ({"detail": [{"type": "missing", "msg": "Field required", "input": "My account?"}]}, True),
    ],
)
def test_only_an_error_that_the_request_has_earned_is_recorded(error, is_recorded):
    recorder = ResponseCache("memory://", keep_refusals=True)
    inner = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(400, json=error)))
    request = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "get_balance"}}]}
    assert recorder.http_client(inner).post("http://127.0.0.1/chat/completions", json=request).json() == error
    assert recorder.export_recordings("recordings") == is_recorded
    assert recorder.cache.stats.counters.get("not stored: failed", 0) == (not is_recorded)


def miss(responses, request, **options):
    with pytest.raises(OfflineError) as error:
        responses.get_or_call(request, None, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("before", "after", "where"),
    [(210, 0, "201 and 256"), (1000, 3000, "961 and 1,024"), (4000, 90, "3,969 and 4,096")],
)
def test_a_miss_shows_where_long_texts_part(responses, before, after, where):
    stored, asked = ({"text": "é" * before + day + "b" * after} for day in ("Monday", "Wednesday"))
    responses.put(stored, "a")
    offline = replaying(responses)
    message = miss(offline, asked)
    assert f"text: the texts part between characters {where}, asked" in message and "Wednesday" in message
    assert str(offline.explain()).endswith(where) and b"Monday" not in b"".join(files().values())


def test_a_text_that_ends_with_its_excerpt_is_told_from_a_longer_one(responses):
    responses.put({"text": "a" * 300}, "a")
    assert miss(replaying(responses), {"text": "a" * 200}).endswith("character 200, where the asked one ends")


@pytest.mark.parametrize(("field", "excerpt"), [("text", 0), ("password", 200)])
def test_a_miss_quotes_nothing_that_may_not_be_read(field, excerpt):
    responses = ResponseCache("memory://", excerpt=excerpt, offline=True)
    responses.put({field: "a" * 300 + "Monday"}, "a")
    responses.export_recordings("recordings")
    assert "Friday" not in miss(responses, {field: "a" * 300 + "Friday"})
    assert b"~" not in b"".join(files().values())


@pytest.mark.parametrize(
    ("address", "said"),
    [
        (f"http://127.0.0.1:2/{SECRET}/v1", "port, asked http://127.0.0.1:2/…/v1/chat/completions"),
        (
            f"https://localhost:1/{SECRET}/v1",
            "scheme and host, asked https://localhost:1/…/v1/chat/completions",
        ),
        (f"http://me:{SECRET}@127.0.0.1:1", "path, asked http://127.0.0.1:1/chat/completions"),
    ],
)
def test_a_miss_names_the_part_of_the_address_that_changed(responses, address, said):
    def post(cache, base):
        answer = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
        inner = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=answer)))
        return cache.http_client(inner).post(f"{base}/chat/completions", json={"messages": HELLO}).json()

    post(responses, f"http://127.0.0.1:1/{SECRET}/v1")
    assert post(replaying(responses), address)["error"]["message"].endswith(f"stored with another {said}")
    assert not re.search(f"{SECRET}|127.0.0.1".encode(), b"".join(files().values()))


def test_a_miss_tells_nothing_of_what_was_asked_under_another_gateway_key(server):
    client = client_of(server, "chat", default_headers={"x-gateway-token": "ann"})
    ask(ResponseCache("store").wrap(client), "chat", messages=[{"role": "user", "content": "Private"}])
    offline = ResponseCache("store", offline=True).wrap(client)
    with pytest.raises(openai.APIStatusError, match="no stored request"):
        ask(offline, "chat", extra_headers={"x-gateway-token": "bob"})


@pytest.mark.parametrize("header", ["authorization", "x-gateway-token", "x-cache-salt"])
def test_a_miss_confirms_no_guess_at_what_another_caller_asked(server, header):
    client = client_of(server, "chat")
    ask(ResponseCache("store").wrap(client), "chat", extra_headers={header: "ann"})
    offline = ResponseCache("store", offline=True).wrap(client)
    with pytest.raises(openai.APIStatusError, match=r"no stored request .* another credential or salt"):
        ask(offline, "chat", extra_headers={header: "bob"})
