"""Telling a finished answer from a failed or broken one, in the three protocols."""

import json
import re
from typing import Any

PATHS = ("/chat/completions", "/responses", "/v1/messages")

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")


def is_finished(body: Any) -> bool:
    if not isinstance(body, dict) or body.get("error"):
        return False
    if isinstance(choices := body.get("choices"), list):
        return bool(choices) and all(_has_ended_well(choice) for choice in choices)
    return body.get("status") in ("completed", "incomplete") or bool(body.get("stop_reason"))


def _has_ended_well(choice: Any) -> bool:
    return isinstance(choice, dict) and choice.get("finish_reason") not in (None, "", "error")


class Transcript:
    """The server-sent events of one answer, as they arrive."""

    def __init__(self) -> None:
        self.events: list[str] = []
        self.usage: dict[str, Any] = {}
        self.is_finished = False
        self._rest = b""
        self._has_failed = self._has_reason = False

    def feed(self, chunk: bytes) -> None:
        *events, self._rest = _EVENT_END.split(self._rest + chunk)
        for event in events:
            try:
                self.events.append(event.decode() + "\n\n")
                lines = [line[5:].strip() for line in event.splitlines() if line.startswith(b"data:")]
                if lines:
                    self._read(b"\n".join(lines))
            except (ValueError, AttributeError, TypeError, KeyError):  # The SDK has its own say on that.
                self._has_failed = True

    def _read(self, data: bytes) -> None:
        event: Any = {"type": "done"} if data.startswith(b"[DONE]") else json.loads(data)
        kind = event.get("type")
        self._has_failed |= bool(event.get("error")) or kind in ("error", "response.failed")
        self._has_reason |= any(map(_has_ended_well, event.get("choices") or ()))
        self._has_reason |= kind == "message_delta" and bool(event["delta"].get("stop_reason"))
        usage = (event.get("message") or event.get("response") or event).get("usage") or {}
        self.usage |= {name: value for name, value in usage.items() if value is not None}
        if kind in ("response.completed", "response.incomplete") or (
            kind in ("done", "message_stop") and self._has_reason
        ):
            self.is_finished = not self._has_failed
