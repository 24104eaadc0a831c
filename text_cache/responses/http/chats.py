"""An exchange in Chat Completions, Responses or Messages, and its marks for the provider's prompt cache."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from cache_core import make_key
from text_cache.responses.answer import Answer
from text_cache.responses.http.exchange import Exchange
from text_cache.responses.http.protocols import Protocol
from text_cache.responses.http.transcript import Transcript
from text_cache.responses.store import Hit
from text_cache.responses.usage import replayed_counts, token_counts, usage_of

Fields = dict[str, Any]

MAX_BREAKPOINTS = 4
FIRST_GPT_WITH_BREAKPOINTS = (5, 6)  # Earlier ones cache by themselves, and may reject the fields.
UNMARKABLE_BLOCKS = ("thinking", "redacted_thinking", "fallback", "mcp_tool_listing")

# The Responses API repeats the request in its answer. These fields are neither to be stored nor shared.
_CALLER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "metadata")
_TOOL_SECRETS = ("authorization", "headers")  # An MCP server's credentials.
_DATA = re.compile(r"^data:(.*)$", re.MULTILINE)


class ChatExchange(Exchange):
    @property
    def _served_by(self) -> tuple[str, str]:
        return self.request.url.netloc.decode(), self.call.request.model

    def look_up(self) -> list[Hit] | None:
        return [hit] if (hit := self.store.get(self.call)) else None

    def replayed(self, hits: list[Hit]) -> bytes:
        return "".join(hits[0].response).encode() if self.is_stream else hits[0]._body

    def rewritten(self) -> dict[str, Any] | None:
        """Return the body with breakpoints for the provider's prompt cache."""
        wanted, url = self.settings.breakpoints, self.request.url
        is_anthropic = self.protocol is Protocol.MESSAGES
        if wanted is None:
            wanted = is_anthropic or _is_openai_host(url.host)
        if not wanted or self._served_by in self.settings.refusing_breakpoints:
            return None
        body: dict[str, Any] = json.loads(self.request.content)  # A copy, since marking changes it.
        try:
            (_mark_for_anthropic if is_anthropic else _mark_for_openai)(body, self.settings.salt)
        except (LookupError, TypeError, AttributeError):  # The provider will say what is wrong with it.
            return None
        return None if body == self.body else body

    def rewriting_was_refused(self, original_was_taken: bool) -> None:
        if original_was_taken:
            self.settings.refusing_breakpoints.add(self._served_by)

    def finish_body(self, content: bytes) -> bytes:
        with suppress(ValueError, RecursionError):
            if isinstance(body := json.loads(content), dict):
                self._finish(Answer.of(body), body, usage_of(body))
        return content

    def new_transcript(self) -> Transcript:
        choices = self.call.request.fields.get("n")
        return Transcript(choices if isinstance(choices, int) else 1)

    def finish_stream(self, transcript: Transcript, joiners: int) -> None:
        tokens = token_counts(transcript.usage)
        saved = joiners * sum(tokens.values()), joiners * tokens["output"]
        self.store.cache.count(replayed_counts(self.call.request.model, *saved))
        self._finish(transcript.answer, transcript.events, transcript.usage)

    def _finish(self, answer: Answer, response: Any, usage: Any) -> None:
        self.count_sent(usage)
        flaw = answer.flaw(self.body, self.store.endings) if answer.has_ended() else "failed"
        stored = response if flaw == "failed" or not self.stores else _without_private_fields(response)
        self.keep([(self.call, stored, usage)], flaw, response)


def _is_openai_host(host: str) -> bool:
    """A gateway or a compatible server may know the model's name, and not the fields."""
    return host == "api.openai.com" or host.endswith(".api.openai.com")


