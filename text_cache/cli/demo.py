"""`demo`: GPT-2 answers two questions behind one long system prompt, and again in a new process."""

import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

import click

from cache_core.console import ModelCommand, print_result
from cache_core.installs import needing_full_install

if TYPE_CHECKING:
    from text_cache.local.transformers.lm import CachedLM

MODEL = "openai-community/gpt2"
SYSTEM = (
    "You answer questions about a camera store. "
    + "Returns are accepted within 30 days with a receipt. " * 40
)
QUESTIONS = (" Question: Can I return a lens?", " Question: Do you ship abroad?")


@click.command(cls=ModelCommand)
def demo() -> None:
    """Show prefix reuse with GPT-2 (a 550 MB download), in a temporary cache."""
    with tempfile.TemporaryDirectory() as folder:
        first, second = f"{folder}/first", f"{folder}/second"
        lm = _load(first)
        warmed = lm.prefill(lm.tokenizer(SYSTEM).input_ids)
        print_result(f"Cached a system prompt of {warmed.computed_tokens} tokens.\n")
        lm.cache.flush()
        shutil.copytree(first, second)  # Before the questions are stored too.
        for question in QUESTIONS:
            print_result(_ask(lm, question))
        lm.cache.flush()
        print_result("\nIn a new process, with the system prompt read from disk:")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print_result(process.submit(_ask_again, second).result())


def _load(folder: str) -> "CachedLM":
    with needing_full_install("The demo"):
        from text_cache.cli.assistant import load_quietly

    return load_quietly(MODEL, folder, device="cpu")


def _ask_again(folder: str) -> str:
    return _ask(_load(folder), QUESTIONS[0])


def _ask(lm: "CachedLM", question: str) -> str:
    import torch

    ids = lm.tokenizer(SYSTEM + question, return_tensors="pt").input_ids
    start = time.perf_counter()
    ours = lm.prefill(ids)
    middle = time.perf_counter()
    with torch.no_grad():
        full = lm.model(ids, logits_to_keep=1).logits[:, -1]
    end = time.perf_counter()
    same = torch.allclose(ours.logits, full, atol=1e-3, rtol=0)
    return (
        f"{question.strip()}\n"
        f"  Computed {ours.computed_tokens} of {ours.cached_tokens + ours.computed_tokens} tokens, "
        f"same next-token scores: {same}\n"
        f"  {1000 * (middle - start):.0f} ms with the cache, {1000 * (end - middle):.0f} ms without"
    )
