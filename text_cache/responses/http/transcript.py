"""The server-sent events of one answer, as they arrive."""

import json
import re
from typing import Any

from text_cache.responses import store
from text_cache.responses.answer import Answer

_EVENT_END = re.compile(rb"\r\n\r\n|\n\r\n|\n\n|\r\r")
_OVERLAP = 3  # So many bytes of an event's end may have come with earlier chunks.
_LAST_EVENTS = ("done", "message_stop", "response.completed", "response.incomplete", "response.failed")
_HEARTBEATS = (b"ping", b"heartbeat", b"keepalive", b"keep-alive")


class Transcript:
    """A transcript records events up to a size limit, and then only looks for the usage and the end."""

    def __init__(self, choices: int) -> None:
        self.events: list[str] = []
        self.usage: dict[str, Any] = {}
        self.answer = Answer()
        self.is_finished = False
        self.max_bytes = store.MAX_RESPONSE_BYTES
        self._choices = choices
        self._is_chat = False
        self._size = 0
        self._rest = bytearray()

    @property
    def has_finish_reason(self) -> bool:
        """Tell whether only the usage and the closing event are still to come."""
        return not self.answer.is_too_large and self.answer.has_ended(self._choices)

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > self.max_bytes and not self.answer.is_too_large:
            self.events, self.answer = [], Answer(is_too_large=True)
        start, searched = 0, max(len(self._rest) - _OVERLAP, 0)
        self._rest += chunk
        for end in _EVENT_END.finditer(self._rest, searched):
            self._take(self._rest[start : end.start()])
            start = end.end()
        if len(self._rest) - start > self.max_bytes:
            start = len(self._rest) - _OVERLAP
        del self._rest[:start]

    def close(self) -> None:
        """Note that the body has ended without an error of the transport."""
        if self.is_finished:
            return
        if last := self._rest.strip():
            self.answer.has_failed |= not last.startswith(b":") and b"data:" not in last
            self._take(last)
        # Many servers never send Chat's `[DONE]`. The other protocols' last events are part of the answer.
        self.answer.has_failed |= not (self.is_finished or (self._is_chat and self.has_finish_reason))
        self.is_finished = True

    def _take(self, event: bytearray) -> None:
        lines = event.splitlines()
        names = [line[6:].strip() for line in lines if line.startswith(b"event:")]
        data = [line[5:].strip() for line in lines if line.startswith(b"data:") or line == b"data"]
        self.answer.has_failed |= b"error" in names
        text = b"\n".join(data).strip()
        is_named_heartbeat = any(name in _HEARTBEATS for name in names)
        if not text.startswith(b"{") and (is_named_heartbeat or (data and not text)):
            return  # Left out of a replay, because some SDKs fail on data that isn't JSON.
        try:
            if not self.answer.is_too_large:
                self.events.append(event.decode() + "\n\n")
            if text:
                self._read(text)
        except (ValueError, AttributeError, TypeError, KeyError, RecursionError):
            self.answer.has_failed = True  # The SDK has its own say on that.

    def _read(self, data: bytes) -> None:
        event: Any = {"type": "done"} if data.startswith(b"[DONE]") else json.loads(data)
        if not self.answer.is_too_large:
            self.answer.read_event(event)
        usage = (event.get("message") or event.get("response") or event).get("usage") or {}
        self.usage |= {name: value for name, value in usage.items() if value is not None}
        self._is_chat |= "choices" in event
        self.is_finished |= event.get("type") in _LAST_EVENTS and self.answer.has_ended()


def answer_in_events(events: list[str]) -> Answer:
    """Read a stream that was stored."""
    transcript = Transcript(1)
    transcript.feed("".join(events).encode())
    transcript.close()
    return transcript.answer
