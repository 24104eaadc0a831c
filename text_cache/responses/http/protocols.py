"""Which HTTP requests are cached, and what they are."""

import re
from enum import Enum
from urllib.parse import unquote

# The address of a stored response or a file, which a request may delete.
DELETABLE = re.compile(r"(?P<base>.*)/(?P<kind>responses|chat/completions|files)/(?P<id>[^/]+)/?")
# Bedrock and Vertex carry Anthropic's Messages, with the model in the path.
_CLOUD_PATH = re.compile(
    r"/model/(?P<bedrock>.+)/invoke(-with-response-stream)?$"
    r"|/publishers/anthropic/models/(?!count-tokens)(?P<vertex>[^/]+):(streamRaw|raw)Predict$"
)


class Protocol(Enum):
    CHAT = "/chat/completions"
    RESPONSES = "/responses"
    MESSAGES = "/v1/messages"
    EMBEDDINGS = "/embeddings"


def protocol_of(method: str, path: str) -> Protocol | None:
    if method != "POST":
        return None
    if _CLOUD_PATH.search(path):
        return Protocol.MESSAGES
    return next((protocol for protocol in Protocol if path.endswith(protocol.value)), None)


def model_in(path: str) -> str | None:
    match = _CLOUD_PATH.search(path)
    return unquote(match["bedrock"] or match["vertex"]) if match else None


def is_bedrock_stream(path: str) -> bool:
    """Tell whether the answer comes in AWS's binary framing rather than as server-sent events."""
    return path.endswith("/invoke-with-response-stream")
