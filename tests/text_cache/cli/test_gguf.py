"""The commands, with a tiny seeded GGUF file."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.processes import run_python
from text_cache.cli import main

SYSTEM = "You work in a café, where coffee costs 3 euros and tea costs 2."


@pytest.fixture
def run(gguf_file):
    return lambda command, *more, stdin=None: CliRunner().invoke(
        main, [command, "--model", str(gguf_file), *more], stdin
    )


def test_a_warmed_system_text_serves_generate_and_a_changed_one_is_explained(run):
    warmed = json.loads(run("warm", "--system", f"At 09:00. {SYSTEM}", "--json").stdout)
    hit = json.loads(run("generate", "--system", f"At 09:00. {SYSTEM}", "Hi", "--json").stdout)
    assert hit["cached_tokens"] == warmed["computed_tokens"] > 50
    share, place = run("generate", "--system", f"At 09:15. {SYSTEM}", "Hi").stderr.splitlines()
    assert re.match(r"1?\d% of the prompt was cached", share)
    assert re.search(r"At 09:': it has '15\. You.* in place of '00\. You", place)


def test_chat_reuses_earlier_turns(run):
    done = run("chat", "--max-new-tokens", "6", "--json", stdin="Name a fruit.\nAnother?\n")
    first, second = map(json.loads, done.stdout.splitlines())
    assert second["cached_tokens"] >= first["computed_tokens"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dtype", "float16"], "Leave out --dtype"),
        (["--document", "a.gguf"], "need a transformers model"),
        (["--context", "8"], "context is 8"),
        (["--model", "missing.gguf"], "no such file"),
        (["--model", "a.gguf"], "a.gguf"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, message):
    Path("a.gguf").write_text("Not a model.")
    done = run("generate", *arguments, "Hi")
    assert done.exit_code and message in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.slow
def test_the_demo_and_generate_import_no_torch(gguf_file):
    code = f"""
        import sys
        from text_cache.cli import main
        for command in (["demo"], ["generate", "Hi"]):
            main([*command, "--model", {str(gguf_file)!r}], standalone_mode=False)
        print({{"torch", "transformers"}} & set(sys.modules))
    """
    printed = run_python(code)
    assert len(re.findall(r"9\d% cached.*same next token: True", printed)) == 3
    assert printed.splitlines()[-1] == "set()"
