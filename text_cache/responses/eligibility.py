"""Which requests have an answer that depends on the request alone.

Tools and content are checked against what is known to be safe, so a provider's next invention is a miss.
An id counts as an address: what it names is not in the body, and can be deleted or expire.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from text_cache.responses.request import is_prewarm

# Each reason names a counter, so none holds text from the request.
PROVIDER_TOOL = "provider tool"
PROVIDER_STATE = "provider state"
BY_ADDRESS = "content by address"
STORED = "stored by the provider"
PREWARM = "prewarm"
LATE_CHUNKING = "late chunking"
UNKNOWN_CONTENT = "unknown content"
UNKNOWN_FIELD = "unknown field"


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Settings that hold a list or an object, or whose name would otherwise look like a search or a state.
_SETTINGS = _names(
    # OpenAI and Anthropic.
    "access_programs anthropic_beta audio betas billing_policy cache_control compaction context_management "
    "diagnostics function_call functions image include logit_bias metadata modalities moderation "
    "output_config output_format prediction prompt_cache_options reasoning response_format resumption stop "
    "stop_sequences stream_options text thinking tool_choice "
    # The SDKs' own arguments, which get_or_call sees.
    "extra_headers extra_query timeout "
    # vLLM, SGLang, llama.cpp and Ollama.
    "bad_words chat_template_kwargs custom_params dry_sequence_breakers format guided_choice guided_json "
    "json_schema logits_processors lora mm_processor_kwargs options response_schema samplers stop_regex "
    "structured_outputs use_beam_search vllm_xargs "
    # Gateways and other providers.
    "allowed_openai_params image_config provider safety_settings tags thinking_config trace transforms usage"
)
# Any other field is judged by the words in its name, such as enable_search, mcp_servers or session_id.
_FIELD_WORDS = {
    **dict.fromkeys(
        _names(
            "search websearch web internet online browse browsing grounding retrieval rag knowledge sources "
            "plugin plugins connector connectors mcp interpreter execution"
        ),
        PROVIDER_TOOL,
    ),
    **dict.fromkeys(
        _names("conversation thread session container background previous cached preset agent memory"),
        PROVIDER_STATE,
    ),
    **dict.fromkeys(_names("url urls uri file files"), BY_ADDRESS),
}
_FIELDS = {
    **dict.fromkeys(_names("chat_id assistant_id prompt_id fallback_credit_token"), PROVIDER_STATE),
    "late_chunking": LATE_CHUNKING,  # Each text's vector depends on the others in its batch.
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")
_SEARCHING_MODEL = re.compile(
    r"(?<![a-z])(search-(preview|api)|deep-?(re)?search|online|sonar|compound)(?![a-z])|[-:]search$"
)

_CLIENT_TOOLS = _names("function custom local_shell apply_patch computer computer_use_preview")
_ANTHROPIC_CLIENT_TOOL = re.compile(
    r"(bash|text_editor|computer|memory|computer_toolset|browser_toolset)_\d{8}"
)

# The parts that are whole in the body. Calls' arguments are the model's own words, so no one looks inside.
_PLAIN_PARTS = _names(
    "text input_text output_text refusal thinking redacted_thinking reasoning reasoning_text summary_text "
    "compaction compaction_trigger fallback tool_use tool_reference browser_state image_embeds "
    "current_time_reminder function_call custom_tool_call computer_call local_shell_call shell_call "
    "apply_patch_call tool_search_call local_shell_call_output shell_call_output apply_patch_call_output"
)
# The parts that hold other parts, and the field in which they do.
_HOLDERS = {
    **dict.fromkeys(_names("tool_result search_result content"), "content"),
    **dict.fromkeys(_names("function_call_output custom_tool_call_output computer_call_output"), "output"),
}
_MEDIA_PARTS = _names(
    "image document file image_url audio_url video_url document_url input_image input_file input_audio "
    "input_video computer_screenshot"
)
_ADDRESS = re.compile(r"(?!data:)[a-z][a-z0-9+.-]{0,30}:", re.IGNORECASE)


def is_chat_request(request: Mapping[str, Any]) -> bool:
    """Tell a Chat Completions, Responses, Messages or embeddings body from a dict of the caller's own."""
    has_model = isinstance(request.get("model"), str)
    if isinstance(messages := request.get("messages"), list | tuple):
        # Azure, Bedrock and Vertex have the model in the path.
        return has_model or any(isinstance(message, Mapping) and "role" in message for message in messages)
    if isinstance(prompt := request.get("prompt"), Mapping) and "id" in prompt:
        return True
    if isinstance(request.get("input"), str | list | tuple):
        return has_model or "tools" in request
    return has_model and any(map(request.get, ("previous_response_id", "conversation", "instructions")))


def why_not_replayable(request: Mapping[str, Any]) -> str | None:
    """Return the reason why a request has to reach the provider, or None if it needn't."""
    if not isinstance(request, Mapping) or not is_chat_request(request):
        return None
    if isinstance(extra := request.get("extra_body"), Mapping):  # An SDK merges it into the body.
        request = {**request, "extra_body": None, **extra}
    if is_prewarm(request):
        return PREWARM
    if "messages" in request and request.get("store"):  # In Responses it is the default.
        return STORED
    try:
        return _check_fields(request)
    except RecursionError:
        return UNKNOWN_CONTENT


