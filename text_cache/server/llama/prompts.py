"""What a request must not ask, and which tokens its prompt will have.

llama-server renders only Chat Completions for us, so the other APIs are put in that form first. That is a
guess, used only to find a prefix: the server gets the request itself and compares tokens on its own.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cache_core import make_key
from text_cache.local.runs import Tokens, shared_length
from text_cache.server.errors import ApiError
from text_cache.server.llama.process import LlamaServer

Json = dict[str, Any]

MAX_MESSAGES, MAX_CHARACTERS_PER_TOKEN = 4_096, 128
# Other values would fill other slots, change KV, or set a field behind our back.
FIXED_FIELDS: Json = {"n": 1, "n_cmpl": 1, "n_cache_reuse": 0, "lora": [], "extra_params": {}}
NOT_IN_PROMPT = ("stop", "stop_sequences", "logit_bias", "grammar", "dry_sequence_breakers")
BASE64 = re.compile(r"(data:[\w/+.-]+;base64,)?[A-Za-z0-9+/=\n]*")
MEDIUM = re.compile(r"<medium [0-9a-f]{64}>")
CLAUDE_CODE_STAMP = re.compile(r"\A(x-anthropic-billing-header:.*?cch=).{5};")  # llama-server blanks it.


class Prompt(NamedTuple):
    root: str = ""
    tokens: Tokens = np.empty(0, np.int32)  # Up to the first image.
    image_keys: tuple[str, ...] = ()  # For each image, a hash of the prompt up to its end.


def checked_body(server: LlamaServer, content: bytes) -> Json:
    try:
        body: Json = json.loads(content)
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
        asked = {name: value for name, value in body.items() if name not in NOT_IN_PROMPT}
        text = "\n".join(_texts(asked))
    except (ValueError, AttributeError, RecursionError) as error:
        raise ApiError(400, "The body must be a JSON object, with valid Unicode.") from error
    for name, value in FIXED_FIELDS.items():
        if body.get(name) not in (None, value):
            raise ApiError(400, f"{name} can only be {value} on this server.", name, "unsupported_value")
    messages = body.get("messages") or body.get("input")
    is_crowded = isinstance(messages, list) and len(messages) > MAX_MESSAGES
    if is_crowded or len(text) > MAX_CHARACTERS_PER_TOKEN * server.context:
        limits = f"{MAX_MESSAGES:,} messages, and the context is {server.context:,} tokens"
        raise ApiError(400, f"The prompt is too long: it may have {limits}.", None, "context_length_exceeded")

    as_text, as_read = (
        server.call("/tokenize", {"content": text, "parse_special": special})["tokens"]
        for special in (False, True)
    )
    if as_text != as_read:
        place = shared_length(np.array(as_text), np.array(as_read))
        near = server.call("/detokenize", {"tokens": as_read[place : place + 3]})["content"]
        message = f"The request spells one of the model's control tokens, at {near!r}. Remove or escape it."
        raise ApiError(400, message, None, "control_token")
    with suppress(AttributeError, KeyError, TypeError):  # llama-server says what is malformed.
        _mend(body)
    return body


def prompt_of(server: LlamaServer, root: str, path: str, body: Json) -> Prompt:
    try:
        chat = AS_CHAT[path](body)
        messages = [message | {"content": _content(message.get("content"))} for message in chat["messages"]]
        text = server.call("/apply-template", chat | {"messages": messages})["prompt"]
    except (ApiError, AttributeError, LookupError, TypeError):
        return Prompt(root)
    tokens = server.call("/tokenize", {"content": MEDIUM.split(text)[0], "add_special": True})["tokens"]
    if len(tokens) >= server.context:
        message = f"The prompt has {len(tokens):,} tokens, but the context is {server.context:,}."
        raise ApiError(400, message, None, "context_length_exceeded")
    image_keys = tuple(make_key(root, text[: medium.end()]) for medium in MEDIUM.finditer(text))
    return Prompt(root, np.array(tokens, np.int32), image_keys)


def _texts(value: Any) -> Iterator[str]:
    """Yield each text as a template may write it: with its parts joined, or with its JSON decoded."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for field in ("text", "thinking") if len(value) > 1 else ():
            yield "".join(str(part.get(field, "")).strip() for part in value if isinstance(part, dict))
        for part in value:
            yield from _texts(part)
    elif isinstance(value, dict):
        for name, part in value.items():
            yield name
            if not (name in ("url", "image_url", "data") and BASE64.fullmatch(str(part))):
                yield from _texts(part)
        if isinstance(arguments := value.get("arguments"), str):
            with suppress(ValueError):
                yield from _texts(json.loads(arguments))


