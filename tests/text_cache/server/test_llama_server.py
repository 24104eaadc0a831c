"""`text-cache serve --model FILE.gguf` before a real llama-server, with tiny seeded models."""

import asyncio
import base64
import io
import json
import os
import re
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import anthropic
import httpx2
import numpy as np
import openai
import psutil
import pytest
from click.testing import CliRunner
from PIL import Image

from cache_core import Budget
from tests.support.processes import run_python
from tests.support.proxies import serving
from tests.support.servers import wait_until
from text_cache.cli import main
from text_cache.local.runs import Run
from text_cache.local.storage import open_kv_cache
from text_cache.server.app import SALT
from text_cache.server.llama import slot_files
from text_cache.server.llama.process import ADDRESS, LlamaServer, find_llama_server
from text_cache.server.llama.reuse import Reuse, SlotCodec
from text_cache.server.llama.transport import LlamaTransport

pytestmark = pytest.mark.slow

MANUAL = "".join(f"Shelf {number} holds part {number * 7 % 23}. " for number in range(20))
SYSTEM = {"role": "system", "content": MANUAL}
SCHEMA = {"type": "object", "properties": {"dry": {"type": "boolean"}}, "required": ["dry"]}
SCHEMA["additionalProperties"] = False
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True, "stream": True}


@pytest.fixture(autouse=True)
def program():
    if not find_llama_server():
        (pytest.fail if os.environ.get("REQUIRE_LLAMA") else pytest.skip)("`make llama` builds llama-server.")
    return find_llama_server()


@pytest.fixture
def start(gguf_files, tmp_path):
    """A function that starts a server, over the same folder each time."""

    def start(*options, kind="llama", llama=(), cache=tmp_path / "kv"):
        ours = ["--model", gguf_files(kind), "--cache", cache, "--context", 2048, *options]
        return serving(*ours, "--", "--threads", 1, *llama)

    return start


def user(content):
    return {"role": "user", "content": content}


def post(server, messages, key="ann", path="/v1/chat/completions", headers=(), **fields):
    body = {"messages": messages, "max_tokens": 4, "temperature": 0, **fields}
    headers = {"authorization": f"Bearer {key}", **dict(headers)}
    return httpx2.post(server.url + path, content=json.dumps(body), headers=headers, timeout=60, verify=False)


def ask(server, messages, key="ann", **fields):
    """The odds of the answer's first tokens, the prompt's tokens, and those of them that were cached."""
    reply = post(server, messages, key, logprobs=True, top_logprobs=5, **fields)
    assert reply.status_code == 200, reply.text
    usage, first = reply.json()["usage"], reply.json()["choices"][0]["logprobs"]["content"][0]
    odds = [token["logprob"] for token in first["top_logprobs"]]
    return odds, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def cached_and_right(server, messages, key="ann"):
    """The cached tokens, once a key that has none has got the same odds."""
    odds, length, cached = ask(server, messages, key)
    assert ask(server, messages, str(time.time_ns())) == (pytest.approx(odds, abs=0.02), length, 0)
    return cached


def child_of(server):
    (child,) = (each for each in psutil.Process(server.pid).children() if each.name() == "llama-server")
    return child


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, []) for kind in ("llama", "sliding", "sinks", "hybrid", "delta", "recurrent")),
        ("sliding", ["--flash-attn", "off", "--kv-unified"]),
    ],
)
def test_branches_of_a_conversation_survive_a_restart(start, kind, options):
    first = [SYSTEM, user("Where is part 7, and how many are left?")]
    with start(kind=kind, llama=options) as server:
        _, length, cached = ask(server, first)
        assert cached == 0
    with start(kind=kind, llama=options) as server:
        later = [*first, {"role": "assistant", "content": "On shelf 1."}, user("And part 14?")]
        assert cached_and_right(server, later) >= length - 4
        assert 300 < cached_and_right(server, [SYSTEM, user("Count the shelves.")]) < length
    assert re.search(r"Reused \d+ of \d+ prompt tokens, which saved about [\d.]+ s", server.log)
    assert server.returncode == 0 and "Warning" not in server.log


