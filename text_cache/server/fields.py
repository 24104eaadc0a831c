"""The fields of a chat completion that a local model honours. Any other is refused by name."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from text_cache.server.errors import ApiError

MAX_STOPS = 64


class Rule(NamedTuple):
    accepts: Callable[[Any], object]
    expected: str


def _number(low: float, high: float) -> Rule:
    return Rule(lambda v: type(v) in (int, float) and low <= v <= high, f"a number from {low} to {high}")


def _whole(low: int, high: int = 2**31 - 1) -> Rule:
    return Rule(lambda v: type(v) is int and low <= v <= high, f"a whole number from {low:,} to {high:,}")


def _one_of(*values: Any) -> Rule:
    return Rule(
        lambda v: any(type(v) is type(one) and v == one for one in values),
        " or ".join(map(json.dumps, values)),
    )


def _is_stop(value: Any) -> bool:
    stops = value if isinstance(value, list) else [value]
    return len(stops) <= MAX_STOPS and all(isinstance(stop, str) and stop for stop in stops)


def _is_bias(value: Any) -> bool:
    return isinstance(value, dict) and all(
        re.fullmatch("[0-9]{1,9}", token) and _number(-100, 100).accepts(bias)
        for token, bias in value.items()
    )


_TEXT = Rule(lambda v: isinstance(v, str), "a string")
_LIST = Rule(lambda v: isinstance(v, list), "a list")
_OBJECT = Rule(lambda v: isinstance(v, dict), "an object")
_FLAG = _one_of(True, False)
_ANY = Rule(lambda v: True, "anything")

SAMPLING = {
    "temperature": _number(0, 2),
    "top_p": _number(0, 1),
    "top_k": _whole(0),
    "min_p": _number(0, 1),
    "seed": _whole(-(2**63), 2**63 - 1),
    "frequency_penalty": _number(-2, 2),
    "presence_penalty": _number(-2, 2),
}
_REQUEST = {
    **SAMPLING,
    "messages": Rule(lambda v: isinstance(v, list) and v, "a list of at least one message"),
    "max_tokens": _whole(1),
    "max_completion_tokens": _whole(1),
    "stop": Rule(_is_stop, f"a string or up to {MAX_STOPS} strings, none of them empty"),
    "logit_bias": Rule(_is_bias, "an object of token ids, each with a number from -100 to 100"),
    "tools": _LIST,
    "tool_choice": Rule(
        lambda v: isinstance(v, dict) or v in ("none", "auto", "required"),
        '"none", "auto", "required" or a function',
    ),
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
    """Return a body's fields without those that are null, and with each message's content as one string."""
    try:
        body = json.loads(content)
        json.dumps(body, ensure_ascii=False).encode()  # Tokenizers can't take half a surrogate pair.
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not JSON in valid Unicode: {error}.") from error
    fields = _checked(body, "", _REQUEST, ["messages"])
    fields["messages"] = [_message(one, f"messages[{n}]") for n, one in enumerate(fields["messages"])]
    fields["stream_options"] = _checked(fields.get("stream_options", {}), "stream_options", _STREAM_OPTIONS)
    names = [_function_name(tool, f"tools[{n}]") for n, tool in enumerate(fields.get("tools", []))]
    choice = fields.get("tool_choice")
    is_unknown = isinstance(choice, dict) and _function_name(choice, "tool_choice") not in names
    if is_unknown or (choice == "required" and not names):
        raise ApiError(400, "tool_choice asks for a function that is not in tools.", "tool_choice")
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
    given = {name: one for name, one in value.items() if one is not None}
    for name in [*required, *given]:
        param = f"{path}.{name[:100]}".removeprefix(".")
        if name not in rules:
            raise ApiError(400, f"This server doesn't support {param}.", param, "unsupported_parameter")
        if name not in given:
            raise ApiError(400, f"{param} is missing.", param, "missing_required_parameter")
        if not rules[name].accepts(given[name]):
            raise ApiError(
                400, f"On this server, {param} must be {rules[name].expected}.", param, "invalid_value"
            )
    return given


def _message(value: Any, path: str) -> dict[str, Any]:
    is_answer = isinstance(value, dict) and value.get("role") == "assistant"
    given = _checked(value, path, _MESSAGE, ["role"] if is_answer else ["role", "content"])
    content = given.get("content", "")
    if isinstance(content, list):
        parts = [
            _checked(one, f"{path}.content[{n}]", _PART, ["type", "text"]) for n, one in enumerate(content)
        ]
        content = "\n".join(part["text"] for part in parts)
    message = {"role": "system" if given["role"] == "developer" else given["role"], "content": content}
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_call(one, f"{path}.tool_calls[{n}]") for n, one in enumerate(calls)]
    return message | {name: given[name] for name in ("name", "tool_call_id") if name in given}


def _call(value: Any, path: str) -> dict[str, Any]:
    call = _checked(value, path, _CALL, ["id", "function"])
    called = _checked(call["function"], f"{path}.function", _CALLED, ["name", "arguments"])
    function = {"name": called["name"], "arguments": called["arguments"]}
    return {"id": call["id"], "type": "function", "function": function}


def _function_name(value: Any, path: str) -> str:
    function = _checked(value, path, _TOOL, ["type", "function"])["function"]
    return str(_checked(function, f"{path}.function", _FUNCTION, ["name"])["name"])
