"""Where two requests differ, which explains a miss of our cache or of a provider's."""

import json
from collections.abc import Callable, Iterator, KeysView, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from text_cache.responses.excerpts import without_checkpoints

MAX_SHOWN_CHARACTERS = 500  # Of a list or an object. A text is an excerpt already.
# In the order in which they shape the prompt. The settings after the system text invalidate only the turns.
_PROMPT_FIELDS = (
    *("model", "tools", "functions", "response_format", "text", "system", "instructions"),
    *("prompt", "previous_response_id"),
    *("tool_choice", "thinking", "output_config", "reasoning", "reasoning_effort"),
    *("messages", "input"),
)
_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_SHOWN_AS_JSON = (".input_schema", ".parameters", ".schema", ".input")  # In the order that it came in.

View = Callable[[Any, Any, str], tuple[Any, Any]]


class Difference(NamedTuple):
    place: str  # Such as "temperature" or "messages[0].content". A salt or a header is shown as a hash.
    stored: Any  # None where it is absent.
    asked: Any

    @property
    def size(self) -> int:
        """A changed setting is a smaller step than a changed word, and a word than a sentence."""
        stored, asked = (set(str(v).split() if isinstance(v, str | list | dict) else ()) for v in self[1:])
        return 1 + len(stored ^ asked)

    def __str__(self) -> str:
        return f"{self.place}: stored {_shown(self.stored)}, asked {_shown(self.asked)}"


def differences(one: Any, other: Any, place: str = "", view: View | None = None) -> Iterator[Difference]:
    """Yield each place where two JSON values part. `view` rewrites each pair before it is compared."""
    if view:
        one, other = view(one, other, place)
    if isinstance(one, dict) and isinstance(other, dict):
        for name in other | one:
            yield from differences(one.get(name), other.get(name), f"{place}.{name}" if place else name, view)
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple):
        for number, (item, other_item) in enumerate(zip_longest(one, other)):
            yield from differences(item, other_item, f"{place}[{number}]", view)
    elif one != other or str(one) != str(other):  # A model reads 1, 1.0 and True as different tokens.
        yield Difference(place, one, other)


def first_difference(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> str | None:
    """Return the place where two requests' prompts first part, such as "tools[2].description".

    Return None if one has all the other's turns, and perhaps more. Cache markers are ignored.
    """
    for name in _PROMPT_FIELDS:
        for place, stored, _ in differences(earlier.get(name), later.get(name), name, _as_the_model_reads):
            return f"{place} (the order of its keys)" if isinstance(stored, KeysView) else place
    return None


def _as_the_model_reads(one: Any, other: Any, place: str) -> tuple[Any, Any]:
    one, other = (value.to_dict() if hasattr(value, "to_dict") else value for value in (one, other))
    if place in ("messages", "input") and all(isinstance(turns or [], list) for turns in (one, other)):
        one, other = one or [], other or []
        return one[: len(other)], other[: len(one)]
    if isinstance(one, str) != isinstance(other, str):
        return _as_text(one), _as_text(other)
    if not (isinstance(one, Mapping) and isinstance(other, Mapping)):
        return one, other
    one, other = ({n: v for n, v in fields.items() if n not in _MARKERS} for fields in (one, other))
    if list(one) != list(other) and one == other and any(name in place for name in _SHOWN_AS_JSON):
        return one.keys(), other.keys()
    absent = dict.fromkeys(one | other, ...)  # In a prompt, a null is not the same as no field.
    return absent | one, absent | other


def _as_text(content: Any) -> Any:
    """A lone text block is the same as its text."""
    is_lone = isinstance(content, list) and len(content) == 1 and isinstance(content[0], Mapping)
    return content[0].get("text", content) if is_lone else content


def _shown(value: Any) -> str:
    text = "absent" if value is None else without_checkpoints(json.dumps(value, ensure_ascii=False))
    is_long = len(text) > MAX_SHOWN_CHARACTERS and not isinstance(value, str)
    return f"{text[:MAX_SHOWN_CHARACTERS]}…" if is_long else text
