"""`text-cache serve --model` on both engines, with tiny seeded models."""

import json

import openai
import pytest

from tests.support.language import tiny
from tests.support.proxies import serving, serving_in_thread
from text_cache.local.chat import load_chat_model

SYSTEM = {"role": "system", "content": "Answer in a word or two, and name the page of the manual. " * 2}
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"


@pytest.fixture(params=["llama.cpp", "transformers"])
def start(request, tmp_path):
    """A function that starts a server over the same folder each time."""
    if request.param == "llama.cpp":
        model = request.getfixturevalue("gguf_file")
        return lambda: serving("--model", model, "--cache", tmp_path / "kv", "--context", 500)
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, [], unk_token="?"))
    letters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=TEMPLATE).save_pretrained(tmp_path / "lm")
    tiny(vocab_size=128).save_pretrained(tmp_path / "lm")
    # A new process would spend many seconds on importing torch.
    return lambda: serving_in_thread(load_chat_model(tmp_path / "lm", cache=tmp_path / "kv", context=500))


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
        with pytest.raises(openai.BadRequestError, match="the context is 500"):
            ask(server, [SYSTEM] * 20)


@pytest.mark.slow
@pytest.mark.parametrize("explains", [False, True])
def test_prompts_are_logged_only_on_request(gguf_file, explains):
    with serving("--model", gguf_file, *["--explain"] * explains) as server:
        for verb in ("fix", "clean"):
            ask(server, [SYSTEM, {"role": "user", "content": f"How do I {verb} it?"}])
    assert server.returncode == 0
    assert [text in server.log for text in ("it has 'clean it?", "in place of 'fix it?")] == [explains] * 2


@pytest.mark.slow
def test_json_and_forced_calls_are_served_and_replayed_after_a_restart(gguf_file, tmp_path):
    schema = {"type": "object", "properties": {"dry": {"type": "boolean"}}, "required": ["dry"]}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "weather", "schema": schema}}
    tools = [{"type": "function", "function": {"name": "report", "parameters": schema}}]
    for kind in ("miss", "exact"):
        with serving("--model", gguf_file, "--cache", tmp_path, "--replay") as server:
            client = openai.OpenAI(base_url=server.url + "/v1", api_key="key", max_retries=0, timeout=60)
            replies = [
                client.chat.completions.with_raw_response.create(
                    model="m", messages=[SYSTEM], seed=1, **fields
                )
                for fields in ({"response_format": wanted}, {"tools": tools, "tool_choice": "required"})
            ]
        answer, call = (reply.parse().choices[0].message for reply in replies)
        for text in (answer.content, call.tool_calls[0].function.arguments):
            assert json.loads(text) in ({"dry": True}, {"dry": False})
        assert [reply.headers["x-response-cache"] for reply in replies] == [kind] * 2
