"""The Python in the README, the docs and the demos runs."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from tests.support.processes import ROOT
from yoloe_cache.cli import main

pytestmark = pytest.mark.usefixtures("shared_models")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {page: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
DEMOS = {
    "load_embeddings": "1 red circle, 1 blue square",
    "llm_prefix": "Computed 8 of 417 tokens, same next-token scores: True.*Computed 5 of 416 .*: True",
    "responses_before_lm": "Response hits: 1. Prefix hits: 1.",
    "prompt_modules": r"tokens of modules.\n\d\d+ tokens cached, \d\d computed: [^\n]+Kiyomizu-dera.\n"
    r"\d\d+ tokens cached, \d\d computed: Mira stays for 3 days.\n",
    "documents": r"of documents.\n\d+ tokens cached, [^\n]+Kiyomizu.*\d+ tokens cached, [^\n]+tart",
    "teaching": r"the text: 0\.[0-7]\d\nF1 once taught: (0\.9\d|1\.00)",
    "one_cache": r"kv: 40.0% of prompt tokens reused.*embeddings +3 .* 1 +3 +25%.*kv .* 1 +1 +-",
}


def page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, snippets in SNIPPETS.items() if snippets], ids=page_id)
def test_a_pages_snippets_run_in_order(page, capsys):
    Path("assets").symlink_to(ROOT / "assets")
    if page.name == "export.md":  # Its example reads what these commands write.
        for command in re.findall(r"^yoloe-cache (\w+ --model shapes .*)", page.read_text(), re.MULTILINE):
            main(shlex.split(command), standalone_mode=False)
        capsys.readouterr()
    exec("\n".join(SNIPPETS[page]), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings]


@pytest.mark.slow
@pytest.mark.parametrize(("demo", "expected"), DEMOS.items())
def test_demos(demo, expected, capsys):
    runpy.run_path(str(ROOT / "demos" / f"{demo}.py"), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)
