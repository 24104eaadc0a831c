"""Finding stop strings and tool calls in an answer that arrives in pieces."""

import json
import os
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

from text_cache.local.chat_model import Text, ToolCall, Unsupported
from text_cache.local.messages import Render

BARE_CALL = '{"name"'


class Until:
    """Lets text through up to the first of some marks, and holds back whatever may be the start of one."""

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks = marks
        self.held = ""
        self.found = False

    def feed(self, piece: str) -> str:
        text = self.held + piece
        if starts := [start for mark in self._marks if (start := text.find(mark)) >= 0]:
            self.found, end = True, min(starts)
        else:
            end = next(i for i in range(len(text) + 1) if self._may_start_a_mark(text[i:]))
        self.held = text[end:]
        return text[:end]

    def _may_start_a_mark(self, text: str) -> bool:
        return not text or any(mark.startswith(text) for mark in self._marks)


class Reader(Protocol):
    def feed(self, piece: str) -> Iterator[Text | ToolCall]: ...

    def end(self) -> Iterator[Text | ToolCall]: ...


class PlainReader:
    def feed(self, piece: str) -> Iterator[Text | ToolCall]:
        yield Text(piece)

    def end(self) -> Iterator[Text | ToolCall]:
        yield from ()


class JsonCallReader:
    """Reads calls that are JSON objects behind an opening. What is no call of a known tool stays text."""

    def __init__(self, opening: str, names: Collection[str]) -> None:
        self._text, self._names = Until([opening]), names

    def feed(self, piece: str) -> Iterator[Text | ToolCall]:
        yield Text(self._text.feed(piece))

    def end(self) -> Iterator[Text | ToolCall]:
        calls = [tool_call(value, self._names) for _, value in _objects(self._text.held)]
        if self._text.found and calls and all(calls):
            yield from filter(None, calls)
        else:
            yield Text(self._text.held)


def tool_call(value: Any, names: Collection[str]) -> ToolCall | None:
    match value:
        case {"name": str(name)} if name in names:
            if isinstance(arguments := value.get("arguments", value.get("parameters", {})), dict):
                # Mistral's templates take back only ids of nine letters and digits.
                return ToolCall(secrets.token_hex(5)[:9], name, json.dumps(arguments, ensure_ascii=False))
    return None


def call_opening(render: Render) -> str | None:
    """Have the template write a call, and return what it starts with, or None if it isn't JSON."""
    question = {"role": "user", "content": "?"}
    function = {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}},
    }
    tools = [{"type": "function", "function": function}]
    call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
    try:
        said = render([question, {"role": "assistant", "content": "Yes"}], tools)
        called = render([question, {"role": "assistant", "content": "", "tool_calls": [call]}], tools)
    except Unsupported:
        return None
    written = called[len(os.path.commonprefix([said, called])) :]  # noqa: RUF071 (these are not paths)
    for start, value in _objects(written):
        if (found := tool_call(value, ["probe"])) and found.arguments == '{"a": 1}':
            return written[:start].strip() or BARE_CALL
    return None


def _objects(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON object with its place, and end with None at a malformed one."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            yield start, None
            return
        yield start, value
