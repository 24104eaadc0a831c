"""`demo`: a model answers two questions behind one long system prompt, and again in a new process."""

import multiprocessing
import shlex
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from typing import Any

import click

from cache_core.console import ModelCommand, print_result
from text_cache.local.chat import is_gguf, load_chat_model
from text_cache.local.usage import Usage

MODEL = "openai-community/gpt2"
SYSTEM = (
    "You answer questions about a camera store. "
    + "Returns are accepted within 30 days with a receipt. " * 40
)
QUESTIONS = (" Question: Can I return a lens?", " Question: Do you ship abroad?")


@click.command(cls=ModelCommand)
@click.option("--model", default=MODEL, help="A Hugging Face name, a folder or a .gguf file.")
def demo(model: str) -> None:
    """Show prefix reuse in a temporary cache, by default with GPT-2 (a 550 MB download)."""
    with tempfile.TemporaryDirectory() as folder:
        first, second = f"{folder}/first", f"{folder}/second"
        engine = _load(model, first)
        warmed, _ = engine.cached(SYSTEM)
        print_result(
            f"The model read a system prompt of {warmed.computed_tokens} tokens. What it computed from them\n"
            "(its attention keys and values) is now stored in a temporary folder.\n\n"
            "Two prompts start with that text, so only their questions are left to compute:"
        )
        engine.cache.flush()
        shutil.copytree(first, second)  # Before the questions are stored too.
        for question in QUESTIONS:
            print_result(_ask(engine, question))
        engine.cache.flush()
        print_result("\nA new process reads the stored system prompt from the folder:")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print_result(process.submit(_ask_again, model, second).result())
    # GPT-2 can't chat, so the next steps use those commands' own default model.
    option = "" if model == MODEL else f" --model {shlex.quote(model)}"
    print_result(
        "\nThe temporary folder has been deleted. Next, put a system prompt of your own in manual.txt.\n"
        "These commands keep what they compute in your cache folder:\n"
        f"  text-cache warm{option} --system-file manual.txt\n"
        f'  text-cache generate{option} --system-file manual.txt "Your question"'
    )


class _Transformers:
    compared = "next-token scores"

    def __init__(self, model: Any) -> None:
        self._lm, self.cache = model.lm, model.cache

    def cached(self, text: str) -> tuple[Usage, Any]:
        done = self._lm.prefill(self._lm.tokenizer(text).input_ids)
        return Usage(done.cached_tokens, done.computed_tokens), done.logits

    def agrees_uncached(self, text: str, logits: Any) -> bool:
        import torch

        with torch.no_grad():
            ids = self._lm.tokenizer(text, return_tensors="pt").input_ids
            return torch.allclose(
                logits, self._lm.model(ids, logits_to_keep=1).logits[:, -1], atol=1e-3, rtol=0
            )


class _Llama:
    compared = "next token"  # llama.cpp's scores depend on how a prompt is split into batches.

    def __init__(self, model: Any) -> None:
        from llama_cpp import Llama

        self._llm, self.cache = model.llm, model.cache
        self._stock = Llama(self._llm.model_path, n_ctx=model.context, verbose=False)

    def cached(self, text: str) -> tuple[Usage, Any]:
        usages: list[Usage] = []
        token = self._next_token(self._llm, text, on_usage=usages.append)
        return usages[0], token

    def agrees_uncached(self, text: str, token: Any) -> bool:
        self._stock.reset()
        return bool(token == self._next_token(self._stock, text))

    @staticmethod
    def _next_token(llm: Any, text: str, **options: Any) -> int:
        with closing(llm.generate(llm.tokenize(text.encode()), temp=0, **options)) as tokens:
            return int(next(tokens))


def _load(name: str, folder: str) -> _Transformers | _Llama:
    return (_Llama if is_gguf(name) else _Transformers)(load_chat_model(name, cache=folder, device="cpu"))


def _ask_again(name: str, folder: str) -> str:
    return _ask(_load(name, folder), QUESTIONS[0])


def _ask(engine: _Transformers | _Llama, question: str) -> str:
    start = time.perf_counter()
    usage, result = engine.cached(SYSTEM + question)
    middle = time.perf_counter()
    same = engine.agrees_uncached(SYSTEM + question, result)
    end = time.perf_counter()
    total = usage.cached_tokens + usage.computed_tokens
    return (
        f"{question.strip()}\n"
        f"  {100 * usage.cached_tokens // total}% cached. "
        f"Computed {usage.computed_tokens} of {total} tokens, "
        f"same {engine.compared}: {same}\n"
        f"  {1000 * (middle - start):.0f} ms with the cache, {1000 * (end - middle):.0f} ms without"
    )
