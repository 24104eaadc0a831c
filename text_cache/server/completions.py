"""A model's events in the form of OpenAI's chat completions, whole or in chunks."""

import json
import secrets
import time

from text_cache.local.chat_model import Finish, Json, Part, Text, Thought, ToolCall
from text_cache.local.usage import Usage


def server_sent(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


class Completion:
    """Gathers one answer. `add` also returns each event as a stream has it."""

    def __init__(self, model: str, usage: Usage, streams_usage: bool) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._prompt, self._streams_usage = usage, streams_usage
        self._texts = {"content": ""}
        self._calls: list[Json] = []
        self.finish: Finish | None = None

    def opening(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def add(self, event: Part | Finish) -> bytes:
        if isinstance(event, Text | Thought):
            field = "content" if isinstance(event, Text) else "reasoning_content"
            self._texts[field] = self._texts.get(field, "") + event.text
            return self._delta({field: event.text})
        if isinstance(event, ToolCall):
            function = {"name": event.name, "arguments": event.arguments}
            self._calls.append({"id": event.id, "type": "function", "function": function})
            return self._delta({"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]})
        self.finish = event
        usage = self._chunk([], self._usage(event)) if self._streams_usage else b""
        return self._delta({}, event.reason) + usage + b"data: [DONE]\n\n"

    def whole(self, finish: Finish) -> Json:
        message: Json = {"role": "assistant", **self._texts, "refusal": None}
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish.reason}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": self._usage(finish)}

    def _delta(self, delta: Json, reason: str | None = None) -> bytes:
        return self._chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}])

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = {**self._head, "object": "chat.completion.chunk", "choices": choices}
        return server_sent({**chunk, "usage": usage} if self._streams_usage else chunk)

    def _usage(self, finish: Finish) -> Json:
        prompt_tokens = self._prompt.cached_tokens + self._prompt.computed_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": finish.completion_tokens,
            "total_tokens": prompt_tokens + finish.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._prompt.cached_tokens},
        }
