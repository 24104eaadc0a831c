"""Telling an answer that is worth replaying, in Chat Completions, Responses and Messages."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

_TEXTS = ("text", "output_text")
_NO_CONTENT = ("thinking", "redacted_thinking", "reasoning", "fallback", "mcp_list_tools", "mcp_tool_listing")

_STRUCTURE_FIELDS = ("tools", "functions", "mcp_servers", "structured_outputs", "guided_json")
_JSON_FORMATS = ("json_object", "json_schema", "json")
_RESPONSE_STATUSES = ("completed", "incomplete", "failed", "cancelled", "queued", "in_progress")

# The providers' finish reasons. Only an answer whose ending is good or cut off can be stored.
GOOD = frozenset(
    {
        *("stop", "stop_sequence", "end", "end_turn", "eos", "eos_token", "complete", "completed"),
        *("tool_calls", "tool_call", "tool_use", "function_call", "pause_turn", "compaction"),
    }
)
CUT_OFF = frozenset(
    {
        *("length", "model_length", "max_tokens", "max_output_tokens", "max_messages"),
        "model_context_window_exceeded",
    }
)
# Any other ending is a miss. These two lists only give it a plainer reason.
FILTERED = frozenset(
    {
        *("content_filter", "content_filtered", "refusal", "guardrail_intervened", "sensitive", "safety"),
        *("recitation", "blocklist", "prohibited_content", "spii"),
    }
)
FAILED = frozenset(
    {
        *("error", "failed", "abort", "cancelled", "queued", "in_progress", "insufficient_system_resource"),
        *("schema_enforcement_failed", "server_timeout", "reasoning_deadline_exceeded", "steered"),
        *("network_error", "function_call_filter", "malformed_function_call"),
    }
)
KNOWN = GOOD | CUT_OFF | FILTERED | FAILED

MAX_NAME_CHARACTERS = 40
MAX_NAMED_ENDINGS = 32  # In one process. Each becomes a counter, and a server may put an id in its endings.
_named_endings: set[str] = set()

# The marks around reasoning that a model writes into the text of its answer.
_TAGS = ("think", "thinking", "thought", "thoughts", "reasoning", "reflection", "scratchpad", "seed:think")
_CLOSING_MARKS = {
    **{f"<{tag}>": f"</{tag}>" for tag in _TAGS},
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
    "<|channel>thought": "<channel|>",
}
_FLAGS = re.IGNORECASE | re.ASCII
_OPENING = re.compile(rf"\s*({'|'.join(map(re.escape, _CLOSING_MARKS))})", _FLAGS)


@dataclass
class _ToolCall:
    id: object = None
    arguments: list[str] = field(default_factory=list)

    def add(self, arguments: object) -> None:
        if isinstance(arguments, str):  # Otherwise the provider has parsed them.
            self.arguments.append(arguments)


@dataclass
class Choice:
    """One of an answer's alternatives, put together from a body or from a stream's pieces."""

    endings: set[str] = field(default_factory=set)  # All, because a gateway may send "stop" after a bad one.
    is_refusal: bool = False
    _passages: list[list[str]] = field(default_factory=lambda: [[]])  # Texts, each as its pieces.
    _has_other_content: bool = False
    _calls: list[_ToolCall] = field(default_factory=list)
    _open_calls: dict[object, _ToolCall] = field(default_factory=dict)  # By their index in a stream.
    _calls_a_tool: bool = False

    def end(self, ending: object) -> None:
        if ending and ending != "null":  # Some servers spell it out in every chunk but the last.
            self.endings.add(_normalised_ending(ending))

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
            self._calls_a_tool |= kind == "tool_use" or "call_id" in block or kind == "function_call"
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
        self._calls_a_tool |= bool(calls)
        self._has_other_content |= bool(calls or message.get("audio") or message.get("images"))

    def is_empty(self) -> bool:
        return not (self._has_other_content or _without_reasoning(self._text()).strip())

    def has_valid_arguments(self) -> bool:
        """A tool without parameters may get no arguments at all."""
        texts = ("".join(call.arguments) for call in self._calls)
        return all(_is_json(text) for text in texts if text.strip())

    def has_valid_json(self) -> bool:
        """The JSON is the last text. A turn that calls a tool leaves it to a later turn."""
        text = next((text for text in map("".join, reversed(self._passages)) if text.strip()), "")
        return self._calls_a_tool or _is_json(text) or _is_json(_without_reasoning(text))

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


def _is_json(text: str) -> bool:
    try:
        json.loads(
            text, parse_int=str, parse_constant=_refuse_constant
        )  # Python's int() has a limit of digits.
    except (ValueError, RecursionError):
        return False
    return True


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}.")


@dataclass
class Answer:
    """What a body has said, or a stream's events so far."""

    choices: dict[object, Choice] = field(default_factory=dict)
    has_failed: bool = False
    is_too_large: bool = False  # Nothing else is kept of such a stream.
    _may_be_json_value: bool = False

    @classmethod
    def of(cls, body: Any) -> Self:
        """Data in no provider's form has no choices, and is taken to be sound."""
        answer = cls()
        if isinstance(body, str):
            answer._choice().read_content(body)
            # A caller's function may return one value out of the JSON that it asked for.
            answer._may_be_json_value = not _without_reasoning(body).lstrip().startswith(("{", "["))
        elif isinstance(body, dict):
            answer.has_failed = body.get("choices") == []
            try:
                answer._read_body(body)
            except (AttributeError, TypeError):  # The caller's own data, whose fields have the same names.
                return cls(has_failed=answer.has_failed or body.get("object") == "chat.completion")
            answer.has_failed |= _lacks_its_ending(body)
        return answer

    def read_event(self, event: dict[str, Any]) -> None:
        kind = event.get("type")
        self.has_failed |= kind in ("error", "response.failed")
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            self._read_response(event["response"])
        elif kind == "content_block_start":
            self._choice().read_block(event["content_block"], event.get("index"))
        elif kind == "content_block_delta":
            self._choice().read_block_delta(event["delta"], event.get("index"))
        elif kind == "message_delta":
            self._choice().end(event["delta"].get("stop_reason"))
        else:
            self._read_body(event)

    def has_ended(self, choices: int = 1) -> bool:
        """Tell whether there is nothing to wait for before the answer is judged."""
        ended = len(self.choices) >= choices and all(choice.endings for choice in self.choices.values())
        return ended or self.is_too_large

    def flaw(self, request: Mapping[str, Any], endings: Collection[str] = ()) -> str | None:
        """Return why the answer is not to be replayed, or None. `endings` are good ones besides ours."""
        choices = self.choices.values()
        given = {ending for choice in choices for ending in choice.endings} - set(
            map(_normalised_ending, endings)
        )
        if self.is_too_large:
            return "too large"
        if self.has_failed or given & FAILED:
            return "failed"
        if unknown := given - KNOWN:
            return _unknown_ending(min(unknown))
        if given & FILTERED or any(choice.is_refusal for choice in choices):
            return "filtered"
        if any(choice.is_empty() for choice in choices):
            return "empty"
        if given & CUT_OFF and _wants_structure(request):
            return "cut off"
        needs_json = _wants_json(request) and not self._may_be_json_value
        if all(
            choice.has_valid_arguments() and (not needs_json or choice.has_valid_json()) for choice in choices
        ):
            return None
        return "cut off" if given & CUT_OFF else "invalid JSON"

    def _choice(self, index: object = 0) -> Choice:
        if index not in self.choices:
            self.choices[index] = Choice()
        return self.choices[index]

    def _read_body(self, body: dict[str, Any]) -> None:
        self.has_failed |= bool(body.get("error")) or body.get("object") == "error"
        if isinstance(body.get("choices"), list):
            for position, choice in enumerate(body["choices"]):
                self.has_failed |= bool(choice.get("error"))
                if choice.keys() & {"message", "delta", "finish_reason"}:
                    self._read_chat_choice(choice, self._choice(choice.get("index", position)))
        elif _is_response(body):
            self._read_response(body)
        elif "stop_reason" in body and isinstance(body.get("content"), list):
            self._choice().read_content(body["content"])
            self._choice().end(body["stop_reason"])

    @staticmethod
    def _read_chat_choice(given: dict[str, Any], choice: Choice) -> None:
        message = given.get("delta") or given.get("message") or {}
        choice.read_chat_message(message, is_delta=bool(given.get("delta")))
        if not message.get("content"):
            choice.read_content(given.get("text"))
        choice.end(given.get("finish_reason"))

    def _read_response(self, body: dict[str, Any]) -> None:
        self.has_failed |= bool(body.get("error"))
        self._choice().read_content(body.get("output"))
        ending = body.get("status")
        if ending == "incomplete":
            ending = (body.get("incomplete_details") or {}).get("reason") or "length"
        self._choice().end(ending)


