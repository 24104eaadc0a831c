"""`text-cache serve` and `http_client`, under real clients."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import httpx2
import openai
import pytest
from click.testing import CliRunner

from tests.support.processes import ROOT
from tests.support.providers import provider
from tests.support.proxies import proxy
from tests.support.sdks import HELLO, SECRET, ask, both_ways, client_of, every_api
from text_cache import ResponseCache
from text_cache.cli import main

BODY = {"model": "m", "messages": HELLO}
CHAT = "/v1/chat/completions"
JAVASCRIPT = ROOT / "tests" / "javascript"


@pytest.fixture(scope="module")
def _running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    with provider() as server, proxy(f"{server.url}/base/", "--cache", folder, "--max-body", "1MB") as front:
        yield server, front, ResponseCache(folder)


@pytest.fixture
def running(_running):
    """A provider, and a proxy before it with an empty cache."""
    server, front, responses = _running
    responses.cache.clear()
    server.requests.clear()
    server.headers.clear()
    return server, front


def post(front, headers=None, body=BODY):
    return httpx2.post(front.url + CHAT, json=body, headers=headers)


def kinds(*replies):
    return [reply.headers.get("x-response-cache", reply.status_code) for reply in replies]


@pytest.mark.slow
@every_api
@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_get_what_the_provider_gives(running, api, stream):
    server, front = running
    plain = ask(client_of(server, api), api, stream=stream)
    server.requests.clear()
    for is_async in (False, True):
        assert ask(client_of(front, api, is_async), api, stream=stream) == plain
    assert len(server.requests) == 1


@pytest.mark.slow
def test_the_javascript_sdks(running):
    if not (shutil.which("node") and (JAVASCRIPT / "node_modules").exists()):
        (pytest.fail if os.environ.get("REQUIRE_NODE") else pytest.skip)(
            "Run npm install in tests/javascript."
        )
    server, front = running
    for _ in range(2):
        printed = subprocess.check_output(["node", JAVASCRIPT / "ask.js", front.url], timeout=120)
        assert json.loads(printed) == [f"Answer {number} \u2713" for number in range(1, 6)]
    assert len(server.requests) == 5


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_shares_entries_with_an_sdk(running):
    _, front = running
    answer = client_of(front, "chat", base_url=front.url + "/v1").chat.completions.create(**BODY)
    command = [
        "curl",
        "-si",
        front.url + CHAT,
        "-H",
        f"Authorization: Bearer {SECRET}",
        "-d",
        json.dumps(BODY),
    ]
    head, _, body = subprocess.check_output(command, timeout=60).partition(b"\r\n\r\n")
    assert b"x-response-cache: exact" in head and json.loads(body) == answer.to_dict()


@pytest.mark.slow
@pytest.mark.parametrize("door", ["proxy", "http_client"])
def test_langchain(running, responses, door):
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    server, front = running
    options = {"model": "m", "api_key": SECRET, "base_url": front.url}
    if door == "http_client":
        inner = httpx.Client() if issubclass(openai.DefaultHttpxClient, httpx.Client) else None
        options |= {"base_url": server.url, "http_client": responses.http_client(inner)}
    chat, embedder = ChatOpenAI(**options), OpenAIEmbeddings(**options, check_embedding_ctx_length=False)
    for _ in range(2):
        assert chat.invoke("Hello").content == "Answer 1 \u2713"
        assert "".join(chunk.content for chunk in chat.stream("Hello")) == "Answer 2 \u2713"
    assert embedder.embed_documents(["a"])[0] == embedder.embed_documents(["b", "a"])[1]
    assert [request.get("input") for request in server.requests] == [None, None, ["a"], ["b"]]


@pytest.mark.slow
@pytest.mark.parametrize("header", ["authorization", "x-api-key", "api-key", "cookie", "x-goog-api-key"])
def test_each_credential_has_its_own_entries(running, header):
    _, front = running
    asked = [post(front, headers) for headers in ({header: "a"}, {header: "b"}, {}, {header: "a"})]
    assert kinds(*asked) == ["miss", "miss", "miss", "exact"]


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("http", [httpx, httpx2], ids=lambda http: http.__name__)
@pytest.mark.parametrize("is_shared", [False, True])
def test_http_client_shares_between_keys_only_if_asked(server, responses, http, is_async, is_shared):
    inner = (http.AsyncClient if is_async else http.Client)(base_url=server.url)
    client = responses.http_client(inner, share_between_keys=is_shared)
    for password in "aba":
        reply = client.post(CHAT, json=BODY, auth=("user", password))
        assert (asyncio.run(reply) if is_async else reply).json()["choices"]
    assert len(server.requests) == (1 if is_shared else 2) and type(client) is type(inner)


@pytest.mark.slow
def test_sharing_between_keys_needs_the_token_and_no_credential_is_kept(server):
    token = "the-proxys-token"
    with proxy(server.url, "--share-between-keys", "--token", token, "--only-temperature-0") as front:
        cold = BODY | {"temperature": 0}
        replies = [
            post(front, {"authorization": key, "x-cache-token": given}, body)
            for key, given, body in (
                *((SECRET, token, cold), ("other", token, cold), (SECRET, "wrong", cold)),
                *((SECRET, token, BODY), (SECRET, token, BODY)),
            )
        ]
        httpx2.post(f"{front.url}{CHAT}?key={SECRET}", json=cold, headers={"x-cache-token": token})
        assert httpx2.get(front.url + "/v1/models").status_code == 401
        assert post(front, {"authorization": f"Bearer {token}"}).status_code == 401  # It would be sent on.
        metrics = httpx2.get(front.url + "/metrics", headers={"x-cache-token": token}).text
        assert httpx2.get(front.url + "/health").json() == {"status": "ok"}
    assert kinds(*replies) == ["miss", "exact", 401, "miss", "miss"]
    assert 'prompt_cache_hits_total{cache="proxy",kind="responses",tier="disk"} 1.0' in metrics
    assert not any("x-cache-token" in headers for headers in server.headers)
    stored = b"".join(file.read_bytes() for file in Path("default-cache").rglob("*") if file.is_file())
    assert b"Answer 1" in stored and front.log == ""
    assert not any(secret.encode() in stored + metrics.encode() for secret in (SECRET, token))


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
def test_other_requests_pass_through_unchanged(running, method):
    server, front = running
    path, headers = "/v1/files/a%2Fb%20c?after=%C3%A9&x", {"x-own": "1", "connection": "x-hop", "x-hop": "1"}
    for _ in range(2):
        reply = httpx2.request(method, front.url + path, content=b"\x00\xff", headers=headers)
        assert (reply.status_code, reply.headers["content-encoding"]) == (207, "gzip")
        assert reply.json() == {"method": method, "path": "/base" + path, "body": "00ff"}
    assert [(got["x-own"], got["x-hop"], got["host"]) for got in server.headers] == [
        ("1", None, server.url.removeprefix("http://"))
    ] * 2


@pytest.mark.parametrize("path", ["/../admin", "/v1/%2e%2e/%2e%2e/admin", "/v1/..%5Cadmin"])
def test_a_path_cant_leave_the_upstreams(running, path):
    server, front = running
    with closing(HTTPConnection(front.url.removeprefix("http://"))) as connection:
        connection.request("GET", path)
        assert connection.getresponse().status == 400
    assert not server.headers


@pytest.mark.parametrize(
    "headers", [{"host": "site.example"}, {"origin": "http://site.example"}, {"sec-fetch-site": "cross-site"}]
)
def test_a_web_page_reaches_neither_the_upstream_nor_a_stored_answer(running, headers):
    server, front = running
    replies = post(front), post(front, headers), httpx2.get(front.url + "/api/tags", headers=headers)
    assert kinds(*replies) == ["miss", 403, 403] and len(server.headers) == 1


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_over_the_limit_is_refused(running, is_chunked):
    server, front = running
    content = b" " * 1_100_000
    reply = httpx2.post(front.url + CHAT, content=iter([content]) if is_chunked else content)
    assert reply.status_code == 413 and "--max-body" in reply.text and not server.requests


def test_the_providers_error_reaches_the_client_and_is_not_stored(running):
    server, front = running
    server.fault = "status"
    with pytest.raises(openai.InternalServerError, match="Overloaded"):
        ask(client_of(front, "chat"), "chat")
    assert ask(client_of(front, "chat"), "chat").choices[0].message.content == "Answer 2 \u2713"


@pytest.mark.slow
def test_proxies_share_one_redis_and_serve_hits_while_the_upstream_is_down(redis_server):
    with provider() as server, proxy(server.url, "--cache", redis_server.url) as first:
        answer = post(first).json()
    with proxy(server.url, "--cache", redis_server.url) as second:
        assert post(second).json() == answer
        failed = post(second, {"authorization": SECRET})
    assert failed.status_code == 502 and "ConnectError" in failed.json()["error"]["message"]
    assert "gave no answer" in second.log and SECRET not in second.log


@pytest.mark.slow
def test_stopping_finishes_the_answer_under_way_and_stores_it(server, responses):
    server.may_answer.clear()
    with proxy(server.url) as front, ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, client_of(front, "chat"), "chat", stream=True)
        server.was_asked.wait()
        front.terminate()
        server.delay = 0.3
        server.may_answer.set()
        assert answer.result()[-1].choices[0].finish_reason and front.wait(30) == 0
    assert len(responses.list()) == 1 and responses.cache.shared_counters()["misses"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--upstream", "api.openai.com"], "such as https://"),
        (["--upstream", "localhost:11434"], "such as https://"),
        (["--upstream", f"http://user:{SECRET}@localhost"], "no password"),
        (["--share-between-keys"], "set --token"),
        (["--token", " "], "A token is"),
        (["--ttl", "a day"], "such as 90s"),
        ([], "Try another --host or --port"),
    ],
)
def test_a_mistake_at_the_start_is_named(server, options, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = CliRunner().invoke(main, ["serve", "--upstream", server.url, "--port", port, *options])
    assert done.exit_code and cause in done.output and SECRET not in done.output
