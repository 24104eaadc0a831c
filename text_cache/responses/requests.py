"""What makes two requests the same."""

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any, Self

from cache_core import make_key

# In a provider's chat request, they change neither what is asked nor the answer.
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
END_USER_FIELDS = frozenset({"safety_identifier", "user"})
# The model reads these, so there 1 and 1.0 are different tokens.
PROMPT_FIELDS = frozenset(
    {
        "messages",
        "input",
        "prompt",
        "system",
        "tools",
        "functions",
        "response_format",
        "text",
        "output_config",
    }
)
MAX_MODEL_CHARACTERS = 200


class Unmatchable(Exception):
    """Only an exact hit may serve this request. The message is the reason under which that is counted."""


class KeyedRequest:
    """A request as it was when this was made, whatever the caller does to it later.

    `ignored` are fields that its provider is known not to read. It is None for a caller's own request.
    """

    def __init__(
        self,
        request: Mapping[str, Any],
        endpoint: str,
        salt: str | None,
        sample: int = 0,
        ignored: Collection[str] | None = None,
    ) -> None:
        if not isinstance(request, Mapping):
            raise TypeError(f"A request is a dict, not {type(request).__name__}.")
        if not isinstance(salt, str | None) or not isinstance(endpoint, str):
            raise TypeError("A salt and an endpoint are strings.")
        if type(sample) is not int or sample < 0:
            raise ValueError(f"A sample is a whole number from 0, not {sample!r}.")
        is_chat = ("messages" in request or "input" in request) and (
            ignored is not None or "model" in request
        )
        kept = {name: value for name, value in request.items() if not (is_chat and name in (ignored or ()))}
        if ignored and is_prewarm(request):
            kept["prompt_cache_options"] = {"prewarm": True}
        try:
            # Twice, because JSON turns keys into strings, and keys of mixed types can't be sorted.
            self._as_spelled: dict[str, Any] = json.loads(json.dumps(kept), object_hook=_with_property_order)
            self.fields = _normalised(self._as_spelled, is_chat)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(
                f"A request is JSON data: {error}. For an SDK's object, pass its .to_dict()."
            ) from error
        self._context = [endpoint, salt, *([sample] if sample else [])]
        self.key = self._hash(self.fields)

    def as_spelled(self, endpoint: str) -> Self:
        """Return this request under the key that older entries have, which tells 0 from 0.0."""
        former = copy.copy(self)
        former.fields, former._context = self._as_spelled, [endpoint, *self._context[1:]]
        former.key = former._hash(former.fields)
        return former

    def recording_key(self, endpoint: str) -> str:
        """Return the key of its recording. A caller's own request may hold the credential as `api_key`."""
        fields = {name: value for name, value in self.fields.items() if name != "api_key"}
        return make_key(
            "recording", json.dumps([endpoint, *self._context[1:]]), json.dumps(fields, sort_keys=True)
        )

    @property
    def model(self) -> str:
        model = self.fields.get("model")
        name = model[:MAX_MODEL_CHARACTERS] if isinstance(model, str) else ""
        return name.encode(errors="replace").decode()

    def split(self) -> tuple[str, str]:
        """Return a hash of all but the last user text, and that text, or raise `Unmatchable`."""
        field = "messages" if "messages" in self.fields else "input"
        turns = self.fields.get(field)
        if isinstance(turns, str):
            return self._hash(self.fields | {field: None}), turns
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
        return self._hash(self.fields | {field: [*turns[:-1], last | {"content": rest}]}), text

    def _hash(self, fields: dict[str, Any]) -> str:
        return make_key(json.dumps(self._context), json.dumps(fields, sort_keys=True))


def is_prewarm(request: Mapping[str, Any]) -> bool:
    """Tell whether a request only fills OpenAI's prompt cache, and gets no answer."""
    options = request.get("prompt_cache_options")
    return isinstance(options, Mapping) and bool(options.get("prewarm"))


def _normalised(fields: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    """Give each setting one spelling. Other defaults, such as the temperature's, differ between servers."""
    normal = {name: value if name in PROMPT_FIELDS else _whole(value) for name, value in fields.items()}
    if not is_chat:
        return normal
    if normal.get("stream") is False:
        del normal["stream"]
    if isinstance(normal.get("stop"), str):
        normal["stop"] = [normal["stop"]]
    if normal.get("n") == 1:
        del normal["n"]
    return {name: value for name, value in normal.items() if value is not None}


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _whole(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_whole(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _with_property_order(fields: dict[str, Any]) -> dict[str, Any]:
    """A model fills in a JSON schema's properties in their order, so there it does matter."""
    properties = fields.get("properties")
    is_schema = fields.get("type") == "object" and isinstance(properties, dict)
    return fields | {"properties": list(fields["properties"].items())} if is_schema else fields
