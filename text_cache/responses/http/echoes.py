"""The Responses API repeats the request in its answer. Some of that is neither to be stored nor shared."""

import json
import re
from typing import Any

_OF_THE_CALLER = ("user", "safety_identifier", "prompt_cache_key", "metadata")
_OF_A_TOOL = ("authorization", "headers")  # An MCP server's credentials.
_DATA = re.compile(r"^data:(.*)$", re.MULTILINE)


def of_the_caller(request: dict[str, Any]) -> list[Any]:
    """Return what a live answer repeats, and may differ between equal requests."""
    return [] if "messages" in request else [request.get(name) for name in _OF_THE_CALLER]


def without_private_echoes(response: Any) -> Any:
    """Return a body, or a list of server-sent events, with the repeated fields set to null."""
    if isinstance(response, list):
        return [_event(event) if '"response"' in event else event for event in response]
    if response.get("object") != "response":
        return response
    cleaned = _nulled(response, _OF_THE_CALLER)
    if isinstance(tools := cleaned.get("tools"), list):
        cleaned["tools"] = [_nulled(tool, _OF_A_TOOL) if isinstance(tool, dict) else tool for tool in tools]
    return cleaned


def _event(event: str) -> str:
    lines = _DATA.findall(event)
    data = json.loads("\n".join(lines)) if lines else {}
    if not isinstance(data.get("response"), dict):
        return event
    data["response"] = without_private_echoes(data["response"])
    others = [line for line in event.split("\n") if line and not _DATA.match(line)]
    return "\n".join([*others, f"data: {json.dumps(data)}\n\n"])


def _nulled(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: None if name in names and value else value for name, value in fields.items()}