def _is_response(body: dict[str, Any]) -> bool:
    """Tell the Responses API's form from a caller's own data that has a status and an output."""
    if body.get("object") == "response":
        return True
    if "status" not in body or not isinstance(body.get("output"), list):
        return False
    return body["status"] in _RESPONSE_STATUSES or any(
        item.get("type") == "message" for item in body["output"]
    )


def _lacks_its_ending(body: dict[str, Any]) -> bool:
    """A provider's body has a field for the ending, which a caller's own data may leave out."""
    if isinstance(choices := body.get("choices"), list):
        default = body.get("object") != "chat.completion"
        return not all(choice.get("finish_reason", default) for choice in choices)
    return body.get("type") == "message" and not body.get("stop_reason", True)


def _formats(request: Mapping[str, Any]) -> list[Any]:
    formats = [request.get("response_format"), request.get("output_format")]
    for config in (request.get("text"), request.get("output_config")):
        if isinstance(config, dict):
            formats.append(config.get("format"))
    return list(filter(None, formats))


def _wants_structure(request: Mapping[str, Any]) -> bool:
    """Half a text is of some use, but half of a JSON object or of a tool's arguments is not."""
    return any(map(request.get, _STRUCTURE_FIELDS)) or any(
        form != {"type": "text"} for form in _formats(request)
    )


