"""The application before a local model, whose part a scripted one plays."""

import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import httpx2
import openai
import pytest
from click.testing import CliRunner

from cache_core.digests import Digests
from tests.support.processes import ROOT
from tests.support.proxies import serving_in_thread
from text_cache import ResponseCache
from text_cache.cli import main
from text_cache.local.chat import load_chat_model
from text_cache.local.chat_model import ContextExceeded, Finish, Text, Thought, ToolCall
from text_cache.local.usage import Usage
from text_cache.server.app import Replays
from text_cache.server.identity import model_identity

HELLO = [{"role": "user", "content": "Hello"}]
BODY = {"model": "m", "messages": HELLO}
CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
JAVASCRIPT = ROOT / "tests" / "javascript"


class Scripted:
    """Answers "Hi there", unless the last message tells it to go on forever or to fail."""

    name, context, fingerprint = "org/scripted", 100, "weights"
    advice = "Try another server."

    def __init__(self):
        self.cache = ResponseCache("memory://").cache
        self.checked, self.requests, self.salts, self.ended = [], [], [], []

    def reuse_shared_texts(self):
        pass

    def check(self, request):
        self.checked.append(request)
        if (size := len(request.messages[-1]["content"])) > self.context:
            raise ContextExceeded(size, self.context)

    def stream(self, request, salt, cancelled):
        self.requests.append(request)
        self.salts.append(salt)
        said = request.messages[-1]["content"]
        try:
            yield Usage(3, 4)
            yield from map(Thought, ["Hm", "m."])
            yield Text("Hi")
            if said == "forever":
                cancelled.wait(30)
                return
            if said == "fail":
                raise RuntimeError("out of memory")
            yield Text(" there")
            if request.tools:
                yield from (ToolCall(f"call_{n}", "weather", json.dumps({"day": n})) for n in range(2))
            yield Finish("tool_calls" if request.tools else "stop", 2)
        finally:
            self.ended.append(said)


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def served(model=None, responses=None, **options):
    """The model, with the `port` that it is served on, its `url` and an `http` client."""
    model = model or Scripted()
    with serving_in_thread(model, responses and Replays(responses, model.fingerprint), **options) as server:
        model.port, model.url = server.port, server.url
        with httpx2.Client(base_url=model.url, verify=False) as model.http:
            yield model


@pytest.fixture(scope="module")
def _model():
    with served() as model:
        model.sdk = openai.OpenAI(base_url=model.url + "/v1", api_key="key", max_retries=0)
        yield model


@pytest.fixture
def model(_model):
    for seen in (_model.checked, _model.requests, _model.salts, _model.ended):
        seen.clear()
    return _model


