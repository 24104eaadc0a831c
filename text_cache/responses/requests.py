"""What makes two requests the same."""

import json
from collections.abc import Mapping
from typing import Any

from cache_core import make_key

# In a chat request, they change neither what is asked nor the answer. Any other field is part of the key.
IGNORED_FIELDS = frozenset(
    {
        "cache_control",
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "timeout",
        "user",
    }
)


class Unmatchable(Exception):
    """Only an exact hit may serve this request. The message is the reason under which that is counted."""


class KeyedRequest:
    """A request as it was when this was made, whatever the caller does to it later."""

    def __init__(self, request: Mapping[str, Any], endpoint: str, salt: str | None) -> None:
        if not isinstance(request, Mapping):
            raise TypeError(f"A request is a dict, not {type(request).__name__}.")
        if not isinstance(salt, str | None) or not isinstance(endpoint, str):
            raise TypeError("A salt and an endpoint are strings.")
        ignored = IGNORED_FIELDS if "messages" in request or "input" in request else ()
        try:
            # Twice, because JSON turns keys into strings, and keys of mixed types can't be sorted.
            text = json.dumps({name: value for name, value in request.items() if name not in ignored})
            self._request: dict[str, Any] = json.loads(text, object_hook=_with_property_order)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(
                f"A request is JSON data: {error}. For an SDK's object, pass its .to_dict()."
            ) from error
        self._context = json.dumps([endpoint, salt])
        self.key = self._hash(self._request)

    def split(self) -> tuple[str, str]:
        """A hash of all but the last user text, and that text. Raises `Unmatchable`."""
        field = "messages" if "messages" in self._request else "input"
        turns = self._request.get(field)
        if isinstance(turns, str):
            return self._hash(self._request | {field: None}), turns
        if not isinstance(turns, list) or not turns or not isinstance(last := turns[-1], dict):
            raise Unmatchable("no question")
        content = last.get("content")
        blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
        kinds = [last.get("role"), last.get("type"), *(block.get("type") for block in blocks)]
        if any(kind in ("tool", "function") or str(kind).endswith(("_result", "_output")) for kind in kinds):
            raise Unmatchable("tool turn")
        texts = [block for block in blocks if block.get("type") in ("text", "input_text")]
        text = texts[-1].get("text") if texts else content
        if last.get("role") != "user" or not isinstance(text, str):
            raise Unmatchable("no question")
        rest = [b | {"text": None} if b is texts[-1] else b for b in content] if texts else None  # type: ignore[union-attr]
        return self._hash(self._request | {field: [*turns[:-1], last | {"content": rest}]}), text

    def _hash(self, request: dict[str, Any]) -> str:
        return make_key(self._context, json.dumps(request, sort_keys=True))


def _with_property_order(fields: dict[str, Any]) -> dict[str, Any]:
    """A model fills in a JSON schema's properties in their order, so there it does matter."""
    properties = fields.get("properties")
    is_schema = fields.get("type") == "object" and isinstance(properties, dict)
    return fields | {"properties": list(fields["properties"].items())} if is_schema else fields
