"""Turning messages into tokens, and tokens into a timed answer."""

import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from jinja2 import TemplateError

from cache_core import Budget
from text_cache.local.transformers import upstream
from text_cache.local.transformers.documents.assembly import AssembledPrompt, Assembler
from text_cache.local.transformers.documents.schema import Schema
from text_cache.local.transformers.kv.engine import Usage
from text_cache.local.transformers.kv.runs import shared_length
from text_cache.local.transformers.lm import CachedLM

Message = dict[str, str]


@dataclass(frozen=True)
class Answer:
    text: str
    cached_tokens: int
    computed_tokens: int
    first_token_seconds: float


def load_quietly(
    name: str, cache: str, budget: Budget | None = None, device: str | None = None, dtype: str | None = None
) -> CachedLM:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        place = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"The device {device!r} can't be used here. Try --device cpu.") from error
    # Most CPUs are slow at the 16-bit types that models are saved in.
    dtype = dtype or ("float32" if place.type == "cpu" else "auto")
    lm = CachedLM.from_pretrained(name, cache=cache, budget=budget, dtype=dtype, device=place)
    if lm.tokenizer is None or not lm.tokenizer("a", add_special_tokens=False).input_ids:
        raise ValueError(f"The model {name!r} has no tokenizer. Save one beside it.")
    return lm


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


class Assistant:
    def __init__(self, lm: CachedLM, system: str | None, salt: str | None) -> None:
        self.lm, self.salt = lm, salt
        self.system = system or None
        self.has_template = bool(lm.tokenizer.chat_template)

    def render(self, messages: list[Message]) -> list[int]:
        """Tokenise the whole prompt at once, because parts would tokenise differently at the joints."""
        tokenizer = self.lm.tokenizer
        if self.system:
            messages = [{"role": "system", "content": self.system}, *messages]
        if any(re.search("[\ud800-\udfff]", message["content"]) for message in messages):
            raise ValueError("The prompt is not UTF-8 text. Set your terminal, or save the file, as UTF-8.")
        if not self.has_template:
            return list(tokenizer("\n".join(message["content"] for message in messages)).input_ids)
        try:
            return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
        except TemplateError as error:
            raise ValueError(f"This model's chat template refuses the messages: {error}") from error

    def warm(self) -> Answer:
        """Store what all prompts with this system text start with."""
        one, other = (np.array(self.render([{"role": "user", "content": text}])) for text in ("A", "9"))
        return self._warmed(lambda: self.lm.prefill(one[: shared_length(one, other)], self.salt))

    def warm_modules(self, schema: Schema) -> Answer:
        return self._warmed(lambda: self.lm.modules(schema).warm(self.salt))

    def warm_documents(self, texts: Iterable[str]) -> Answer:
        return self._warmed(lambda: self.lm.documents(self.system or "").warm(texts, self.salt))

    def _warmed(self, warm: Callable[[], Any]) -> Answer:
        start = time.perf_counter()
        done = warm()
        self.lm.cache.flush()  # So that whatever follows the report finds it stored.
        return Answer("", done.cached_tokens, done.computed_tokens, time.perf_counter() - start)

    def answer(self, messages: list[Message], **decoding: Any) -> Answer:
        ids = torch.tensor([self.render(messages)], device=self.lm.model.device)
        context = upstream.context_length(self.lm.model)
        room = max(context - ids.shape[1], 1) if context else sys.maxsize
        return self._timed(
            partial(self.lm.generate, ids, attention_mask=torch.ones_like(ids)), room, **decoding
        )

    def answer_from(self, source: Assembler, prompt: AssembledPrompt, **decoding: Any) -> Answer:
        """Answer a prompt that is made of documents or modules."""
        room = upstream.plain_positions(self.lm.model) - len(prompt) + 1
        return self._timed(partial(source.generate, prompt), room, **decoding)

    def _timed(
        self,
        generate: Callable[..., Any],
        room: int,
        show: Callable[[str], None],
        max_new_tokens: int,
        temperature: float,
    ) -> Answer:
        streamer = _Streamer(self.lm.tokenizer, show)
        usages: list[Usage] = []
        start = time.perf_counter()
        generate(
            salt=self.salt,
            on_usage=usages.append,
            streamer=streamer,
            max_new_tokens=min(max_new_tokens, room),
            do_sample=temperature > 0,
            num_beams=1,
            **({"temperature": max(temperature, 1e-4)} if temperature else {}),
        )
        (usage,), seconds = usages, streamer.times[1] - start
        return Answer("".join(streamer.pieces), usage.cached_tokens, usage.computed_tokens, seconds)