def _wants_json(request: Mapping[str, Any]) -> bool:
    guide = request.get("structured_outputs")
    if request.get("guided_json") or (
        isinstance(guide, dict) and any(map(guide.get, ("json", "json_object")))
    ):
        return True
    return any(isinstance(form, dict) and form.get("type") in _JSON_FORMATS for form in _formats(request))


def _normalised_ending(ending: object) -> str:
    """Return the ending in lower case, and a bad one without its detail: `content_filter: RECITATION`."""
    word = str(ending).strip().lower()
    head = word.partition(":")[0]
    return head if head in FILTERED or head in FAILED else word


def _unknown_ending(ending: str) -> str:
    """Return a reason that names the ending, and is fit to be a counter's name."""
    name = re.sub(r"[^ -~]", "?", ending[:MAX_NAME_CHARACTERS])
    if len(_named_endings) < MAX_NAMED_ENDINGS:
        _named_endings.add(name)
    return f"unknown ending: {name if name in _named_endings else '(others)'}"


def _without_reasoning(text: str) -> str:
    """Return what follows the reasoning that opens a text. A mark further on is part of the answer."""
    start = 0
    while opening := _OPENING.match(text, start):
        closing = re.compile(re.escape(_CLOSING_MARKS[opening[1].lower()]), _FLAGS).search(
            text, opening.end()
        )
        if not closing:
            return ""
        start = closing.end()
    if not start and "<think>" not in text:  # Some chat templates put the opening mark into the prompt.
        return text.split("</think>", 1)[-1]
    return text[start:]
