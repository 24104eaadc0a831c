"""The fields of a chat completion that the server takes, and their types. The model checks their values."""

import json
from typing import Any

import msgspec

from text_cache.local.chat_model import ChatRequest, Unsupported
from text_cache.local.messages import MAX_ITEMS, converted
from text_cache.server.errors import ApiError

# These can't change an answer.
_LABELS = {
    *("model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt"),
}
# Clients spell out these defaults.
_DEFAULTS = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class CompletionRequest(ChatRequest, frozen=True):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: int | None = None


_FIELDS = set(CompletionRequest.__struct_fields__) - {"split_thoughts"}


def completion_request(content: bytes) -> CompletionRequest:
    """Read a body. A field that is null counts as left out, and an unknown one is refused by name."""
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not JSON: {error}.") from error
    fields = {
        name: value
        for name, value in converted(body, dict[str, Any]).items()
        if name not in _LABELS and value not in (None, _DEFAULTS.get(name))
    }
    for name, value in fields.items():
        if name not in _FIELDS:
            other_than = f" other than {json.dumps(_DEFAULTS[name])}" if name in _DEFAULTS else ""
            raise Unsupported(name[:100], f"This server doesn't support {name[:100]}{other_than}.")
        if isinstance(value, list) and len(value) > MAX_ITEMS:
            # On the first of these codes, clients shorten their history.
            code = "context_length_exceeded" if name == "messages" else "array_above_max_length"
            message = f"{name} has {len(value):,} items, and this server takes {MAX_ITEMS:,}."
            raise ApiError(400, message, name, code)
    if isinstance(stop := fields.get("stop"), str):
        fields["stop"] = [stop]
    limit = fields.get("max_completion_tokens")
    if limit is not None and fields.setdefault("max_tokens", limit) != limit:
        raise ApiError(400, "Give max_tokens or max_completion_tokens, not both.", "max_tokens")
    return converted({"messages": [], "split_thoughts": True} | fields, CompletionRequest)
