"""What answering a chat takes on either engine: from a request to tokens, and from tokens to events."""

import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from text_cache.local import messages as forms
from text_cache.local.chat_model import (
    ChatModel,
    ChatRequest,
    ContextExceeded,
    Finish,
    InvalidRequest,
    Part,
    Unsupported,
)
from text_cache.local.messages import Message, Tools
from text_cache.local.replies import MarkReader, Marks, Reader, Reply, thought_marks
from text_cache.local.runs import shared_length
from text_cache.local.usage import Usage

# For each token of the context. Real text has about 4, and tokenising a megabyte takes a second or more.
MAX_CHARACTERS = 128
BLOCK_CHARACTERS = 4_096
_USUAL_THOUGHT_MARKS = (
    Marks("<think>", "</think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)


@dataclass(frozen=True)
class Plan:
    request: ChatRequest
    prompt: list[int]
    max_tokens: int
    reader: Reader


class EngineChat(ChatModel):
    """An engine renders, tokenises, generates and decodes. The rest is the same for all."""

    vocabulary_size: int
    template: str  # Empty if the model has no chat template.
    special_tokens: dict[int, str]

    def check(self, request: ChatRequest) -> None:
        self._plan(request)

    def stream(
        self, request: ChatRequest, salt: str | None = None, cancelled: threading.Event | None = None
    ) -> Generator[Usage | Part | Finish, None, None]:
        plan, cancelled = self._plan(request), cancelled or threading.Event()
        if cancelled.is_set():
            return
        decode, reply = self._decoder(), Reply(request)
        count, has_ended = 0, False
        with closing(self._generate(plan, salt, cancelled)) as steps:
            for step in steps:
                if cancelled.is_set():
                    break
                if isinstance(step, Usage):
                    yield step
                    continue
                count += 1
                if not (has_ended := self._is_end(step)):
                    special = self.special_tokens.get(step)
                    yield from reply.add(plan.reader.feed(special or decode(step), bool(special)))
                if has_ended or reply.has_stopped or count == plan.max_tokens:
                    break
        if cancelled.is_set():
            return
        yield from reply.add(plan.reader.end(is_cut_off=not has_ended))
        yield from reply.end()
        is_whole = has_ended or reply.has_stopped
        yield Finish("length" if not is_whole else "tool_calls" if reply.calls else "stop", count)

    def warm(self, system: str, salt: str | None = None) -> Usage:
        """Compute and store what all prompts with this system text start with."""
        start = {"role": "system", "content": system}
        first, second = (
            self._plan(ChatRequest([start, {"role": "user", "content": c}])).prompt for c in "A9"
        )
        return self._prefill(first[: shared_length(np.array(first), np.array(second))], salt)

    def _plan(self, request: ChatRequest) -> Plan:
        forms.check_sampling(request, self.vocabulary_size)
        messages, tools = forms.template_messages(request.messages), forms.offered_tools(request)
        if tools and not self._reads_calls:
            raise Unsupported("tools", "This server can't use tools with this model.")
        if self.context:
            self._refuse_if_far_too_long(self._render(messages, tools), self.context)
        messages = forms.with_nothing_dropped(self._render, messages, tools)
        prompt = self._tokenise(messages, tools)
        if not prompt:
            raise InvalidRequest("messages", "The messages hold no text.")
        if self.context and len(prompt) >= self.context:
            raise ContextExceeded(len(prompt), self.context)
        reader = self._reader(messages, tools) if tools or request.split_thoughts else MarkReader()
        room = self.context - len(prompt) if self.context else sys.maxsize // 2
        return Plan(request, prompt, min(request.max_tokens or room, room), reader)

    def _refuse_if_far_too_long(self, text: str, context: int) -> None:
        """Count block by block and stop early, since llama.cpp's time is quadratic in the added tokens."""
        if len(text) > MAX_CHARACTERS * context:
            raise ContextExceeded(len(text), context, "characters")
        limit, tokens = 2 * context, 0  # A cut may add a few tokens, so the exact count decides nearer cases.
        if len(text) > max(limit, BLOCK_CHARACTERS):
            for start in range(0, len(text), BLOCK_CHARACTERS):
                tokens += self._count_tokens(text[start : start + BLOCK_CHARACTERS])
                if tokens > limit:
                    raise ContextExceeded(len(text), context, "characters")

    def _render(self, messages: list[Message], tools: Tools) -> str:
        if not self.template:
            return "\n".join(message["content"] for message in messages)
        try:
            return self._apply_template(messages, tools)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequest(
                "messages", f"This model's chat template refuses the messages: {error}"
            ) from error

    @cached_property
    def _thought_marks(self) -> Marks | None:
        # Some templates write no earlier thoughts, though their model thinks.
        usual = (
            marks
            for marks in _USUAL_THOUGHT_MARKS
            if any(mark in self.template for mark in marks) or self._count_tokens(marks.closing) == 1
        )
        return thought_marks(self._render) or next(usual, None)

    @property
    def _reads_calls(self) -> bool:
        return False

    def _reader(self, messages: list[Message], tools: Tools) -> Reader:
        return MarkReader(self._render(messages, tools), self._thought_marks)

    @abstractmethod
    def _apply_template(self, messages: list[Message], tools: Tools) -> str: ...

    @abstractmethod
    def _count_tokens(self, text: str) -> int: ...

    @abstractmethod
    def _tokenise(self, messages: list[Message], tools: Tools) -> list[int]:
        """Tokenise the whole prompt. Only the template's own text may become special tokens."""

    @abstractmethod
    def _generate(
        self, plan: Plan, salt: str | None, cancelled: threading.Event
    ) -> Generator[Usage | int, None, None]:
        """Yield the Usage and then tokens, until closed."""

    @abstractmethod
    def _prefill(self, tokens: list[int], salt: str | None) -> Usage: ...

    @abstractmethod
    def _decoder(self) -> Callable[[int], str]:
        """Return a function that gives the whole characters which each further ordinary token adds."""

    @abstractmethod
    def _is_end(self, token: int) -> bool: ...
