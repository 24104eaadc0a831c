"""Telling an answer that is worth replaying, in Chat Completions, Responses and Messages."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from text_cache.responses.choices import Choice
from text_cache.responses.endings import CUT_OFF, FAILED, FILTERED, KNOWN, normalized, unknown_ending
from text_cache.responses.thoughts import without_thoughts

_STRUCTURE_FIELDS = ("tools", "functions", "mcp_servers", "structured_outputs", "guided_json")
_JSON_FORMATS = ("json_object", "json_schema", "json")
_RESPONSE_STATUSES = ("completed", "incomplete", "failed", "cancelled", "queued", "in_progress")


@dataclass
class Answer:
    """What a body has said, or a stream's events so far."""

    choices: dict[object, Choice] = field(default_factory=dict)
    has_failed: bool = False
    is_too_large: bool = False  # Nothing else is kept of such a stream.
    _may_be_extract: bool = False

    @classmethod
    def of(cls, body: Any) -> Self:
        """Data in no provider's form has no choices, and is taken to be sound."""
        answer = cls()
        if isinstance(body, str):
            answer._choice().read_content(body)
            # A caller's function may return one value out of the JSON that it asked for.
            answer._may_be_extract = not without_thoughts(body).lstrip().startswith(("{", "["))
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
        given = {ending for choice in choices for ending in choice.endings} - set(map(normalized, endings))
        if self.is_too_large:
            return "too large"
        if self.has_failed or given & FAILED:
            return "failed"
        if unknown := given - KNOWN:
            return unknown_ending(min(unknown))
        if given & FILTERED or any(choice.is_refusal for choice in choices):
            return "filtered"
        if any(choice.is_empty() for choice in choices):
            return "empty"
        if given & CUT_OFF and _wants_structure(request):
            return "cut off"
        owes_json = _wants_json(request) and not self._may_be_extract
        if all(one.has_valid_arguments() and (not owes_json or one.has_valid_json()) for one in choices):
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
    return body["status"] in _RESPONSE_STATUSES or any(one.get("type") == "message" for one in body["output"])


def _lacks_its_ending(body: dict[str, Any]) -> bool:
    """A provider's body has a field for the ending, which a caller's own data may leave out."""
    if isinstance(choices := body.get("choices"), list):
        default = body.get("object") != "chat.completion"
        return not all(choice.get("finish_reason", default) for choice in choices)
    return body.get("type") == "message" and not body.get("stop_reason", True)


def _formats(request: Mapping[str, Any]) -> list[Any]:
    holders = [one for one in map(request.get, ("text", "output_config")) if isinstance(one, dict)]
    formats = [
        *map(request.get, ("response_format", "output_format")),
        *(one.get("format") for one in holders),
    ]
    return [one for one in formats if one]


def _wants_structure(request: Mapping[str, Any]) -> bool:
    """Half a text is of some use, but half of a JSON object or of a tool's arguments is not."""
    return any(map(request.get, _STRUCTURE_FIELDS)) or any(
        one != {"type": "text"} for one in _formats(request)
    )


def _wants_json(request: Mapping[str, Any]) -> bool:
    guide = request.get("structured_outputs")
    if request.get("guided_json") or (
        isinstance(guide, dict) and any(map(guide.get, ("json", "json_object")))
    ):
        return True
    return any(isinstance(one, dict) and one.get("type") in _JSON_FORMATS for one in _formats(request))