def _mend(body: Json) -> None:
    """Rewrite two forms that the SDKs send. llama-server ignores the first, and refuses the second."""
    if isinstance(choice := body.get("tool_choice"), dict) and (name := _tool_name(choice)):
        body["tools"] = [tool for tool in body.get("tools") or () if _tool_name(tool) == name]
        if not body["tools"]:
            raise ApiError(400, "tool_choice names a function that isn't among the tools.", "tool_choice")
        body["tool_choice"] = {"type": "any"} if choice["type"] == "tool" else "required"
    for item in body.get("input", ()):
        if isinstance(item, dict) and item.get("role") == "assistant":
            item.setdefault("type", "message")


def _tool_name(tool: Json) -> Any:
    return tool.get("function", tool).get("name")


def _from_responses(body: Json) -> Json:
    messages: list[Json] = []
    if "instructions" in body:
        messages.append({"role": "system", "content": body["instructions"] or ""})
    if isinstance(items := body["input"], str):
        messages.append({"role": "user", "content": items})
    for item in items if isinstance(items, list) else ():
        content = item.get("content") or []
        parts = [{"text": content}] if isinstance(content, str) else content
        if item.get("type") == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif item.get("role", "assistant") != "assistant":
            messages.append({"role": item["role"], "content": parts})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            if item["type"] == "function_call":
                messages[-1]["tool_calls"].append(_call(item["call_id"], item["name"], item["arguments"]))
            elif item["type"] == "reasoning":
                messages[-1]["reasoning_content"] = parts[0]["text"]
            else:
                messages[-1]["content"] += parts
    tools = [{"type": "function", "function": tool} for tool in body.get("tools", ()) if "name" in tool]
    chat = body | {"messages": messages, "tools": tools}
    if (wanted := body.get("text", {}).get("format")) is not None:
        chat["response_format"] = wanted
    return chat | {"reasoning_effort": (body.get("reasoning") or {}).get("effort", "")}


def _from_messages(body: Json) -> Json:
    messages: list[Json] = []
    if (system := body.get("system")) is not None:
        texts = [system] if isinstance(system, str) else [block["text"] for block in system]
        unstamped = "".join(CLAUDE_CODE_STAMP.sub(r"\1fffff;", text) for text in texts)
        messages.append({"role": "system", "content": unstamped})
    for message in body["messages"]:
        messages += [message] if isinstance(message["content"], str) else _from_blocks(message)
    tools = [
        {
            "type": "function",
            "function": {"description": "", **tool, "parameters": tool.get("input_schema", {})},
        }
        for tool in body.get("tools", ())
    ]
    return {
        "messages": messages,
        "tools": tools,
        "reasoning_effort": body.get("output_config", {}).get("effort", ""),
        "chat_template_kwargs": body.get("chat_template_kwargs", {}),
    }


def _from_blocks(message: Json) -> Iterator[Json]:
    def blocks(*types: str) -> list[Json]:
        return [block for block in message["content"] if block["type"] in types]

    turn = {
        "content": blocks("text", "image") or "",
        "reasoning_content": "".join(block["thinking"] for block in blocks("thinking")),
        "tool_calls": [
            _call(use["id"], use["name"], json.dumps(use["input"], ensure_ascii=False, separators=(",", ":")))
            for use in blocks("tool_use")
        ],
    }
    if any(turn.values()):
        yield {"role": message["role"], **turn}
    for result in blocks("tool_result"):
        content = result.get("content", "")
        if isinstance(content, list) and all(part["type"] == "text" for part in content):
            content = "".join(part["text"] for part in content)
        yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": content}


def _call(identifier: str, name: str, arguments: str) -> Json:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def _content(content: Any) -> Any:
    """Put a hash in each image's place, so that it isn't decoded twice."""
    if not isinstance(content, list):
        return content
    texts = (part["text"] if "text" in part else f"<medium {make_key(json.dumps(part))}>" for part in content)
    return [{"type": "text", "text": text} for text in texts]


AS_CHAT = {
    "/v1/chat/completions": Json.copy,
    "/v1/responses": _from_responses,
    "/v1/messages": _from_messages,
}