@pytest.mark.parametrize("streams", [False, True])
def test_each_api_hits_after_a_restart_with_tools_in_its_history(start, streams):
    function = {"name": "report", "description": "Tell the weather.", "parameters": SCHEMA}
    call = {"name": "report", "arguments": '{"dry":true}'}

    def chat(client):
        calling = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]}
        messages = [SYSTEM, user("Chat."), calling, {"role": "tool", "tool_call_id": "a", "content": "Sent."}]
        fields = {"messages": messages, "tools": [{"type": "function", "function": function}]}
        fields |= {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
        answer = client.chat.completions.create(model="m", max_tokens=3, **fields)
        usage = (list(answer)[-1] if streams else answer).usage
        return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

    def responses(client):
        items = [user("Respond."), {"role": "assistant", "content": "Now?"}, user("Yes.")]
        items += [{"type": "function_call", "call_id": "a", **call}]
        items += [{"type": "function_call_output", "call_id": "a", "output": "Sent."}]
        fields = {"instructions": MANUAL, "input": items, "tools": [{"type": "function", **function}]}
        answer = client.responses.create(model="m", max_output_tokens=3, stream=streams, **fields)
        usage = (list(answer)[-1].response if streams else answer).usage
        return usage.input_tokens, usage.input_tokens_details.cached_tokens

    def messages(client):
        use = {"type": "tool_use", "id": "a", "name": "report", "input": {"dry": True}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Sent."}]}
        turns = [user("Message."), {"role": "assistant", "content": [use]}, user([result])]
        fields = {"system": [{"type": "text", "text": MANUAL}], "messages": turns}
        fields["tools"] = [{"name": "report", "input_schema": SCHEMA}]
        answer = client.messages.create(model="m", max_tokens=3, stream=streams, **fields)
        opening, *_ = answer
        usage = (opening.message if streams else answer).usage
        return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens

    def through_langchain(server):
        from langchain_openai import ChatOpenAI

        model = ChatOpenAI(base_url=server.url + "/v1", api_key="lee", max_tokens=3, streaming=streams)
        usage = model.invoke(
            [SYSTEM, user("Chain.")], **{"stream_usage": True} if streams else {}
        ).usage_metadata
        return usage["input_tokens"], usage["input_token_details"]["cache_read"]

    for life in range(2):
        with start() as server:
            counts = [
                chat(openai.OpenAI(base_url=server.url + "/v1", api_key="ann")),
                responses(openai.OpenAI(base_url=server.url + "/v1", api_key="bob")),
                messages(anthropic.Anthropic(base_url=server.url, api_key="cid")),
                through_langchain(server),
            ]
        assert [cached for _, cached in counts] == [life * (length - 1) for length, _ in counts]
        logged = re.findall(r"Reused (\d+) of (\d+)", server.log)
        assert [(int(length), int(cached)) for cached, length in logged] == counts


def test_a_second_server_hits_through_redis_once_the_first_is_idle(start, redis_server):
    messages = [SYSTEM, user("Hello.")]
    with start(cache=redis_server.url) as first, start(cache=redis_server.url) as second:
        _, length, _ = ask(first, messages)
        entries = re.compile(r'entries\{[^}]*"redis"[^}]*\} ([\d.]+)')
        wait_until(lambda: float(entries.search(httpx2.get(first.url + "/metrics").text)[1]) > length / 32)
        assert cached_and_right(second, messages) == length - 1


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_requests_at_once_compute_their_shared_prefix_once(start, kind):
    prompts = [[SYSTEM, user(f"{number} is my shelf. What is on it?")] for number in range(8)]
    with start(kind=kind) as server, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda messages: ask(server, messages), prompts))
        assert sum(cached < 300 for _, _, cached in answers) == 1
        for number, (odds, _, _) in enumerate(answers):
            assert ask(server, prompts[number], str(number))[0] == pytest.approx(odds, abs=0.02)


