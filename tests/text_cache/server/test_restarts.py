"""`text-cache serve --model` on both engines, with tiny seeded models."""

import openai
import pytest

from tests.support.language import tiny
from tests.support.proxies import serving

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


def ask(server, messages, key="ann"):
    """The answer, the prompt's tokens, and those of them that were cached."""
    client = openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0, timeout=60)
    answer = client.chat.completions.create(model="m", messages=messages, max_tokens=6, temperature=0)
    usage = answer.usage
    return answer.choices[0].message.content, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


@pytest.mark.slow
def test_a_conversation_survives_a_restart(model_path, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options = ("--model", model_path, "--cache", tmp_path / "kv", "--context", 500)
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

    with serving(*options) as first:
        take_turn(first, "How do I reset it?")
        take_turn(first, "And then?")
        ask(first, [SYSTEM, {"role": "user", "content": "A private matter"}])
    with serving(*options, "--explain") as second:
        take_turn(second, "Is that all?")
        ask(second, [SYSTEM, {"role": "user", "content": "How do I clean it?"}])
        with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
            ask(second, [SYSTEM] * 20)
    assert (first.returncode, second.returncode) == (0, 0)
    assert "private" not in first.log
    assert "it has 'clean it?" in second.log
    assert "in place of 'reset it?" in second.log
