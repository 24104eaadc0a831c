"""What is kept of a request, so that people can recognise its entry and compare it with another."""

import re
from typing import Any

from cache_core import make_key

# A request may carry credentials for its tools, such as an MCP server's, and an address may be signed.
_SECRET_FIELD = re.compile(
    r"authorization|authentication|headers|secret|password|credential|api.?key|(key|token|url)$",
    re.IGNORECASE,
)


def digest(text: str) -> str:
    return make_key("excerpt", text)[:16]


def excerpt(value: Any, characters: int) -> Any:
    """Return JSON data with each text cut short, and no credential. A hash stands for what is left out."""
    if isinstance(value, str):
        return value if len(value) <= characters else f"{value[:characters]}… #{digest(value)}"
    if isinstance(value, list | tuple):
        return [excerpt(inner, characters) for inner in value]
    if isinstance(value, dict):
        return {
            name: excerpt(inner, 0 if _SECRET_FIELD.search(name) else characters)
            for name, inner in value.items()
        }
    return value
