"""`text-cache serve --model` on both engines, with tiny seeded models."""

import json
import time

import httpx2
import openai
import pytest
from click.testing import CliRunner

from tests.support.language import tiny
from tests.support.proxies import serving, serving_in_thread
from text_cache.cli import main
from text_cache.local.chat import SHARED_SALT, load_chat_model

SYSTEM = {"role": "system", "content": "Answer in a word or two, and name the page of the manual. " * 2}
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"


@pytest.fixture(params=["llama.cpp", "transformers"])
def model_path(request, tmp_path):
    if request.param == "llama.cpp":
        return request.getfixturevalue("gguf_file")
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, [], unk_token="?"))
    letters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=TEMPLATE).save_pretrained(tmp_path / "lm")
    tiny(vocab_size=128).save_pretrained(tmp_path / "lm")
    return tmp_path / "lm"


@pytest.fixture
def start(model_path, tmp_path):
    """A function that starts a server over the same folder each time."""
    if model_path.is_file():
        return lambda: serving("--model", model_path, "--cache", tmp_path / "kv", "--context", 512)
    # A new process would spend many seconds on importing torch.
    return lambda: serving_in_thread(load_chat_model(model_path, cache=tmp_path / "kv", context=512))


@pytest.fixture
def command(model_path, tmp_path):
    """A function that runs a command over the server's folder, and returns what it reports."""

    def run(*arguments):
        options = ["--model", str(model_path), "--cache", str(tmp_path / "kv"), "--context", "512", "--json"]
        done = CliRunner().invoke(main, [*arguments, *options])
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return run


def ask(server, messages, key="ann"):
    """The answer, the prompt's tokens, and those of them that were cached."""
    client = openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0, timeout=60)
    answer = client.chat.completions.create(model="m", messages=messages, max_tokens=6, temperature=0)
    usage = answer.usage
    return answer.choices[0].message.content, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


@pytest.mark.slow
def test_a_conversation_survives_a_restart(start):
    messages, computed_before = [SYSTEM], 0

    def take_turn(server, question):
        nonlocal computed_before
        messages.append({"role": "user", "content": question})
        text, prompt_tokens, cached = ask(server, messages)
        assert computed_before - 1 <= cached < prompt_tokens
        # Another key computes all of it, and gets the same answer.
        assert ask(server, messages, key=question) == (text, prompt_tokens, 0)
        messages.append({"role": "assistant", "content": text})
        computed_before = prompt_tokens

    with start() as server:
        take_turn(server, "How do I reset it?")
        take_turn(server, "And then?")
    with start() as server:
        take_turn(server, "Is that all?")
        with pytest.raises(openai.BadRequestError, match="the context is 512"):
            ask(server, [SYSTEM] * 20)


@pytest.mark.slow
def test_callers_share_only_what_was_warmed_for_all(start, command, tmp_path):
    system = {"role": "system", "content": f" {SYSTEM['content']}\n"}
    messages = [system, {"role": "user", "content": "My locker is number 7391."}]
    (tmp_path / "system.txt").write_text(system["content"])
    from_file = ["--system-file", str(tmp_path / "system.txt")]
    for salt in ([], ["--salt", "team"]):
        command("warm", *from_file, *salt)
    alone = command("generate", *from_file, messages[1]["content"], "--max-new-tokens", "6")

    with start() as server:

        def cached_with_no_key(salt):
            body, headers = {"messages": messages, "max_tokens": 1}, {"x-cache-salt": salt} if salt else {}
            reply = httpx2.post(server.url + "/v1/chat/completions", json=body, headers=headers)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached_with_no_key(salt) for salt in (None, "team", SHARED_SALT)] == [0, 0, 0]
        shared = command("warm", *from_file, "--share")["computed_tokens"]
        assert cached_with_no_key("new") == shared > 20
        length = alone["cached_tokens"] + alone["computed_tokens"]
        assert [ask(server, messages, key) for key in ("ann", "bob", "ann")] == [
            (alone["text"], length, cached) for cached in (shared, shared, length - 1)
        ]


@pytest.mark.parametrize(("ttl", "days_kept"), [("0", 3_000), ("30d", 29)])
def test_warm_sets_the_life_of_new_and_of_stored_kv(command, monkeypatch, ttl, days_kept):
    start, now = SYSTEM["content"], time.time
    command("warm", "--system", start)
    warm = ["warm", "--system", start + "Be kind to everybody who asks.", "--ttl", ttl]
    assert command(*warm)["cached_tokens"] > 20
    monkeypatch.setattr(time, "time", lambda: now() + days_kept * 86_400)
    assert command(*warm)["computed_tokens"] == 1
    monkeypatch.setattr(time, "time", lambda: now() + (days_kept + 31) * 86_400)
    assert bool(command(*warm)["cached_tokens"]) == (ttl == "0")
