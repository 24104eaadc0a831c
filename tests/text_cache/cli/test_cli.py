"""The commands, with the real GPT-2 and SmolLM2."""

import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.language import GPT2, SMOL, checked_prefill, tiny, tokenizer_of
from tests.support.processes import run_program, run_python
from text_cache import CachedLM
from text_cache.cli import main
from text_cache.local.transformers import loading

pytestmark = [pytest.mark.usefixtures("shared_models"), pytest.mark.slow]

SYSTEM = "You work in a café.\nCoffee costs 3 euros."


def run(*arguments, stdin=None):
    done = CliRunner().invoke(main, [*arguments, "--json"], stdin)
    assert done.exit_code == 0, done.output
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_demo():
    done = CliRunner().invoke(main, ["demo"])
    counts = re.findall(r"Computed (\d+) of (\d+) tokens, same next-token scores: True", done.stdout)
    assert counts == [("8", "417"), ("5", "416"), ("8", "417")], done.stderr
    assert not Path("default-cache").exists()
    assert "a system prompt of 409 tokens" in done.stdout

    Path("manual.txt").write_text(SYSTEM)
    warm, generate = map(shlex.split, re.findall(r"^  text-cache (.*)", done.stdout, re.MULTILINE))
    (warmed,), (answer,) = run(*warm), run(*generate, "--max-new-tokens", "1")
    assert answer["cached_tokens"] >= warmed["computed_tokens"] > 0


def test_a_warmed_system_file_serves_generate_which_answers_as_transformers_does():
    Path("system.txt").write_text(SYSTEM + "\n", encoding="utf-8-sig", newline="\r\n")
    (warmed,) = run("warm", "--system-file", "system.txt")
    (answer,) = run("generate", "--system", SYSTEM + "\n", "How much is coffee?", "--max-new-tokens", "8")
    tokenizer = tokenizer_of(SMOL)
    messages = [
        {"role": "system", "content": SYSTEM + "\n"},
        {"role": "user", "content": "How much is coffee?"},
    ]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    stock = loading.load(SMOL, {"dtype": "float32"})[0].generate(**inputs, max_new_tokens=8)
    length = inputs.input_ids.shape[1]
    assert answer["text"] == tokenizer.decode(stock[0, length:], skip_special_tokens=True)
    assert answer["cached_tokens"] == warmed["computed_tokens"] == length - answer["computed_tokens"] > 15


def test_chat_reuses_earlier_turns_with_their_answers():
    first, second = run("chat", "--max-new-tokens", "6", stdin="Name a fruit.\n\nAnother?\n")
    assert second["cached_tokens"] == first["computed_tokens"] + 5


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"], ["warm", "--system", "Hi"]])
def test_what_a_model_prints_stays_off_stdout(command, monkeypatch):
    tokenizer = tokenizer_of(SMOL)
    model = tiny(vocab_size=len(tokenizer))
    model.generation_config.eos_token_id = list(range(len(tokenizer)))
    model.register_forward_hook(lambda *_: print("A banner"))
    monkeypatch.setattr(loading, "load", lambda *_: (model, tokenizer, None))
    done = CliRunner().invoke(main, [*command, "--json"], "Hi\n")
    assert json.loads(done.stdout)["computed_tokens"] and "A banner" in done.stderr


def test_a_prefix_that_tokenises_differently_at_the_joint():
    lm = CachedLM.from_pretrained(GPT2, dtype="float32")
    lm.prefill(lm.tokenizer("Hello ").input_ids)
    assert checked_prefill(lm, lm.tokenizer("Hello world, hi", return_tensors="pt").input_ids, 1e-3) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", " "], "prompt is empty"),
        (["generate", "--model", "./missing", "Hi"], "Can't load the model"),
        (["generate", "--model", GPT2, "word " * 2000], "context is 1,024"),
        (["generate", "--device", "abacus", "Hi"], "can't be used here"),
        (["generate", "--system-file", "latin.txt", "Hi"], "latin.txt, line 1: this is not UTF-8"),
        (["generate", "--model", GPT2, "caf\udce9"], "not UTF-8"),
        (["warm", "--system", "Hi", "--share", "--salt", "a"], "no --salt"),
        (["warm"], "--system or --system-file"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    Path("latin.txt").write_text(SYSTEM, encoding="latin-1")
    done = CliRunner().invoke(main, arguments)
    assert done.exit_code and message in done.stderr and len(done.stderr.splitlines()) == 1


def test_help_and_stats_import_no_model_library():
    code = """
        import sys
        from text_cache.cli import main
        for arguments in (["--help"], ["generate", "--help"], ["cache", "stats"]):
            main(arguments, standalone_mode=False)
        print({"torch", "transformers"} & set(sys.modules))
    """
    assert run_python(code).splitlines()[-1] == "set()"
    assert "text-cache demo" in run_program("text-cache", "--help").stdout