def _mark_for_anthropic(request: Fields, salt: str | None) -> None:
    """A marker on a prefix under the provider's minimum is ignored for free, so we count no tokens."""
    messages, tools = request.get("messages", []), request.get("tools") or []
    user_turns = [message for message in messages if message["role"] == "user"]
    wanted = []
    # A lone question is unlikely to come again, and writing it would cost extra.
    if (len(user_turns) > 1 or tools) and not request.get("cache_control"):
        wanted.append(_last_block(messages[-1], "content", "text"))
    wanted.append(_last_block(request, "system", "text"))
    # Where the previous request ended. A breakpoint looks back only 20 blocks.
    wanted += [_last_block(message, "content", "text") for message in user_turns[-2:-1]]
    # The end of any worked examples, which stay while the last question changes.
    if len(user_turns) > 1 and messages[-2]["role"] == "assistant":
        wanted.append(_last_block(messages[-2], "content", "text"))
    wanted += [tool for tool in tools if not tool.get("defer_loading")][-1:]
    in_order = [*tools, *_blocks(request.get("system")), *_blocks(messages), request]
    room = MAX_BREAKPOINTS - sum(bool(block.get("cache_control")) for block in in_order)
    chosen = [block for block in wanted if block is not None and not block.get("cache_control")][
        : max(room, 0)
    ]
    marker = {"type": "ephemeral"}
    for block in reversed(in_order):  # A five-minute marker may not come before a one-hour one.
        if any(block is chosen_block for chosen_block in chosen):
            block["cache_control"] = marker
        elif (block.get("cache_control") or {}).get("ttl") == "1h":
            marker = {"type": "ephemeral", "ttl": "1h"}


def _mark_for_openai(request: Fields, salt: str | None) -> None:
    version = re.match(r"(?:ft:)?gpt-(\d)(?:\.(\d+))?(?!\d)", request.get("model", ""))
    if not version or (int(version[1]), int(version[2] or 0)) < FIRST_GPT_WITH_BREAKPOINTS:
        return
    turns, kind = (
        (request["messages"], "text") if "messages" in request else (request.get("input"), "input_text")
    )
    turns = turns if isinstance(turns, list) else []
    start = next(
        (n for n, turn in enumerate(turns) if turn.get("role") not in ("system", "developer")), len(turns)
    )
    stable = [request["model"], request.get("tools"), request.get("instructions"), turns[:start], salt]
    if not request.get("prompt_cache_key"):
        request["prompt_cache_key"] = make_key(json.dumps(stable))[:32]
    # The provider marks the last turn itself, unless told not to.
    is_implicit = (request.get("prompt_cache_options") or {}).get("mode") != "explicit"
    room = MAX_BREAKPOINTS - is_implicit - sum("prompt_cache_breakpoint" in block for block in _blocks(turns))
    if is_implicit and start and room > 0 and (block := _last_block(turns[start - 1], "content", kind)):
        block.setdefault("prompt_cache_breakpoint", {"mode": "explicit"})


def _blocks(items: Any) -> Iterator[Fields]:
    """Find every object that may carry a marker, in the order of the prompt."""
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict):
            source = item.get("source")
            for inner in (
                item.get("content"),
                item.get("output"),
                isinstance(source, dict) and source.get("content"),
            ):
                yield from _blocks(inner)
            yield item


def _last_block(holder: Fields, name: str, text_kind: str) -> Fields | None:
    """Find the last block that can take a marker. A plain string becomes a block."""
    if isinstance(content := holder.get(name), str):
        if not content.strip():
            return None
        holder[name] = [{"type": text_kind, "text": content}]
    blocks = (block for block in reversed(holder.get(name) or []) if block["type"] not in UNMARKABLE_BLOCKS)
    return next((block for block in blocks if block.get("text") != ""), None)


def caller_fields(request: dict[str, Any]) -> list[Any]:
    """Return what a live answer repeats, and may differ between equal requests."""
    return [] if "messages" in request else [request.get(name) for name in _CALLER_FIELDS]


def _without_private_fields(response: Any) -> Any:
    """Return a body, or a list of server-sent events, with the repeated fields set to null."""
    if isinstance(response, list):
        return [_cleaned_event(event) if '"response"' in event else event for event in response]
    if response.get("object") != "response":
        return response
    cleaned = _nulled(response, _CALLER_FIELDS)
    if isinstance(tools := cleaned.get("tools"), list):
        cleaned["tools"] = [
            _nulled(tool, _TOOL_SECRETS) if isinstance(tool, dict) else tool for tool in tools
        ]
    return cleaned


def _cleaned_event(event: str) -> str:
    lines = _DATA.findall(event)
    data = json.loads("\n".join(lines)) if lines else {}
    if not isinstance(data.get("response"), dict):
        return event
    data["response"] = _without_private_fields(data["response"])
    others = [line for line in event.split("\n") if line and not _DATA.match(line)]
    return "\n".join([*others, f"data: {json.dumps(data)}\n\n"])


def _nulled(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: None if name in names and value else value for name, value in fields.items()}
