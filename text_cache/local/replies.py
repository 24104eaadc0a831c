"""Finding thoughts, tool calls and stop strings in an answer that arrives in pieces."""

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from text_cache.local.chat_model import ChatRequest, InvalidRequest, Part, Text, Thought, ToolCall
from text_cache.local.messages import Render, Tools

_TAG = r"<[^<>]+>|\[/?[A-Z_]+\]"
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "Indeed"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "?", "parameters": _PARAMETERS}}
]


class Marks(NamedTuple):
    opening: str
    closing: str


class Reader(Protocol):
    def feed(self, piece: str, is_special: bool) -> Iterator[Part]:
        """Read a token's text. A special token that means nothing to the reader is left out."""

    def end(self, is_cut_off: bool) -> Iterator[Part]: ...


class Reply:
    """Applies the request to a reader's parts: stop strings end its text, and markup leaves no blanks."""

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self.calls = 0
        self.has_stopped = False
        self._text = self._thought = ""  # Held back: blanks, or what may be the start of a stop string.
        self._has_text = self._has_thought = self._has_markup = False
        self._is_between_parts = True

    def add(self, parts: Iterable[Part]) -> Iterator[Part]:
        for kind, group in groupby(parts, type):
            if self.has_stopped:
                return
            if kind is not Text:
                self._has_markup = self._is_between_parts = True
            if kind is ToolCall:
                for call in group:
                    self.calls += 1
                    if self._request.parallel_tool_calls or self.calls == 1:
                        yield call
                continue
            text = "".join(part.text for part in group if not isinstance(part, ToolCall))
            if shown := self._add_text(text) if kind is Text else self._add_thought(text):
                yield Text(shown) if kind is Text else Thought(shown)

    def end(self) -> Iterator[Text]:
        if self._text.strip() or not self._has_markup:
            shown = self._until_stop() + self._text
            yield from [Text(shown)] if shown else []

    def _add_thought(self, piece: str) -> str:
        text = self._thought + piece if self._has_thought else piece.lstrip()
        shown = text.rstrip()
        self._thought, self._has_thought = text[len(shown) :], self._has_thought or bool(shown)
        return shown

    def _add_text(self, piece: str) -> str:
        self._text += piece
        if self._is_between_parts and not self._text.strip():
            return ""
        if self._has_markup and not self._has_text:
            self._text = self._text.lstrip()
        self._has_text, self._is_between_parts = True, False
        return self._until_stop()

    def _until_stop(self) -> str:
        text, stops = self._text, self._request.stop
        if starts := [text.index(stop) for stop in stops if stop in text]:
            self.has_stopped, self._text = True, ""
            return text[: min(starts)]
        begun = (end for end in range(len(text)) if any(stop.startswith(text[end:]) for stop in stops))
        end = next(begun, len(text))
        self._text = text[end:]
        return text[:end]


class MarkReader:
    """Reads thoughts and JSON calls between their marks. What is no call of a known tool stays text."""

    def __init__(
        self, prompt: str = "", thoughts: Marks | None = None, calls: Marks | None = None, tools: Tools = None
    ) -> None:
        self._thoughts, self._calls, self._tools = thoughts, calls if tools else None, tools
        self._markup = "".join([*(thoughts or ()), *(self._calls or ())])
        self._unread = ""
        self._is_thinking = bool(thoughts and prompt.rstrip().endswith(thoughts.opening))
        # In the midst of prose, a thought's mark or a call without one is only being quoted.
        self._starts_line = self._starts_answer = True

    def feed(self, piece: str, is_special: bool) -> Iterator[Part]:
        if is_special and piece not in self._markup:
            self._starts_answer = True  # Llama may open a call with one, though its template doesn't.
        else:
            self._unread += piece
        return self._read(has_more=True, is_cut_off=False)

    def end(self, is_cut_off: bool) -> Iterator[Part]:
        return self._read(has_more=False, is_cut_off=is_cut_off)

    def _read(self, has_more: bool, is_cut_off: bool) -> Iterator[Part]:
        while text := self._unread:
            marks = self._expected_marks()
            mark = next(filter(text.startswith, marks), None)
            if not mark and has_more and any(expected.startswith(text) for expected in marks):
                return
            if mark and self._thoughts and mark in self._thoughts:
                self._unread, self._starts_line = text[len(mark) :], True
                self._is_thinking = mark == self._thoughts.opening
                yield Thought("")
                continue
            if mark and self._calls:
                opening, closing = self._calls
                calls, rest = self._leading_calls(self._calls, has_more or is_cut_off)
                if calls:
                    self._unread, self._starts_line = rest, True
                    yield from calls
                    continue
                is_unfinished = is_cut_off and opening and not (closing and closing in text)
                if calls is None and (has_more or is_unfinished):
                    return
            character, self._unread = text[0], text[1:]
            self._starts_line = character == "\n" or (self._starts_line and character.isspace())
            self._starts_answer &= self._is_thinking or character.isspace()
            yield Thought(character) if self._is_thinking else Text(character)

    def _expected_marks(self) -> list[str]:
        marks = [self._thoughts.opening] if self._thoughts and self._starts_line else []
        if self._thoughts and self._is_thinking:
            marks.append(self._thoughts.closing)
        elif self._calls and (self._calls.opening or self._starts_answer):
            marks.append(self._calls.opening or "{")
        return marks

    def _leading_calls(self, marks: Marks, is_partial: bool) -> tuple[list[ToolCall] | None, str]:
        """Return the calls that the unread text starts with, or None if it can't tell yet, and the rest."""
        calls: list[ToolCall] = []
        rest = self._unread.removeprefix(marks.opening)
        while (ahead := rest.lstrip(" \t\r\n,;")).startswith(("{", "[")):
            if marks.closing and ahead.startswith(marks.closing):
                break
            try:
                value, end = json.JSONDecoder().raw_decode(ahead)
            except (ValueError, RecursionError):
                if is_partial:
                    return None, rest
                break
            if not (found := tool_calls(value, self._tools)):
                break
            calls, rest = calls + found, ahead[end:]
        if marks.closing and ahead.startswith(marks.closing):
            return calls, ahead.removeprefix(marks.closing)
        if is_partial and marks.closing.startswith(ahead):
            return None, rest
        return ([] if marks.closing and ahead else calls), rest