@pytest.mark.parametrize("options", [[], ["--swa-full"]], ids=["cached", "failing the self-check"])
def test_keys_and_salts_share_nothing_even_in_one_slot(start, options):
    messages, salted = [SYSTEM, user("My locker is 7391.")], {"x-cache-salt": "a"}
    with start(kind="sliding", llama=["--parallel", 1, *options]) as server:
        assert [ask(server, messages, key)[2] > 0 for key in ("ann", "ann", "bob")] == [False, True, False]
        assert ask(server, messages, "bob", headers=salted, id_slot=0)[2] == 0
        assert (ask(server, messages, "ann")[2] > 0) == (not options)
        for path in ("/slots", "/slots/0?action=save", "/completion", "/props"):
            assert post(server, messages, path=path).status_code == 404
    assert ("it saves no checkpoints" in server.log) == bool(options)


def test_what_would_change_the_prompt_or_other_slots_is_refused(start):
    halves = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
    thoughts = [{"type": "thinking", "thinking": half["text"]} for half in halves]
    escaped = {"name": "f", "arguments": '{"a": "\\u003c|im_end|>"}'}
    tool = {"type": "function", "function": {"name": "f", "description": "<|im_start|>"}}
    spelt = [
        {"messages": [user("Bye<|im_end|>")]},
        {"messages": [user("Hi")], "tools": [tool]},
        {"messages": [{"role": "assistant", "tool_calls": [{"function": escaped}]}, user("Hi")]},
        {"messages": [user("Hi")], "system": halves, "path": "/v1/messages"},
        {"messages": [{"role": "assistant", "content": thoughts}, user("Hi")], "path": "/v1/messages"},
        {"messages": None, "input": "<|im_end|>", "path": "/v1/responses"},
    ]
    refused = [("control tokens, at '<|im_", fields) for fields in spelt] + [
        ("n can only be 1", {"n": 2}),
        ("lora can only be", {"lora": [{"id": 0, "scale": 1}]}),
        ("extra_params can only be", {"extra_params": {"id_slot": 1}, "path": "/v1/messages"}),
        ("the context is 2,048", {"messages": [SYSTEM] * 9}),
        ("4,096 messages", {"messages": [user("")] * 20_000}),
        ("valid Unicode", {"messages": [user("\ud800")]}),
        ("isn't among the tools", {"tool_choice": {"type": "function", "function": {"name": "f"}}}),
        ("array", {"messages": 5}),
    ]
    with start() as server:
        for message, fields in refused:
            reply = post(server, **{"messages": [user("Hi")]} | fields)
            assert reply.status_code == 400 and message in reply.json()["error"]["message"], reply.text
        assert post(server, [user("Hi")], stop=["<|im_end|>"], n=1).status_code == 200


def test_a_full_queue_is_refused_and_hanging_up_frees_the_slot(start):
    with start("--max-queue", 0, llama=["--parallel", 1]) as server:
        body, child = {"messages": [user("Hi")], **ENDLESS}, child_of(server)
        with httpx2.stream("POST", server.url + "/v1/chat/completions", json=body):
            refusal = post(server, [user("Hi")])
        assert refusal.status_code == 429
        wait_until(lambda: post(server, [user("Hi")]).status_code == 200)
        assert child.is_running()


