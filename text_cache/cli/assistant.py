"""Timed answers behind one system text, from either engine."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

from text_cache.local.answering import EngineChat
from text_cache.local.chat import ChatRequest, Text
from text_cache.local.usage import Usage

Message = dict[str, str]


@dataclass(frozen=True)
class Answer:
    text: str
    usage: Usage
    first_token_seconds: float


class Assistant:
    def __init__(self, model: EngineChat, system: str | None, salt: str | None) -> None:
        self.model, self.system, self.salt = model, system or None, salt

    def warm(self, compute: Callable[[], Usage] | None = None) -> Answer:
        """Store the system text, or what `compute` computes."""
        start = time.perf_counter()
        usage = compute() if compute else self.model.warm(self.system or "", self.salt)
        self.model.cache.flush()  # So that whatever follows the report finds it stored.
        return Answer("", usage, time.perf_counter() - start)

    def answer(
        self,
        messages: Iterable[Message],
        show: Callable[[str], None],
        max_new_tokens: int,
        temperature: float,
    ) -> Answer:
        system = [{"role": "system", "content": self.system}] if self.system else []
        request = ChatRequest([*system, *messages], max_tokens=max_new_tokens, temperature=temperature)
        start = time.perf_counter()
        usage, pieces, seconds = Usage(0, 0), [], None
        with closing(self.model.stream(request, self.salt)) as events:
            for event in events:
                if isinstance(event, Usage):
                    usage = event
                    continue
                seconds = seconds or time.perf_counter() - start
                if isinstance(event, Text):
                    pieces.append(event.text)
                    show(event.text)
        return Answer("".join(pieces), usage, seconds or 0.0)
