"""What answering a chat takes on either engine: from a request to tokens, and from tokens to events."""

import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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
    Json,
    Text,
    ToolCall,
    Unsupported,
)
from text_cache.local.messages import Message
from text_cache.local.replies import JsonCallReader, PlainReader, Reader, Until, call_opening
from text_cache.local.runs import shared_length
from text_cache.local.usage import Usage

Tools = Sequence[Json] | None

# For each token of the context. Real text has about 4, and tokenising a megabyte takes a second or more.
MAX_CHARACTERS = 128
BLOCK_CHARACTERS = 4_096


@dataclass(frozen=True)
class Plan:
    request: ChatRequest
    prompt: list[int]
    max_tokens: int
    grammar: str | None
    reader: Reader


class EngineChat(ChatModel):
    """An engine renders, tokenises, generates and decodes. The rest is the same for all."""

    vocabulary_size: int
    has_template: bool

    def check(self, request: ChatRequest) -> None:
        self._plan(request)

    def stream(
        self, request: ChatRequest, salt: str | None = None, cancelled: threading.Event | None = None
    ) -> Generator[Usage | Text | ToolCall | Finish, None, None]:
        plan, cancelled = self._plan(request), cancelled or threading.Event()
        if cancelled.is_set():
            return
        # The markup of a call may be made of special tokens, and a grammar counts them as text.
        decode = self._decoder(bool(plan.grammar) or not isinstance(plan.reader, PlainReader))
        text, count, calls, has_ended = Until(request.stop), 0, 0, False

        def shown(events: Iterable[Text | ToolCall]) -> Iterator[Text | ToolCall]:
            nonlocal calls
            for event in events:
                if isinstance(event, Text):
                    if piece := text.feed(event.text):
                        yield Text(piece)
                elif not text.found and (request.parallel_tool_calls or not calls):
                    calls += 1
                    yield event

        with closing(self._generate(plan, salt, cancelled)) as steps:
            for step in steps:
                if cancelled.is_set():
                    break
                if isinstance(step, Usage):
                    yield step
                    continue
                count += 1
                if not (has_ended := self._is_end(step)):
                    yield from shown(plan.reader.feed(decode(step)))
                if has_ended or text.found or count == plan.max_tokens:
                    break
        if cancelled.is_set():
            return
        yield from shown(plan.reader.end())
        if text.held and not text.found:
            yield Text(text.held)
        yield Finish("tool_calls" if calls else "stop" if has_ended or text.found else "length", count)

    def warm(self, system: str, salt: str | None = None) -> Usage:
        """Compute and store what all prompts with this system text start with."""
        start = {"role": "system", "content": system}
        one, other = (self._plan(ChatRequest([start, {"role": "user", "content": c}])).prompt for c in "A9")
        return self._prefill(one[: shared_length(np.array(one), np.array(other))], salt)

    def _plan(self, request: ChatRequest) -> Plan:
        forms.check_sampling(request, self.vocabulary_size)
        messages, schema = forms.template_messages(request.messages), forms.output_schema(request)
        functions, must_call = forms.callable_tools(request)
        tools = request.tools if functions else None
        if self.context:
            self._refuse_if_far_too_long(self._render(messages, tools), self.context)
        forms.check_nothing_is_ignored(self._render, messages, tools)
        prompt = self._tokenise(messages, tools)
        if not prompt:
            raise Unsupported("messages", "The messages hold no text.")
        if self.context and len(prompt) >= self.context:
            raise ContextExceeded(len(prompt), self.context)

        grammar: str | None = None
        reader: Reader = PlainReader()
        if schema is not None and functions:
            raise Unsupported("response_format", "A local model can't take response_format along with tools.")
        if schema is not None:
            grammar = self._answer_grammar(schema)
        elif must_call:
            grammar, reader = self._call_grammar(functions), JsonCallReader("{", functions)
        elif any(function.get("strict") for function in functions.values()):
            raise Unsupported("tools", "Tools can be strict only where tool_choice forces a call.")
        elif tools:
            reader = self._call_reader(list(functions), tools, messages)
        room = self.context - len(prompt) if self.context else sys.maxsize // 2
        return Plan(request, prompt, min(request.max_tokens or room, room), grammar, reader)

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
        if not self.has_template:
            return "\n".join(message["content"] for message in messages)
        try:
            return self._apply_template(messages, tools)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unsupported(
                "messages", f"This model's chat template refuses the messages: {error}"
            ) from error

    @cached_property
    def _call_opening(self) -> str | None:
        return call_opening(self._render)

    def _call_reader(self, names: list[str], tools: Sequence[Json], messages: list[Message]) -> Reader:
        if self._call_opening is None:
            raise Unsupported("tools", "This model calls tools in a form that can't be parsed here.")
        return JsonCallReader(self._call_opening, names)

    def _answer_grammar(self, schema: Json) -> str:
        raise Unsupported("response_format", "response_format needs grammars, which only GGUF models have.")

    def _call_grammar(self, functions: dict[str, Json]) -> str:
        raise Unsupported("tool_choice", "A tool_choice that forces a call needs a GGUF model's grammars.")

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
    def _decoder(self, with_special_tokens: bool) -> Callable[[int], str]:
        """Return a function that gives the whole characters which each further token adds."""

    @abstractmethod
    def _is_end(self, token: int) -> bool: ...