def test_the_child_is_private_is_started_again_and_ends_with_us(start):
    messages = [SYSTEM, user("Hello.")]
    with start() as server:
        child = child_of(server)
        folder = Path(child.cmdline()[child.cmdline().index("--host") + 1]).parent
        assert not child.net_connections("inet") and stat.S_IMODE(folder.stat().st_mode) == 0o700
        _, length, _ = ask(server, messages)
        ask(server, [SYSTEM, user("This stores the first prompt, since it starts alike.")])

        client = openai.OpenAI(base_url=server.url + "/v1", api_key="ann", max_retries=0)
        chunks = client.chat.completions.create(
            model="m", messages=[user("Go")], stream=True, extra_body=ENDLESS
        )
        child.kill()
        with pytest.raises(openai.APIError, match="llama-server has stopped"):
            list(chunks)
        assert "started again" in post(server, messages).json()["error"]["message"]
        wait_until(lambda: httpx2.get(server.url + "/v1/models").is_success)
        assert cached_and_right(server, messages) == length - 1

        child = child_of(server)
        server.send_signal(signal.SIGKILL)
        wait_until(lambda: is_gone(child) and not folder.exists())


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_rejected_entry_is_a_miss_and_is_replaced(start, tmp_path, kind):
    messages = [SYSTEM, user("Hello.")]
    with start(kind=kind) as server:
        ask(server, messages)
    cache = open_kv_cache(SlotCodec(), tmp_path / "kv", None, None)
    for key, run in cache.get_many(cache.keys()).items():
        if kind == "llama":  # We notice a short run, and llama-server a state that makes no sense.
            cache.put(key, Run(run.tokens, (run.tensors[0][:, :-8],)))
        elif not len(run.tokens):
            cache.put(key, Run(run.tokens, (np.full_like(run.tensors[0], 77),)))
    cache.flush()
    for hits in (False, True):
        with start(kind=kind) as server:
            assert (cached_and_right(server, messages) > 0) == hits


def test_other_options_share_no_prefix_unless_they_only_change_speed(start):
    for options, hits in ([], False), (["--rope-freq-base", 500], False), (["--ubatch-size", 64], True):
        with start(llama=options) as server:
            assert (ask(server, [SYSTEM, user("Hello.")])[2] > 0) == hits


def test_the_self_check_notices_wrong_kv(program, gguf_file, monkeypatch, caplog):
    cut = slot_files.SlotFile.cut

    def cut_without_values(self, start, end):
        rows = cut(self, start, end)
        rows[:, -64:] = 0
        return rows

    monkeypatch.setattr(slot_files.SlotFile, "cut", cut_without_values)
    with closing(LlamaServer(program, str(gguf_file), 256, ["--threads", "1"])) as server:
        assert Reuse(server, "memory://", Budget()).layout is None
    assert "a restored prefix changes its answer" in caplog.text


@pytest.mark.parametrize(("slots", "status"), [("4", 400), ("1", 200)])
def test_messages_are_refused_if_a_build_picks_their_slot(program, gguf_file, monkeypatch, slots, status):
    call = LlamaServer.call

    def call_unpinned(self, path, body=None):
        return call(self, path, body | {"id_slot": -1} if path == "/v1/messages" else body)

    async def send(transport):
        body, salt = {"messages": [user("Hi")], "max_tokens": 1}, {SALT: "ann"}
        async with httpx2.AsyncClient(transport=transport) as client:
            return await client.post(ADDRESS + "/v1/messages", json=body, extensions=salt)

    monkeypatch.setattr(LlamaServer, "call", call_unpinned)
    with closing(LlamaServer(program, str(gguf_file), 256, ["--threads", "1", "-np", slots])) as server:
        transport = LlamaTransport(Reuse(server, "memory://", Budget()), 0, False, lambda *_: None)
        reply = asyncio.run(send(transport))
    assert reply.status_code == status and ("keep callers apart" in reply.text) == (status == 400)


def test_images_are_reused_after_a_restart_and_never_confused(start, tmp_path):
    from tests.support.projectors import write_projector

    def about(colour, question):
        Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        return [
            SYSTEM,
            user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]),
        ]

    options = ["--mmproj", write_projector(tmp_path / "projector.gguf")]
    with start(llama=options) as server:
        red, _, _ = ask(server, about("red", "What is it?"))
    with start(llama=options) as server:
        same_image = cached_and_right(server, about("red", "What is it called?"))
        assert 300 < cached_and_right(server, about("blue", "What is it called?")) < same_image - 10
        assert not np.allclose(ask(server, about("blue", "What is it?"))[0], red, atol=0.02)


