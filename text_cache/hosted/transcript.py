"""The server-sent events of one answer, as they arrive."""

import json
import re
from typing import Any

from text_cache.responses.answers import Answer

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_LAST_EVENTS = ("done", "message_stop", "response.completed", "response.incomplete", "response.failed")


class Transcript:
    def __init__(self, choices: int) -> None:
        self.events: list[str] = []
        self.usage: dict[str, Any] = {}
        self.answer = Answer()
        self.is_finished = False
        self._choices = choices
        self._rest = b""

    @property
    def has_finish_reason(self) -> bool:
        """Only the usage and the closing event are still to come."""
        return self.answer.has_ended(self._choices)

    def feed(self, chunk: bytes) -> None:
        *events, self._rest = _EVENT_END.split(self._rest + chunk)
        for event in events:
            try:
                self.events.append(event.decode() + "\n\n")
                lines = [line[5:].strip() for line in event.splitlines() if line.startswith(b"data:")]
                if lines:
                    self._read(b"\n".join(lines))
            except (ValueError, AttributeError, TypeError, KeyError):  # The SDK has its own say on that.
                self.answer.has_failed = True

    def _read(self, data: bytes) -> None:
        event: Any = {"type": "done"} if data.startswith(b"[DONE]") else json.loads(data)
        self.answer.read_event(event)
        usage = (event.get("message") or event.get("response") or event).get("usage") or {}
        self.usage |= {name: value for name, value in usage.items() if value is not None}
        self.is_finished |= event.get("type") in _LAST_EVENTS and self.answer.has_ended()
