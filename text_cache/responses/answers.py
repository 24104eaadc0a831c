"""Telling an answer that is worth replaying, in Chat Completions, Responses and Messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

# Compatible servers have many words for a good ending, so it is the bad ones that are listed.
FILTERED = frozenset({"content_filter", "refusal", "guardrail_intervened"})
FAILED = frozenset(
    {
        *("error", "failed", "abort", "cancelled", "queued", "in_progress", "insufficient_system_resource"),
        *("schema_enforcement_failed", "server_timeout", "reasoning_deadline_exceeded", "steered"),
    }
)
CUT_OFF = frozenset(
    {"length", "max_tokens", "max_output_tokens", "max_messages", "model_context_window_exceeded"}
)
_NO_CONTENT = ("thinking", "redacted_thinking", "reasoning", "fallback", "mcp_list_tools", "mcp_tool_listing")
_STRUCTURE_FIELDS = (
    "tools",
    "functions",
    "mcp_servers",
    "output_format",
    "structured_outputs",
    "guided_json",
)


@dataclass
class _Choice:
    has_content: bool = False
    is_refusal: bool = False
    ending: str | None = None

    def read_content(self, content: Any) -> None:
        """A text, or blocks. Any block counts, but for thoughts and blank text."""
        if isinstance(content, str):
            self.has_content |= bool(content.strip())
        for block in content if isinstance(content, list) else ():
            kind = block.get("type")
            if kind in ("text", "output_text", "text_delta", "message"):
                self.read_content(block.get("content" if kind == "message" else "text"))
            elif kind == "refusal":
                self.is_refusal = True
            else:
                self.has_content |= kind not in _NO_CONTENT


@dataclass
class Answer:
    """What a body has said, or a stream's events so far."""

    choices: dict[object, _Choice] = field(default_factory=dict)
    has_failed: bool = False

    @classmethod
    def of(cls, body: Any) -> Self:
        """Data in no provider's form has no choices, and is taken to be sound."""
        answer = cls()
        if isinstance(body, str):
            answer._choice().read_content(body)
        elif isinstance(body, dict):
            answer.has_failed = body.get("choices") == []
            try:
                answer._read_body(body)
            except (AttributeError, TypeError):  # The caller's own data, whose fields have the same names.
                return cls(has_failed=answer.has_failed)
        return answer

    def read_event(self, event: dict[str, Any]) -> None:
        kind = event.get("type")
        self.has_failed |= kind == "error"
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            self._read_response(event["response"])
        elif kind == "content_block_start":
            self._choice().read_content([event["content_block"]])
        elif kind == "content_block_delta":
            self._choice().read_content(event["delta"].get("text"))
        elif kind == "message_delta":
            self._choice().ending = event["delta"].get("stop_reason") or self._choice().ending
        else:
            self._read_body(event)

    def has_ended(self, choices: int = 1) -> bool:
        return len(self.choices) >= choices and all(choice.ending for choice in self.choices.values())

    def flaw(self, request: Mapping[str, Any]) -> str | None:
        """Why nobody would want this answer again, or None."""
        choices = self.choices.values()
        endings = {str(choice.ending).lower() for choice in choices}
        if self.has_failed or endings & FAILED:
            return "failed"
        if endings & FILTERED or any(choice.is_refusal for choice in choices):
            return "filtered"
        if not all(choice.has_content for choice in choices):
            return "empty"
        return "cut off" if endings & CUT_OFF and _wants_structure(request) else None

    def _choice(self, index: object = 0) -> _Choice:
        return self.choices.setdefault(index, _Choice())

    def _read_body(self, body: dict[str, Any]) -> None:
        self.has_failed |= bool(body.get("error"))
        if isinstance(body.get("choices"), list):
            for position, choice in enumerate(body["choices"]):
                if choice.keys() & {"message", "delta", "finish_reason"}:
                    self._read_chat_choice(choice, self._choice(choice.get("index", position)))
        elif body.get("object") == "response" or ("status" in body and isinstance(body.get("output"), list)):
            self._read_response(body)
        elif "stop_reason" in body and isinstance(body.get("content"), list):
            self._choice().read_content(body["content"])
            self._choice().ending = body["stop_reason"]

    @staticmethod
    def _read_chat_choice(given: dict[str, Any], choice: _Choice) -> None:
        message = given.get("message") or given.get("delta") or {}
        choice.read_content(message.get("content") or given.get("text"))
        choice.has_content |= any(map(message.get, ("tool_calls", "function_call", "audio", "images")))
        choice.is_refusal |= bool(message.get("refusal"))
        choice.ending = given.get("finish_reason") or choice.ending

    def _read_response(self, body: dict[str, Any]) -> None:
        self.has_failed |= bool(body.get("error"))
        self._choice().read_content(body.get("output"))
        ending = body.get("status")
        if ending == "incomplete":
            ending = (body.get("incomplete_details") or {}).get("reason") or "length"
        self._choice().ending = ending


def _wants_structure(request: Mapping[str, Any]) -> bool:
    """Half a text is of some use, but half of a JSON object or of a tool's arguments is not."""
    holders = (request.get("text"), request.get("output_config"))
    formats = [
        request.get("response_format"),
        *(one.get("format") for one in holders if isinstance(one, dict)),
    ]
    return any(map(request.get, _STRUCTURE_FIELDS)) or any(one and one != {"type": "text"} for one in formats)
