"""Why a provider's prompt cache missed."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

# In the order in which they shape the prompt. The settings after the system text invalidate only the turns.
_BEFORE_TURNS = (
    *("model", "tools", "functions", "response_format", "text", "system", "instructions"),
    *("prompt", "previous_response_id"),
    *("tool_choice", "thinking", "output_config", "reasoning", "reasoning_effort"),
)
_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_ABSENT = object()


def first_difference(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> str | None:
    """Where two requests' prompts first part, such as "tools[2].description".

    None if they don't: one has all the other's turns, and perhaps more. Cache markers are ignored.
    """
    for name in _BEFORE_TURNS:
        if place := _difference(earlier.get(name), later.get(name), name):
            return place
    for name in ("messages", "input"):
        one, other = earlier.get(name) or [], later.get(name) or []
        if isinstance(one, list) and isinstance(other, list):
            one, other = one[: len(other)], other[: len(one)]
        if place := _difference(one, other, name):
            return place
    return None


def _difference(one: Any, other: Any, place: str) -> str | None:
    one, other = (value.to_dict() if hasattr(value, "to_dict") else value for value in (one, other))
    if isinstance(one, str) != isinstance(other, str):
        one, other = _as_text(one), _as_text(other)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        parts = [
            (a, b, f"{place}[{n}]") for n, (a, b) in enumerate(zip_longest(one, other, fillvalue=_ABSENT))
        ]
        return next(filter(None, (_difference(*part) for part in parts)), None)
    if not (isinstance(one, Mapping) and isinstance(other, Mapping)):
        return None if one == other and isinstance(one, bool) == isinstance(other, bool) else place
    names, other_names = ([name for name in fields if name not in _MARKERS] for fields in (one, other))
    for name in dict.fromkeys(names + other_names):
        if found := _difference(one.get(name, _ABSENT), other.get(name, _ABSENT), f"{place}.{name}"):
            return found
    # A schema or a tool's input is shown to the model as JSON, in the order that it came in.
    is_shown = any(f".{name}" in place for name in ("input_schema", "parameters", "schema", "input"))
    return f"{place} (the order of its keys)" if is_shown and names != other_names else None


def _as_text(content: Any) -> Any:
    """A lone text block is the same as its text."""
    is_lone = isinstance(content, list) and len(content) == 1 and isinstance(content[0], Mapping)
    return content[0].get("text", content) if is_lone else content
