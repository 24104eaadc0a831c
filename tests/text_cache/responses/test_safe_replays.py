"""Who may get a stored answer, and which requests must reach the provider."""

import json
import time
from email.utils import parsedate_to_datetime
from itertools import count

import httpx2
import openai
import pytest
from click.testing import CliRunner

from tests.support.proxies import proxy
from tests.support.sdks import HELLO, ask, client_of, every_api
from text_cache import ResponseCache
from text_cache.cli import main

CHAT = {"model": "m", "messages": HELLO}
ANSWER = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
OUTPUT = [{"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}]


class Upstream:
    """Numbers its answers."""

    def __init__(self, responses, headers=None, body=ANSWER, **options):
        ids = count()

        def answer(request):
            fields = {"object": "response", "status": "completed", "output": OUTPUT}
            fields = fields if "responses" in request.url.path else body
            return httpx2.Response(200, headers=headers, json={"id": f"resp_{next(ids)}", **fields})

        self.inner = httpx2.Client(transport=httpx2.MockTransport(answer), base_url="http://127.0.0.1/v1")
        self.client = responses.http_client(self.inner, **options)

    def post(self, body=CHAT, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.client.post(
            "/responses" if "input" in body else "/chat/completions", json=body, headers=headers
        )

    def number(self, body=CHAT, **headers):
        return int(self.post(body, **headers).json()["id"][5:])


@pytest.mark.slow
@every_api
def test_each_credential_of_a_wrapped_client_has_its_own_entries(server, responses, api):
    for key in ("a", "b", "a"):
        ask(responses.wrap(client_of(server, api, api_key=key)), api)
    assert len(server.requests) == 2
    for key in ("c", "d"):
        ask(responses.wrap(client_of(server, api, api_key=key), share_between_keys=True), api)
    assert len(server.requests) == 3


def test_credentials_that_the_http_client_adds_count_too(server, responses):
    senders = [openai.DefaultHttpxClient(auth=("user", word)) for word in "ab"]
    clients = [client_of(server, "chat", http_client=sender) for sender in senders]
    for client in clients * 2:
        ask(responses.wrap(client), "chat")
    assert len(server.requests) == 2


def test_a_providers_tool_runs_again_unless_that_request_is_marked(responses):
    upstream, search = (
        Upstream(responses),
        {"model": "m", "input": "News?", "tools": [{"type": "web_search"}]},
    )
    assert [upstream.number(search, x_cache_replayable="true") for _ in "ab"] == [0, 0]
    assert [upstream.number(search) for _ in "ab"] == [1, 2]
    assert upstream.post(search, x_cache_replayable="perhaps").status_code == 400
    calls = count()
    assert [responses.get_or_call(search, lambda _: next(calls), replayable=r) for r in (0, 0, 1, 1)] == [
        0,
        1,
        2,
        2,
    ]
    assert responses.cache.stats.counters["bypass: provider tool"] == 4


def test_a_kept_response_stays_with_its_end_user_until_it_is_deleted(responses):
    upstream, request = Upstream(responses), {"model": "m", "input": "Hi"}
    assert [upstream.number(request | {"safety_identifier": user}) for user in "aba"] == [0, 1, 0]
    assert [upstream.number(request | {"user": user, "store": False}) for user in "ab"] == [2, 2]
    upstream.client.delete("/responses/resp_0")
    assert [upstream.number(request | {"safety_identifier": user}) for user in "ab"] == [4, 1]


@pytest.mark.parametrize("field", ["user", "metadata", "timeout", "n", "stream"])
def test_no_field_of_a_callers_own_request_is_left_out(responses, field):
    requests = [
        {"input": "Balance?"},
        *({"input": "Balance?", field: value} for value in (None, False, 1, "a")),
    ]
    assert [responses.get_or_call(request, repr) for request in requests] == list(map(repr, requests))


def test_headers_are_ignored_by_their_whole_name_and_a_caller_adds_more():
    upstream = Upstream(ResponseCache(ignored_headers=["X-Span", "Authorization"]))
    assert [upstream.number(x_span=n, newrelic=n, origin=n) for n in "ab"] == [0, 0]
    assert [upstream.number(**{name: "a"}) for name in ("x_span_user", "origin_user", "authorization")] == [
        1,
        2,
        3,
    ]


def test_a_caller_adds_an_ending_that_the_statistics_name(responses):
    body = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "finito"}]}
    for cache, expected in ((responses, [0, 1]), (ResponseCache(endings="Finito"), [0, 0])):
        upstream = Upstream(cache, body=body)
        assert [upstream.number(), upstream.number()] == expected
    responses.cache.flush()
    assert "unknown ending: finito" in CliRunner().invoke(main, ["cache", "stats"]).output


