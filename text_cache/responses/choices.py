"""One of an answer's alternatives, put together from a body or from a stream's pieces."""

import json
from dataclasses import dataclass, field
from typing import Any, NoReturn

from text_cache.responses.endings import normalized
from text_cache.responses.thoughts import without_thoughts

_TEXTS = ("text", "output_text")
_NO_CONTENT = ("thinking", "redacted_thinking", "reasoning", "fallback", "mcp_list_tools", "mcp_tool_listing")


@dataclass
class _ToolCall:
    id: object = None
    arguments: list[str] = field(default_factory=list)

    def add(self, arguments: object) -> None:
        if isinstance(arguments, str):  # Otherwise the provider has parsed them.
            self.arguments.append(arguments)


@dataclass
class Choice:
    endings: set[str] = field(default_factory=set)  # All, because a gateway may send "stop" after a bad one.
    is_refusal: bool = False
    _passages: list[list[str]] = field(default_factory=lambda: [[]])  # Texts, each as its pieces.
    _has_other_content: bool = False
    _calls: list[_ToolCall] = field(default_factory=list)
    _open_calls: dict[object, _ToolCall] = field(default_factory=dict)  # By their index in a stream.
    _awaits_caller: bool = False

    def end(self, ending: object) -> None:
        if ending and ending != "null":  # Some servers spell it out in every chunk but the last.
            self.endings.add(normalized(ending))

    def read_content(self, content: Any) -> None:
        """Read a text, or a list of blocks."""
        if isinstance(content, str):
            self._passages[-1].append(content)
        for block in content if isinstance(content, list) else ():
            self.read_block(block)

    def read_block(self, block: dict[str, Any], index: object = None) -> None:
        kind = block.get("type")
        if kind in _TEXTS:
            self.read_content(block.get("text"))
        elif kind == "message":
            self._passages.append([])
            self.read_content(block.get("content"))
        elif kind == "refusal":
            self.is_refusal = True
        elif kind not in _NO_CONTENT:
            self._passages.append([])
            self._has_other_content = True
            self._awaits_caller |= kind == "tool_use" or "call_id" in block or kind == "function_call"
            if kind in ("function_call", "tool_use"):
                self._open_call(index).add(block.get("arguments", block.get("input")))
        if block.get("status") == "incomplete" and kind == "function_call":
            self.end("length")

    def read_block_delta(self, delta: dict[str, Any], index: object) -> None:
        self.read_content(delta.get("text"))
        if call := self._open_calls.get(index):
            call.add(delta.get("partial_json"))

    def read_chat_message(self, message: dict[str, Any], is_delta: bool) -> None:
        self.read_content(message.get("content"))
        self.is_refusal |= bool(message.get("refusal"))
        calls = list(message.get("tool_calls") or ())
        if message.get("function_call"):
            calls.append({"index": "function_call", "function": message["function_call"]})
        for call in calls:
            self._read_chat_call(call, is_delta)
        self._awaits_caller |= bool(calls)
        self._has_other_content |= bool(calls or message.get("audio") or message.get("images"))

    def is_empty(self) -> bool:
        return not (self._has_other_content or without_thoughts(self._text()).strip())

    def has_valid_arguments(self) -> bool:
        """A tool without parameters may get no arguments at all."""
        texts = ("".join(call.arguments) for call in self._calls)
        return all(is_json(text) for text in texts if text.strip())

    def has_valid_json(self) -> bool:
        """The JSON is the last text. A turn that calls a tool leaves it to a later turn."""
        text = next((text for text in map("".join, reversed(self._passages)) if text.strip()), "")
        return self._awaits_caller or is_json(text) or is_json(without_thoughts(text))

    def _text(self) -> str:
        return "".join(map("".join, self._passages))

    def _read_chat_call(self, given: dict[str, Any], is_delta: bool) -> None:
        function, index, call_id = given.get("function") or {}, given.get("index"), given.get("id")
        call = self._open_calls.get(index) if is_delta else None
        # Some servers give parallel calls one index, or none.
        if call is None or (function.get("name") and (call_id != call.id if call_id else index is None)):
            call = self._open_call(index, call_id)
        if given.get("type") != "custom":
            call.add(function.get("arguments"))

    def _open_call(self, index: object, call_id: object = None) -> _ToolCall:
        call = self._open_calls[index] = _ToolCall(call_id)
        self._calls.append(call)
        return call


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str, parse_constant=_refuse)  # Python's int() has a limit of digits.
    except (ValueError, RecursionError):
        return False
    return True


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}.")