def tool_calls(value: Any, tools: Tools) -> list[ToolCall]:
    """Read a call or a list of calls. If any of them is no call of a known tool, there are none."""
    names, calls = [tool["function"]["name"] for tool in tools or ()], []
    for call in value if isinstance(value, list) else [value]:
        match call.get("function", call) if isinstance(call, dict) else None:
            case {"name": name, **rest} if name in names:
                arguments = rest.get("arguments", rest.get("parameters")) if rest else {}
            case _:
                return []
        if not isinstance(arguments, dict):
            return []
        # Mistral's templates take back only ids of nine letters and digits.
        calls.append(ToolCall(secrets.token_hex(5)[:9], name, json.dumps(arguments, ensure_ascii=False)))
    return calls


def thought_marks(render: Render) -> Marks | None:
    """Have the template write a thought, and return what stands around it."""
    with suppress(InvalidRequest):
        prompt = render([_QUESTION], None)
        written = render([_QUESTION, _ANSWER | {"reasoning_content": "Hmm", "thinking": "Hmm"}], None)
        if found := re.search(rf"(.*({_TAG}))\s*Hmm\s*(\S.*?)\s*Indeed", written, re.DOTALL):
            return Marks(_beyond(prompt, found[1]).strip() or found[2], found[3])
    return None


def written_call(render: Render) -> str:
    """Have the template write the call `probe(a=1)`, and return that part of the prompt."""
    call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
    with suppress(InvalidRequest):
        said = render([_QUESTION, _ANSWER], PROBE_TOOLS)
        called = render([_QUESTION, _ANSWER | {"content": "", "tool_calls": [call]}], PROBE_TOOLS)
        end_of_turn = re.match(rf"\s*({_TAG}|\S*)", said.rpartition("Indeed")[2])
        written = _beyond(said, called)
        return written.partition(end_of_turn[1])[0] if end_of_turn and end_of_turn[1] else written
    return ""


def is_probe(parts: Iterable[Part]) -> bool:
    calls = [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]
    return calls == [("probe", '{"a": 1}')]


def call_marks(written: str) -> Marks | None:
    """Return what stands around a `written_call`, if it is JSON. A list's brackets belong to the JSON."""
    opening, brace, rest = written.partition("{")
    with suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(brace + rest)
        if is_probe(tool_calls(value, PROBE_TOOLS)) and "probe" not in opening:
            return Marks(opening.strip().rstrip("[ \n"), (brace + rest)[end:].strip().lstrip("] \n"))
    return None


def _beyond(known: str, text: str) -> str:
    """Return the text from where it differs from the known one, without cutting a tag."""
    pieces = [re.findall(f"{_TAG}|.", whole, re.DOTALL) for whole in (known, text)]
    return "".join(pieces[1][len(os.path.commonprefix(pieces)) :])  # noqa: RUF071 (these are not paths)