def saying(text, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


def test_a_stream_adds_up_to_the_whole_answer(model):
    whole = model.sdk.chat.completions.create(**BODY, tools=TOOLS)
    chunks = list(
        model.sdk.chat.completions.create(
            **BODY, tools=TOOLS, stream=True, stream_options={"include_usage": True}
        )
    )
    deltas = [chunk.choices[0].delta for chunk in chunks[:-1]]
    message = whole.choices[0].message
    assert "".join(delta.content or "" for delta in deltas) == message.content == "Hi there"
    thoughts = [getattr(delta, "reasoning_content", "") for delta in deltas]
    assert "".join(thoughts) == message.reasoning_content == "Hmm."
    calls = [call for delta in deltas for call in delta.tool_calls or ()]
    assert [(call.index, call.id, call.function.arguments) for call in calls] == [
        (n, call.id, json.dumps({"day": n})) for n, call in enumerate(message.tool_calls)
    ]
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason == "tool_calls"
    assert chunks[-1].usage == whole.usage
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (7, 9)
    assert whole.usage.prompt_tokens_details.cached_tokens == 3
    assert all(chunk.choices for chunk in model.sdk.chat.completions.create(**BODY, stream=True))


def test_the_model_is_listed(model):
    assert [one.id for one in model.sdk.models.list()] == [model.name]
    assert model.sdk.models.retrieve(model.name).id == model.name
    with pytest.raises(openai.NotFoundError, match="not POST /v1/responses"):
        model.sdk.responses.create(model="m", input="Hello")


def test_the_fields_reach_the_model(model):
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 4, "min_p": 0.1, "seed": 7, "presence_penalty": 1}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    body = {"messages": [{"role": "developer", "content": parts}], "stop": "x", "logit_bias": {"5": -100}}
    harmless = {"n": 1, "user": "ann", "audio": None, "store": True, "response_format": {"type": "text"}}
    assert model.http.post(CHAT, json=body | sampling | harmless | {"max_completion_tokens": 9}).is_success
    expected = body | sampling | {"stop": ("x",), "logit_bias": {5: -100}, "max_tokens": 9}
    assert {name: getattr(model.requests[0], name) for name in expected} == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"web_search_options": {}}, "web_search_options"),
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"temperature": "0"}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"stop": [1]}, "stop[0]"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"messages": "Hello"}, "messages"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(model, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        model.sdk.chat.completions.create(**BODY, stream=stream, extra_body=fields)
    assert refusal.value.param == param
    assert param in refusal.value.body["message"]
    assert not model.requests


def test_a_gguf_file_gets_plain_chat_and_a_request_for_more_is_told_of_llama_server(gguf_file):
    picture = saying([{"type": "image_url", "image_url": {"url": "data:,"}}])
    with served(load_chat_model(gguf_file, context=512)) as model:
        assert model.http.post(CHAT, json=BODY | {"max_tokens": 2}).is_success
        for more in ({"tools": TOOLS}, {"response_format": {"type": "json_object"}}, picture):
            reply = model.http.post(CHAT, json=BODY | more)
            assert reply.status_code == 400 and "install llama-server" in reply.text
        assert "install llama-server" in model.http.post("/v1/messages", json=BODY).text
        mistake = model.http.post(CHAT, json={"model": "m"})
        assert mistake.json()["error"]["param"] == "messages" and "llama-server" not in mistake.text


@pytest.mark.parametrize("content", [b"", b'{"\\udce9": 1}', b"[]", b"\xff", b"[" * 9000])
def test_a_malformed_body_is_refused(model, content):
    reply = model.http.post(CHAT, content=content)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_an_overlong_prompt_is_refused(model):
    with pytest.raises(openai.BadRequestError, match="101 tokens") as refusal:
        model.sdk.chat.completions.create(**saying("a" * 101))
    assert refusal.value.code == "context_length_exceeded"
    assert model.http.post(CHAT, json=saying("a" * 9999)).status_code == 413


def test_a_failure_is_not_taken_for_an_answer(model):
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        model.sdk.chat.completions.create(**saying("fail"))
    with pytest.raises(openai.APIError, match="out of memory"):
        list(model.sdk.chat.completions.create(**saying("fail"), stream=True))
    assert model.http.post(CHAT, json=BODY).is_success


@pytest.mark.parametrize("replays", [False, True])
def test_credentials_and_salts_share_no_prefixes(replays):
    callers = [{}, {"x-cache-salt": "a"}, {"authorization": "a"}, {"authorization": "b"}, {"api-key": "a"}]
    callers += [{"authorization": "a", name: "a"} for name in ("x-cache-salt", "openai-project")]
    with served(responses=ResponseCache("memory://") if replays else None) as model:
        for text in ("one", "two"):
            for headers in callers:
                model.http.post(CHAT, json=saying(text), headers=headers | {"user-agent": text})
    assert len(set(model.salts)) == len(callers)
    assert model.salts[: len(callers)] == model.salts[len(callers) :]
    assert not {None, "a"} & set(model.salts)  # Those of commands and programs.


def test_keys_share_prefixes_on_request_behind_a_token():
    with served(token="secret", share_between_keys=True) as model:
        assert model.http.post(CHAT, json=BODY).status_code == 401
        assert [model.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 401]
        model.http.headers.update({"x-cache-token": "secret", "host": "models.example"})
        for key in "ab":
            model.http.post(CHAT, json=BODY, headers={"authorization": key})
        assert 'cache="model"' in model.http.get("/metrics").text
    assert model.salts[0] == model.salts[1] is not None


def test_the_token_may_be_the_api_key():
    with served(token="secret") as model:
        sdk = openai.OpenAI(base_url=model.url + "/v1", api_key="secret", max_retries=0)
        assert sdk.chat.completions.create(**BODY).choices[0].message.content == "Hi there"
        with pytest.raises(openai.AuthenticationError, match="as the API key"):
            sdk.with_options(api_key="other").chat.completions.create(**BODY)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "user", "content": ""}] * 20_000}, "messages"),
        ({"tools": TOOLS * 20_000}, "tools"),
    ],
)
def test_an_endless_list_is_refused_before_the_model_sees_it(fields, param):
    with served(max_body=10**7) as model:
        error = model.http.post(CHAT, json=BODY | fields).json()["error"]
    assert error["param"] == param and "20,000 items" in error["message"] and not model.checked


