"""Checking a request in OpenAI's form, and putting its messages in the form that chat templates take."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from text_cache.local.chat_model import ChatRequest, Json, Unsupported

Message = dict[str, Any]
Render = Callable[[list[Message], Sequence[Json] | None], str]

MAX_STOPS, MAX_STOP_LENGTH = 64, 1_000
_ROLES = ("system", "developer", "user", "assistant", "tool")
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "max_tokens": (1, 2**63),
}


def check_sampling(request: ChatRequest, vocabulary_size: int) -> None:
    for name, (low, high) in _RANGES.items():
        if (value := getattr(request, name)) is not None and not low <= value <= high:
            raise Unsupported(name, f"{name} must be from {low:,} to {high:,}, not {value}.")
    for token, bias in request.logit_bias.items():
        if not (0 <= token < vocabulary_size and -100 <= bias <= 100):
            raise Unsupported(
                "logit_bias", f"logit_bias takes tokens below {vocabulary_size:,} and biases of -100 to 100."
            )
    stops = request.stop
    if (
        isinstance(stops, str)
        or len(stops) > MAX_STOPS
        or not all(0 < len(s) <= MAX_STOP_LENGTH for s in stops)
    ):
        raise Unsupported(
            "stop", f"stop lists up to {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH:,} characters."
        )


def callable_tools(request: ChatRequest) -> tuple[dict[str, Json], bool]:
    """Return the functions that the answer may call, by name, and whether it must call one."""
    _check_unicode("tools", request.tools)
    functions = {}
    for tool in request.tools or ():
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if (
                re.fullmatch(r"[\w.-]+", name, re.ASCII) and name not in functions
            ):
                functions[name] = function
            case _:
                raise Unsupported("tools", "tools must be functions, each with a plain name of its own.")
    match request.tool_choice:
        case None | "auto":
            return functions, False
        case "none":
            return {}, False
        case "required" if functions:
            return functions, True
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return {name: functions[name]}, True
    raise Unsupported("tool_choice", "tool_choice must be none, auto, required, or a function from tools.")


def output_schema(request: ChatRequest) -> Json | None:
    match request.response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            _check_unicode("response_format", schema)
            return schema
    raise Unsupported(
        "response_format", "response_format must be text, json_object, or json_schema with a schema."
    )


def template_messages(messages: Sequence[Json]) -> list[Message]:
    if not messages:
        raise Unsupported("messages", "messages is empty.")
    converted = [_message(message) for message in messages]
    _check_unicode("messages", converted)
    return converted


def check_nothing_is_ignored(render: Render, messages: list[Message], tools: Sequence[Json] | None) -> None:
    """Refuse a part of the request whose removal leaves the prompt as it was."""
    prompt = render(messages, tools)

    def is_ignored(altered: list[Message], offered: Sequence[Json] | None) -> bool:
        try:
            return (altered, offered) != (messages, tools) and render(altered, offered) == prompt
        except Unsupported:  # A template that misses the part does read it.
            return False

    if is_ignored(messages, None):
        raise Unsupported("tools", "This model's chat template has no place for tools.")
    alterations = {
        f"{role} messages": [
            m | {"content": m["content"] + "?"} if m["role"] == role else m for m in messages
        ]
        for role in ("system", "tool")
    }
    for key in ("tool_calls", "name"):  # A tool's result may repeat the name that its call has.
        alterations[f"{key} in messages"] = [
            {k: value for k, value in m.items() if k != key or m["role"] == "tool"} for m in messages
        ]
    for part, altered in alterations.items():
        if is_ignored(altered, tools):
            raise Unsupported("messages", f"This model's chat template has no place for {part}.")


def _message(given: Json) -> Message:
    if (role := given.get("role")) not in _ROLES:
        raise Unsupported("messages", f"The role in messages must be one of {', '.join(_ROLES)}.")
    message: Message = {"role": "system" if role == "developer" else role}
    message["content"] = _text(given.get("content"))
    for key in ("name", "tool_call_id", "reasoning_content"):
        if given.get(key) is not None:
            message[key] = _text(given[key])
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [None])]
    for key in ("function_call", "audio", "refusal"):
        if given.get(key):
            raise Unsupported("messages", f"A local model can't read {key} in messages.")
    return message


def _text(content: object) -> str:
    match content:
        case None:
            return ""
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case list(parts) if not any(isinstance(part, list) for part in parts):
            return "\n".join(map(_text, parts))
    raise Unsupported("messages", "A local model reads only text in messages: no images, audio or files.")


def _call(call: object) -> Message:
    match call:
        case {"id": str(identifier), "function": {"name": str(name), "arguments": str(text)}}:
            try:
                arguments = json.loads(text or "{}")  # Templates take an object, where OpenAI has its JSON.
            except (ValueError, RecursionError):
                arguments = None
            if isinstance(arguments, dict):
                return {
                    "id": identifier,
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
    raise Unsupported(
        "messages", "tool_calls in messages need an id, a name, and a JSON object of arguments."
    )


def _check_unicode(field: str, value: object) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise Unsupported(
            field, f"The text in {field} is not UTF-8. Send, type or save it as UTF-8."
        ) from error
