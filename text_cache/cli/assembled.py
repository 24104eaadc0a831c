"""Timed answers to prompts that are made of documents or modules, which only transformers runs."""

import time
from collections.abc import Callable
from typing import Any

import transformers

from text_cache.cli.assistant import Answer, Assistant
from text_cache.local.transformers import upstream
from text_cache.local.transformers.chat import TransformersChat
from text_cache.local.transformers.documents.assembly import AssembledPrompt, Assembler
from text_cache.local.transformers.lm import CachedLM
from text_cache.local.usage import Usage


class _Streamer(transformers.TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # Of the prompt, and then of each token.
        self.pieces: list[str] = []
        self._show = show

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.pieces.append(text)
        self._show(text)


def lm_of(assistant: Assistant) -> CachedLM:
    assert isinstance(assistant.model, TransformersChat)
    return assistant.model.lm


def answer_from(
    assistant: Assistant,
    source: Assembler,
    prompt: AssembledPrompt,
    show: Callable[[str], None],
    max_new_tokens: int,
    temperature: float,
) -> Answer:
    lm = lm_of(assistant)
    room = upstream.plain_positions(lm.model) - len(prompt) + 1
    streamer = _Streamer(lm.tokenizer, show)
    usages: list[Usage] = []
    sampling: dict[str, Any] = {"temperature": max(temperature, 1e-4)} if temperature else {}
    start = time.perf_counter()
    source.generate(
        prompt,
        salt=assistant.salt,
        on_usage=usages.append,
        streamer=streamer,
        max_new_tokens=min(max_new_tokens, room),
        do_sample=temperature > 0,
        num_beams=1,
        **sampling,
    )
    return Answer("".join(streamer.pieces), usages[0], streamer.times[1] - start)