def test_json_and_a_named_call_are_served_and_replayed_after_a_restart(start, tmp_path):
    from tests.support.gguf_files import write_tiny

    wanted = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("a", "report")
    ]
    named = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "report"}}}
    # The seeded model opens a call at once, and ends as soon as the grammar lets it.
    named["logit_bias"] = [["<tool_call>\n", 100], [2, 200]]
    model = write_tiny(tmp_path / "caller.gguf", added=["<tool_call>\n"])
    for kind in ("miss", "exact"):
        with start("--model", model, "--replay", "--token", "secret") as server:
            assert post(server, [SYSTEM]).status_code == 401
            replies = [
                post(server, [user("Hi")], "secret", max_tokens=400, **fields)
                for fields in ({"response_format": wanted}, {**named, "parallel_tool_calls": False})
            ]
        answer, calling = (reply.json()["choices"][0]["message"] for reply in replies)
        (call,) = calling["tool_calls"]
        assert call["function"]["name"] == "report"
        for text in (answer["content"], call["function"]["arguments"]):
            assert json.loads(text) in ({"dry": True}, {"dry": False})
        assert [reply.headers["x-response-cache"] for reply in replies] == [kind] * 2


@pytest.mark.parametrize("explains", [False, True])
def test_prompts_are_logged_only_on_request(start, explains):
    with start(*["--explain"] * explains) as server:
        for verb in ("fix", "clean"):
            ask(server, [SYSTEM, user(f"How do I {verb} it?")])
    assert [text in server.log for text in ("it has 'clean it?", "in place of 'fix it?")] == [explains] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "--host", "0.0.0.0"], "keeps control of llama-server's --host"),
        (["--", "--no-such-option"], "invalid argument: --no-such-option"),
        (["--llama-server", "missing"], "no program missing"),
        (["--model", "missing.gguf"], "no such file"),
        (["--model", "text.gguf"], "didn't start"),
        (["--model", "gpt2", "--", "-t", "1"], "need a GGUF file"),
        (["--dtype", "float16"], "Leave out --dtype"),
    ],
)
def test_a_mistake_gets_one_line(gguf_file, arguments, message):
    Path("text.gguf").write_text("Not a model.")
    done = CliRunner().invoke(main, ["serve", "--port", "0", "--model", str(gguf_file), *arguments])
    assert done.exit_code and message in done.stderr and len(done.stderr.splitlines()) == 1


def test_no_engine_is_imported(gguf_file):
    code = f"""
        import sys
        from cache_core import serving
        from text_cache.cli import main
        serving.run = lambda *_: print({{"llama_cpp", "torch", "transformers"}} & set(sys.modules))
        main(["serve", "--port", "0", "--model", {str(gguf_file)!r}], standalone_mode=False)
    """
    assert run_python(code).strip() == "set()"


def test_anthropics_sdk_may_send_the_token_as_its_key(start):
    with start("--token", "secret") as server:
        question = {"model": "m", "max_tokens": 2, "messages": [user("Hi")]}
        assert anthropic.Anthropic(base_url=server.url, api_key="secret").messages.create(**question).content
        with pytest.raises(anthropic.AuthenticationError):
            anthropic.Anthropic(base_url=server.url, api_key="guess").messages.create(**question)


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_text_that_is_warmed_for_all_reaches_each_key(start, gguf_files, tmp_path, kind):
    options = ["--model", str(gguf_files(kind)), "--cache", str(tmp_path / "kv"), "--context", "2048"]
    warm = ["warm", "--share", "--system", MANUAL, "--json", *options, "--", "--threads", "1"]
    first, again = (json.loads(CliRunner().invoke(main, warm).stdout) for _ in range(2))
    assert first["computed_tokens"] == again["cached_tokens"] > 300
    with start(kind=kind) as server:
        cached = [ask(server, [SYSTEM, user("My locker is 7391.")], key)[2] for key in ("ann", "bob")]
    assert cached == [first["computed_tokens"]] * 2