@pytest.mark.parametrize("stream", [False, True])
def test_answers_are_replayed_only_on_request_and_for_the_same_weights(model, stream):
    def kinds(server):
        replies = [server.http.post(CHAT, json=BODY | {"stream": stream}) for _ in range(2)]
        assert all(" there" in reply.text for reply in replies)
        return [reply.headers["x-response-cache"] for reply in replies], len(server.requests)

    assert kinds(model) == (["miss", "miss"], 2)
    responses, retrained = ResponseCache("memory://"), Scripted()
    retrained.fingerprint = "other weights"
    for one in (Scripted(), retrained):
        with served(one, responses):
            assert kinds(one) == (["miss", "exact"], 1)


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_a_hang_up_stops_its_generation(stream, replays):
    with served(responses=ResponseCache("memory://") if replays else None) as model, ExitStack() as stack:

        def ask(text):
            connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", model.port)))
            connection.request("POST", CHAT, json.dumps(saying(text, stream=stream)))
            until(lambda: model.checked and model.checked[-1].messages[0]["content"] == text)
            return connection

        running = ask("forever")
        until(lambda: model.requests)
        queued = ask("queued")
        assert model.http.post(CHAT, json=BODY).json()["error"]["code"] == "queue_full"
        queued.close()
        # The model refuses this one, but only once there is room in the queue.
        until(lambda: model.http.post(CHAT, json=saying("a" * 101)).status_code == 400)
        assert not model.ended
        running.close()
        until(lambda: model.ended)
        assert model.http.post(CHAT, json=BODY).is_success
    assert model.ended == ["forever", "Hello"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://site.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "site.example:8080", "origin": "http://site.example:8080"}, 403),
        ({"host": "localhost.site.example"}, 403),
        ({"host": "127.0.0.1.site.example"}, 403),
        ({"host": "[::1"}, 403),
        ({"host": "localhost:8080", "origin": "http://localhost:8080"}, 200),
        ({"host": "[::1]:8080"}, 200),
    ],
)
def test_a_web_page_from_elsewhere_is_refused(model, headers, status):
    assert model.http.post(CHAT, json=BODY, headers=headers).status_code == status
    assert model.http.get("/metrics", headers=headers).status_code == status
    assert len(model.requests) == (status == 200)


def test_a_models_identity_follows_its_files_and_settings_but_not_its_name(tmp_path):
    def identity(name, template="a", dtype=None):
        (folder := tmp_path / name).mkdir()
        (folder / "model.safetensors").write_text("weights")
        (folder / "chat_template.jinja").write_text(template)
        return model_identity(str(folder), Digests("memory://"), dtype)

    assert identity("one") == identity("copy")
    assert len({identity("plain"), identity("edited", "b"), identity("halved", dtype="float16")}) == 3


def test_shutdown_flushes_the_kv(monkeypatch):
    with served() as model:
        monkeypatch.setattr(model.cache, "flush", lambda: model.ended.append("flushed"))
        model.http.post(CHAT, json=BODY)
    assert model.ended == ["Hello", "flushed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either --upstream URL or --model"),
        ("--model m --upstream http://localhost", "either --upstream URL or --model"),
        ("--upstream http://localhost --max-queue 3", "--max-queue needs --model"),
        ("--model m --semantic", "add --replay"),
    ],
)
def test_options_that_would_do_nothing_are_refused(options, message):
    result = CliRunner().invoke(main, ["serve", *options.split()])
    assert result.exit_code
    assert message in result.output


@pytest.mark.slow
def test_langchain(model):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="m", api_key="key", base_url=model.url + "/v1", stream_usage=True)
    first, *rest = chat.stream("Hello")
    streamed = sum(rest, first)
    assert (streamed.content, streamed.usage_metadata["input_token_details"]["cache_read"]) == ("Hi there", 3)
    answer = chat.bind_tools(TOOLS).invoke("Hello")
    assert [call["args"] for call in answer.tool_calls] == [{"day": 0}, {"day": 1}]
    assert chat.invoke(["Hello", answer, ToolMessage("Rain", tool_call_id="call_0")]).content == "Hi there"
    assert model.requests[-1].messages[1]["tool_calls"][1]["function"]["arguments"] == '{"day": 1}'


@pytest.mark.slow
def test_the_javascript_sdk(model):
    if not (shutil.which("node") and (JAVASCRIPT / "node_modules").exists()):
        (pytest.fail if os.environ.get("REQUIRE_NODE") else pytest.skip)(
            "Run npm install in tests/javascript."
        )
    printed = subprocess.check_output(["node", JAVASCRIPT / "chat.js", model.url + "/v1"], timeout=120)
    assert json.loads(printed) == ["Hi there", "Hi there", "weather", 3, "n"]
