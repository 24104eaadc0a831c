"""The fields of a chat completion that the server takes, and their types. The model checks their values."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from text_cache.server.errors import ApiError

# In any one list. Chat templates and llama.cpp's tokenizer take time that is quadratic in the messages.
MAX_ITEMS = 4_096


class Rule(NamedTuple):
    accepts: Callable[[Any], object]
    expected: str


def _one_of(*values: Any) -> Rule:
    return Rule(
        lambda v: any(type(v) is type(value) and v == value for value in values),
        " or ".join(map(json.dumps, values)),
    )


def _is_stop(value: Any) -> bool:
    return all(isinstance(stop, str) for stop in (value if isinstance(value, list) else [value]))


def _is_bias(value: Any) -> bool:
    return isinstance(value, dict) and all(
        re.fullmatch("[0-9]{1,9}", token) and _NUMBER.accepts(bias) for token, bias in value.items()
    )


_NUMBER = Rule(lambda v: type(v) in (int, float), "a number")
_WHOLE = Rule(lambda v: type(v) is int, "a whole number")
_COUNT = Rule(lambda v: type(v) is int and v > 0, "a whole number from 1")
_TEXT = Rule(lambda v: isinstance(v, str), "a string")
_LIST = Rule(lambda v: isinstance(v, list), "a list")
_OBJECT = Rule(lambda v: isinstance(v, dict), "an object")
_FLAG = _one_of(True, False)
_ANY = Rule(lambda v: True, "anything")

SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"), _NUMBER),
    **dict.fromkeys(("top_k", "seed"), _WHOLE),
}
_REQUEST = {
    **SAMPLING,
    "messages": Rule(lambda v: isinstance(v, list) and v, "a list of at least one message"),
    "max_tokens": _COUNT,
    "max_completion_tokens": _COUNT,
    "stop": Rule(_is_stop, "a string or a list of strings"),
    "logit_bias": Rule(_is_bias, "an object of token ids, each with a number"),
    "tools": _LIST,
    "tool_choice": Rule(lambda v: isinstance(v, str | dict), "a string or an object"),
    "parallel_tool_calls": _FLAG,
    "response_format": _OBJECT,
    "stream": _FLAG,
    "stream_options": _OBJECT,
    # Clients spell out these defaults.
    "n": _one_of(1),
    "logprobs": _one_of(False),
    "top_logprobs": _one_of(0),
    "store": _one_of(False),
    "modalities": _one_of(["text"]),
    "service_tier": _one_of("auto", "default"),
    # These are labels, which change no answer.
    **dict.fromkeys(("model", "user", "safety_identifier", "prompt_cache_key"), _TEXT),
    "metadata": _OBJECT,
}
_STREAM_OPTIONS = {"include_usage": _FLAG, "include_obfuscation": _one_of(False)}
_MESSAGE = {
    "role": _one_of("system", "developer", "user", "assistant", "tool"),
    "content": Rule(lambda v: isinstance(v, str | list), "a string or a list of text parts"),
    "name": _TEXT,
    "tool_calls": _LIST,
    "tool_call_id": _TEXT,
    "reasoning_content": _TEXT,
    # The SDKs leave these in an answer that is sent back.
    "annotations": _ANY,
    "parsed": _ANY,
}
_PART = {"type": _one_of("text"), "text": _TEXT, "cache_control": _ANY}
_TOOL = {"type": _one_of("function"), "function": _OBJECT}
_FUNCTION = {"name": _TEXT, "description": _TEXT, "parameters": _OBJECT, "strict": _FLAG}
_CALL = {**_TOOL, "id": _TEXT, "index": _ANY}
_CALLED = {"name": _TEXT, "arguments": _TEXT, "parsed_arguments": _ANY}
_FORMAT = {"type": _one_of("text", "json_object", "json_schema"), "json_schema": _OBJECT}
_SCHEMA = {"name": _TEXT, "description": _TEXT, "schema": _OBJECT, "strict": _FLAG}


def checked_fields(content: bytes) -> dict[str, Any]:
    """Return a body's fields without those that are null. Any unknown one is refused by name."""
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not JSON: {error}.") from error
    fields = _checked(body, "", _REQUEST, ["messages"])
    for n, message in enumerate(fields["messages"]):
        _check_message(message, f"messages[{n}]")
    fields["stream_options"] = _checked(fields.get("stream_options", {}), "stream_options", _STREAM_OPTIONS)
    for n, tool in enumerate(fields.get("tools", [])):
        function = _checked(tool, f"tools[{n}]", _TOOL, ["type", "function"])["function"]
        _checked(function, f"tools[{n}].function", _FUNCTION, ["name"])
    if "response_format" in fields:
        wanted = _checked(fields["response_format"], "response_format", _FORMAT, ["type"])
        if wanted["type"] == "json_schema":
            _checked(wanted.get("json_schema"), "response_format.json_schema", _SCHEMA, ["schema"])
    if len({fields[name] for name in ("max_tokens", "max_completion_tokens") if name in fields}) > 1:
        raise ApiError(400, "Give max_tokens or max_completion_tokens, not both.", "max_tokens")
    return fields


def _checked(value: Any, path: str, rules: dict[str, Rule], required: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ApiError(400, f"{path or 'The body'} must be an object.", path or None)
    given = {name: field for name, field in value.items() if field is not None}
    for name in [*required, *given]:
        param = f"{path}.{name[:100]}".removeprefix(".")
        if name not in rules:
            raise ApiError(400, f"This server doesn't support {param}.", param, "unsupported_parameter")
        if name not in given:
            raise ApiError(400, f"{param} is missing.", param, "missing_required_parameter")
        if isinstance(given[name], list) and len(given[name]) > MAX_ITEMS:
            # On the first of these codes, clients shorten their history.
            code = "context_length_exceeded" if param == "messages" else "array_above_max_length"
            message = f"{param} has {len(given[name]):,} items, and this server takes {MAX_ITEMS:,}."
            raise ApiError(400, message, param, code)
        if not rules[name].accepts(given[name]):
            raise ApiError(
                400, f"On this server, {param} must be {rules[name].expected}.", param, "invalid_value"
            )
    return given


def _check_message(value: Any, path: str) -> None:
    is_answer = isinstance(value, dict) and value.get("role") == "assistant"
    message = _checked(value, path, _MESSAGE, ["role"] if is_answer else ["role", "content"])
    if isinstance(parts := message.get("content"), list):
        for n, part in enumerate(parts):
            _checked(part, f"{path}.content[{n}]", _PART, ["type", "text"])
    for n, call in enumerate(message.get("tool_calls", [])):
        called = _checked(call, f"{path}.tool_calls[{n}]", _CALL, ["id", "function"])["function"]
        _checked(called, f"{path}.tool_calls[{n}].function", _CALLED, ["name", "arguments"])
