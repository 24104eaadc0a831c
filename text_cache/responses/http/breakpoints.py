"""Marking the stable parts of a request for the provider's prompt cache.

These functions change the request, which is our own copy, parsed from the bytes that the SDK was to send.
A marker on a prefix under the provider's minimum is ignored and costs nothing, so we count no tokens.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from cache_core import make_key

Fields = dict[str, Any]

MAX_BREAKPOINTS = 4
FIRST_GPT_WITH_BREAKPOINTS = (5, 6)  # Earlier ones cache by themselves, and may reject the fields.
UNMARKABLE_BLOCKS = ("thinking", "redacted_thinking", "fallback", "mcp_tool_listing")


def is_openai_host(host: str) -> bool:
    """A gateway or a compatible server may know the model's name, and not the fields."""
    return host == "api.openai.com" or host.endswith(".api.openai.com")


def mark_for_anthropic(request: Fields, salt: str | None) -> None:
    messages, tools = request.get("messages", []), request.get("tools") or []
    asking = [message for message in messages if message["role"] == "user"]
    wanted = []
    # A lone question is unlikely to come again, and writing it would cost extra.
    if (len(asking) > 1 or tools) and not request.get("cache_control"):
        wanted.append(_last_block(messages[-1], "content", "text"))
    wanted.append(_last_block(request, "system", "text"))
    # Where the previous request ended. A breakpoint looks back only 20 blocks.
    wanted += [_last_block(message, "content", "text") for message in asking[-2:-1]]
    # The end of any worked examples, which stay while the last question changes.
    if len(asking) > 1 and messages[-2]["role"] == "assistant":
        wanted.append(_last_block(messages[-2], "content", "text"))
    wanted += [tool for tool in tools if not tool.get("defer_loading")][-1:]
    in_order = [*tools, *_blocks(request.get("system")), *_blocks(messages), request]
    room = MAX_BREAKPOINTS - sum(bool(block.get("cache_control")) for block in in_order)
    chosen = [block for block in wanted if block is not None and not block.get("cache_control")][
        : max(room, 0)
    ]
    marker = {"type": "ephemeral"}
    for block in reversed(in_order):  # A five-minute marker may not come before a one-hour one.
        if any(block is one for one in chosen):
            block["cache_control"] = marker
        elif (block.get("cache_control") or {}).get("ttl") == "1h":
            marker = {"type": "ephemeral", "ttl": "1h"}


def mark_for_openai(request: Fields, salt: str | None) -> None:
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
