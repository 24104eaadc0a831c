"""Telling an error that the request alone has earned, which a recording run may keep.

Providers also answer 400 to a bad key, an empty account or a busy moment, often under the same type as to a
bad request. So an error must blame the request in words that we know, and mention none of those.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

REFUSING_STATUSES = (400, 422)
_ECHOES = ("input", "body", "failed_generation")  # The caller's or the model's words, not the provider's.
_OF_THE_REQUEST = re.compile(
    r"\b(invalid|bad ?request|validation|unprocessable|malformed|unsupported|not supported|unrecognized"
    r"|missing|required|must|too (long|large)|context (length|window|size)|content (filter|policy))"
)
_OF_THE_CALLER_OR_THE_MOMENT = re.compile(
    r"\b(api ?(key|token)|(invalid|incorrect|bad|wrong|missing|your|virtual) key|key (is|was|has|not)\b"
    r"|(invalid|access|bearer|security) token\b|credential|(un)?auth(\b|enticat|ori[sz])|certificate"
    r"|permission|forbidden|access\b|denied|revoked|suspended|account|organi[sz]ation|workspace|project\b"
    r"|team\b|billing|payment|credit|balance|funds|quota|budget|subscription|plan\b|tier\b|spend|arrear"
    r"|(rate|usage|daily|monthly) ?limit|too many requests|per (minute|hour|day)|throttl"
    r"|expired|later\b|retry|temporar|overload|busy|capacity|unavailable|time ?out|timed out|download"
    r"|location|region|country|precondition|operation not allowed)"
)
_QUOTED_NAME = re.compile(r"""['"`]([\w.-]+)['"`]""")


def refusal_in(status: int, content: bytes, request: bytes) -> Any:
    """Return an error's body if any caller would get it for this request at any time, or else None."""
    if status not in REFUSING_STATUSES:
        return None
    try:
        body = json.loads(content)
        text = " ".join(_texts(body))
    except (ValueError, RecursionError):
        return None
    # The caller's own names, such as that of a tool 'get_balance', say nothing of the cause.
    text = _QUOTED_NAME.sub(lambda name: "" if f'"{name[1]}"'.encode() in request else name[0], text)
    words = re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])", " ", text).lower()
    blames_the_request = status == 422 or _OF_THE_REQUEST.search(words)
    return body if blames_the_request and not _OF_THE_CALLER_OR_THE_MOMENT.search(words) else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [inner for name, inner in value.items() if name not in _ECHOES]
    if isinstance(value, str):
        yield value
    for inner in value if isinstance(value, list) else ():
        yield from _texts(inner)