def _first(check: Callable[[Any], str | None], values: Any) -> str | None:
    """Return the first reason that a list, or a lone value, gives."""
    if isinstance(values, list | tuple):
        return next(filter(None, map(check, values)), None)
    return None if values is None else check(values)


def _check_fields(fields: Any) -> str | None:
    if not isinstance(fields, Mapping):
        return UNKNOWN_FIELD
    for name, value in fields.items():
        # An empty object is not off: web_search_options={} searches.
        if name in _SETTINGS or value is None or value is False or (isinstance(value, list) and not value):
            continue
        check = _CHECKS.get(name)
        if reason := _first(check, value) if check else _check_other_field(str(name), value):
            return reason
    return None


def _check_other_field(name: str, value: Any) -> str | None:
    """A plain setting is safe without being known, because it is part of the key."""
    words = (_FIELD_WORDS.get(word.lower()) for word in _WORD.findall(name))
    if reason := _FIELDS.get(name) or next(filter(None, words), None):
        return reason
    if isinstance(value, str):
        return BY_ADDRESS if value.startswith(("http://", "https://")) and name != "user" else None
    numbers = value if isinstance(value, list | tuple) else [value]
    return None if all(isinstance(number, int | float) for number in numbers) else UNKNOWN_FIELD


def _check_model(model: Any) -> str | None:
    name = str(model.get("model") if isinstance(model, Mapping) else model).lower()
    if "@preset/" in name:  # OpenRouter keeps its prompt and settings, which can be edited.
        return PROVIDER_STATE
    return PROVIDER_TOOL if _SEARCHING_MODEL.search(name) else None


def _check_tool(tool: Any) -> str | None:
    if not isinstance(tool, Mapping) or not isinstance(kind := tool.get("type") or "", str):
        return PROVIDER_TOOL
    match kind:
        case "namespace":
            return _first(_check_tool, tool.get("tools"))
        case "":  # Anthropic's own tools have a type, and Gemini's, such as google_search, have no name.
            on_client = "name" in tool or "function" in tool
        case "shell":
            environment = tool.get("environment")
            on_client = isinstance(environment, Mapping) and environment.get("type") == "local"
        case "tool_search" | "video_read":
            on_client = tool.get("execution") == "client"
        case _:
            on_client = kind in _CLIENT_TOOLS or bool(_ANTHROPIC_CLIENT_TOOL.fullmatch(kind))
    return None if on_client else PROVIDER_TOOL


def _check_part(part: Any) -> str | None:
    """Check a message, an input item, a part of their content, or an input to embed."""
    if isinstance(part, str | int | float | None):
        return None
    if isinstance(part, list | tuple):
        return _first(_check_part, part)
    if not isinstance(part, Mapping) or not isinstance(kind := part.get("type") or "", str):
        return UNKNOWN_CONTENT
    if kind in _PLAIN_PARTS:
        return None
    if kind == "message" or (not kind and "role" in part):
        return _check_message(part)
    if kind in _HOLDERS:
        return _first(_check_part, part.get(_HOLDERS[kind]))
    if kind in _MEDIA_PARTS:
        return _check_media(part)
    if kind in ("additional_tools", "tool_search_output"):
        return _first(_check_tool, part.get("tools"))
    if kind == "item_reference" or (not kind and "id" in part):
        return PROVIDER_STATE
    if not kind and part.keys() <= {"text", "image", "cache_control"}:  # Jina's inputs.
        return _check_media(part)
    return UNKNOWN_CONTENT


def _check_message(message: Mapping[str, Any]) -> str | None:
    if message.get("audio"):  # The id of an earlier spoken answer.
        return PROVIDER_STATE
    if message.get("attachments") or message.get("file_ids"):
        return BY_ADDRESS
    return (
        _first(_check_part, message.get("content"))
        or _first(_check_tool, message.get("tools"))
        or _first(_check_bytes, message.get("images"))
    )


def _check_media(media: Mapping[str, Any]) -> str | None:
    """Providers nest and name a picture's or a file's source in many ways, so each field is judged alike."""
    for name, value in media.items():
        if value is None:
            continue
        if name == "source":
            reason = _check_source(value)
        elif isinstance(value, Mapping):
            reason = _check_media(value)
        elif name in ("data", "file_data", "image"):
            reason = _first(_check_bytes, value)
        elif str(name).endswith(("url", "uri", "id", "path")):
            reason = None if isinstance(value, str) and value[:5].lower() == "data:" else BY_ADDRESS
        else:
            reason = UNKNOWN_CONTENT if isinstance(value, list | tuple) else None
        if reason:
            return reason
    return None


def _check_source(source: Any) -> str | None:
    kind = source.get("type") if isinstance(source, Mapping) else None
    if kind == "content":
        return _check_part(source)
    return None if kind in ("base64", "text") else BY_ADDRESS


def _check_bytes(data: Any) -> str | None:
    """Some servers take an address where base64 belongs."""
    return None if isinstance(data, str) and not _ADDRESS.match(data) else BY_ADDRESS


def _check_prompt(prompt: Any) -> str | None:
    return PROVIDER_STATE if isinstance(prompt, Mapping) else None  # A stored prompt can be edited.


_CHECKS: dict[str, Callable[[Any], str | None]] = {
    **dict.fromkeys(("messages", "input", "system", "instructions"), _check_part),
    **dict.fromkeys(("model", "models", "fallbacks"), _check_model),
    **dict.fromkeys(("extra_body", "google"), _check_fields),
    "tools": _check_tool,
    "prompt": _check_prompt,
}
