"""Checking a request in OpenAI's form, and putting its messages in the form that chat templates take."""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from text_cache.local.chat_model import ChatRequest, InvalidRequest, Json, Unsupported

T = TypeVar("T")
Message = dict[str, Any]
Tools = Sequence[Json] | None
Render = Callable[[list[Message], Tools], str]

# In any one list. Chat templates and llama.cpp's tokenizer take time that is quadratic in the messages.
MAX_ITEMS = 4_096
MAX_STOPS, MAX_STOP_LENGTH = 64, 1_000
_SHORT = msgspec.Meta(max_length=MAX_ITEMS)
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "max_tokens": (1, 2**63),
}
# These fields of a message hold more for the model to read. Any other unknown one is a client's own note.
_UNREADABLE = ("audio", "images", "function_call", "refusal", "prefix", "partial")


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Called(msgspec.Struct):
    name: str
    arguments: str


class _Call(msgspec.Struct):
    id: str
    function: _Called


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], _SHORT] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[_Call], _SHORT] | None = None


class _Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_.-]+\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: _Function


def converted(value: object, kind: type[T], field: str = "") -> T:
    """Convert a field's JSON, or refuse it with the path of the value at fault."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
        return msgspec.convert(value, kind, str_keys=True)
    except UnicodeEncodeError as error:
        message = f"The text in {field or 'the request'} is not UTF-8. Send, type or save it as UTF-8."
        raise InvalidRequest(field, message) from error
    except (msgspec.ValidationError, RecursionError) as error:
        problem, _, place = str(error).partition(" - at `")
        path = (field + place.partition("$")[2].rstrip("`")).removeprefix(".")
        raise InvalidRequest(path, f"{path or 'The request'} is invalid. {problem[:200]}.") from error


def check_sampling(request: ChatRequest, vocabulary_size: int) -> None:
    for name, (low, high) in _RANGES.items():
        if (value := getattr(request, name)) is not None and not low <= value <= high:
            raise InvalidRequest(name, f"{name} must be from {low:,} to {high:,}, not {value}.")
    for token, bias in request.logit_bias.items():
        if not (0 <= token < vocabulary_size and -100 <= bias <= 100):
            raise InvalidRequest(
                "logit_bias", f"logit_bias takes tokens below {vocabulary_size:,} and biases of -100 to 100."
            )
    if len(request.stop) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in request.stop):
        raise InvalidRequest(
            "stop", f"stop lists up to {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH:,} characters."
        )


def offered_tools(request: ChatRequest) -> Tools:
    """Return the tools that the answer may call."""
    functions = [tool.function for tool in converted(request.tools, list[_Tool], "tools")]
    if len({function.name for function in functions}) < len(functions):
        raise InvalidRequest("tools", "Each function in tools needs a name of its own.")
    if request.tool_choice == "none":
        return None
    if request.tool_choice != "auto":
        raise Unsupported("tool_choice", "This server can't force a call, so tool_choice is auto or none.")
    if any(function.strict for function in functions):
        raise Unsupported("tools", "This server can't hold a model to a schema, so tools can't be strict.")
    return request.tools or None


def template_messages(messages: Sequence[Json]) -> list[Message]:
    if not messages:
        raise InvalidRequest("messages", "messages is empty.")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def with_nothing_dropped(render: Render, messages: list[Message], tools: Tools) -> list[Message]:
    """Return the messages in a form of which the template writes every part, or refuse them."""
    without_tools = None
    with suppress(InvalidRequest):  # A template that misses the tools does read them.
        without_tools = tools and render(messages, None)
    if tools and without_tools == render(messages, tools):
        raise Unsupported("tools", "This model's chat template has no place for tools.")
    if not (dropped := _dropped(render, messages, tools)):
        return messages
    # Some templates, such as Llama's, write either a message's text or its calls.
    parted: list[Message] = []
    for index, message in enumerate(messages):
        if index in dropped and message["content"] and "tool_calls" in message:
            parted += [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
        else:
            parted.append(message)
    with suppress(InvalidRequest):
        if not _dropped(render, parted, tools):
            return parted
    path, role = f"messages[{dropped[0]}]", messages[dropped[0]]["role"]
    raise InvalidRequest(path, f"This model's chat template would leave out {path}, of the role {role}.")


def _dropped(render: Render, messages: list[Message], tools: Tools) -> list[int]:
    """Mark each message's text and calls, and list the messages of which a mark isn't in the prompt."""
    stem = secrets.token_hex(8)
    owners: dict[str, int] = {}

    def marked(text: str, index: int) -> str:
        owners[mark := f"{stem}{len(owners):08}"] = index
        return text + mark

    probes = []
    for index, message in enumerate(messages):
        probes.append(probe := dict(message))
        if message["content"].strip():
            probe["content"] = marked(message["content"], index)
        if calls := message.get("tool_calls"):
            probe["tool_calls"] = [
                call | {"function": call["function"] | {"name": marked(call["function"]["name"], index)}}
                for call in calls
            ]
    written = set(re.findall(stem + "[0-9]{8}", render(probes, tools)))
    return sorted({index for mark, index in owners.items() if mark not in written})


def _message(given: Json, path: str) -> Message:
    read = converted(given, _Message, path)
    if key := next(filter(given.get, _UNREADABLE), None):
        raise Unsupported(f"{path}.{key}", f"This server doesn't support {path}.{key}.")
    if read.content is None and read.role != "assistant":
        raise InvalidRequest(f"{path}.content", f"{path}.content is missing.")
    message: Message = {
        "role": "system" if read.role == "developer" else read.role,
        "content": _text(read.content or "", f"{path}.content"),
        "name": read.name,
        "reasoning_content": read.reasoning_content,
        "tool_call_id": read.tool_call_id,
        "tool_calls": [_call(call, f"{path}.tool_calls") for call in read.tool_calls or ()] or None,
    }
    return {key: value for key, value in message.items() if value is not None}


def _text(content: str | list[_Part], path: str) -> str:
    if isinstance(content, str):
        return content
    if any(part.type != "text" or part.text is None for part in content):
        raise Unsupported(path, f"This server reads only text in {path}: no images, audio or files.")
    return "\n".join(part.text or "" for part in content)


def _call(call: _Call, path: str) -> Message:
    try:
        arguments = json.loads(call.function.arguments or "{}")  # Templates take an object, not its JSON.
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(path, f"The arguments in {path} are not JSON: {error}.") from error
    function = {"name": call.function.name, "arguments": converted(arguments, dict, path)}
    return {"id": call.id, "type": "function", "function": function}