def test_only_if_cached_never_asks(responses):
    upstream = Upstream(responses)
    assert upstream.post(cache_control="only-if-cached").status_code == 504
    assert upstream.client.get("/models", headers={"cache-control": "only-if-cached"}).status_code == 504
    assert upstream.number() == upstream.number(cache_control="Only-If-Cached") == 0
    assert upstream.post(cache_control="only-if-cached, no-cache").status_code == 504


def test_a_replay_tells_its_age_with_what_it_had_on_arrival(responses, advance):
    upstream, start = Upstream(responses, {"age": "100"}), time.time()
    upstream.post()
    advance(1000)
    headers = upstream.post().headers
    assert 1100 <= int(headers["age"]) < 1160
    assert abs(parsedate_to_datetime(headers["date"]).timestamp() - (start - 100)) < 60
    assert upstream.number(cache_control='max-age="1050"') == 1


@pytest.mark.parametrize(
    ("control", "shares", "second"),
    [("No-Store", False, 1), ("private", True, 1), ("private", False, 0), ("no-cache", False, 0)],
)
def test_an_upstream_can_forbid_storing(responses, control, shares, second):
    upstream = Upstream(responses, {"cache-control": control}, share_between_keys=shares)
    assert [upstream.number(), upstream.number()] == [0, second]


def test_explain_describes_the_call_that_failed_until_that_is_erased(server, responses):
    client = responses.wrap(client_of(server, "chat"))
    ask(client, "chat")
    ask(client, "chat", seed=1, top_p=1)
    server.refuses = lambda request, headers: 500
    with pytest.raises(openai.InternalServerError):
        ask(client, "chat", temperature=0.5)
    assert (
        "temperature: stored absent, asked 0.5" in CliRunner().invoke(main, ["responses", "explain"]).output
    )
    responses.erase(tag="none has this")
    assert "seed" in str(responses.explain())


@pytest.mark.slow
def test_metrics_need_the_token(server):
    with proxy(server.url, "--token=t") as process:
        given = [{}, {"authorization": "Bearer x"}, {"authorization": "Bearer t"}, {"x-cache-token": "t"}]
        statuses = [httpx2.get(f"{process.url}/metrics", headers=headers).status_code for headers in given]
    assert statuses == [401, 401, 200, 200]


@pytest.mark.parametrize("command", ["list", "savings", "explain", "export out", "show a"])
def test_commands_fail_with_their_store(servers, command):
    with servers.server() as redis:
        url = redis.url
    done = CliRunner().invoke(main, ["responses", *command.split(), "--cache", url])
    assert done.exit_code == 1 and "The store failed" in done.stderr and not done.stdout


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_response_deleted_while_it_streams_is_neither_joined_nor_stored(responses, is_joined):
    ids = count()

    def answer(request):
        if request.method == "DELETE":
            return httpx2.Response(200)
        body = {"id": f"resp_{next(ids)}", "object": "response", "status": "completed", "output": OUTPUT}
        events = [{"type": f"response.{step}", "response": body} for step in ("created", "completed")]
        return httpx2.Response(200, content=(f"data: {json.dumps(event)}\n\n".encode() for event in events))

    client = responses.http_client(httpx2.Client(transport=httpx2.MockTransport(answer)))
    url, request = "http://127.0.0.1/v1/responses", {"model": "m", "input": "Hi", "stream": True}
    with client.stream("POST", url, json=request) as first:
        chunks = first.iter_bytes()
        assert b"resp_0" in next(chunks)
        client.delete(f"{url}/resp_0")
        if not is_joined:
            list(chunks)
        assert "resp_1" in client.post(url, json=request).text
    assert "resp_1" in client.post(url, json=request).text


def test_cloudflares_cookies_are_no_credential_and_others_are(responses):
    upstream = Upstream(responses)
    cookies = ["__cf_bm=1; _cfuvid=1", "__cf_bm=2", "session=a", "__cf_bm=3; session=a", "session=b"]
    assert [upstream.number(), *(upstream.number(cookie=cookie) for cookie in cookies)] == [0, 0, 0, 1, 1, 2]
