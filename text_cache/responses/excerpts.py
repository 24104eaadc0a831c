"""What is kept of a request, so that people can recognise its entry and compare it with another."""

import base64
import hashlib
import re
from typing import Any
from urllib.parse import urlsplit

from cache_core import make_key

# A request may carry credentials for its tools, such as an MCP server's, and an address may be signed.
_SECRET_FIELD = re.compile(
    r"authorization|authentication|headers|secret|password|credential|api.?key|(auth|key|token|url)$",
    re.IGNORECASE,
)
# A cut text ends with its hash and its checkpoints, which are short hashes of ever longer starts of it.
# They are far apart, so that they tell where two texts part, and can't be used to spell one out.
_CUT = re.compile(
    r"(?P<start>.*)… #(?P<digest>[0-9a-f]{16})( ~(?P<step>[1-9]\d{1,9}):(?P<sums>[\w-]*))?", re.S
)
_CHECKPOINTS = re.compile(r'(?<= #[0-9a-f]{16}) ~\d+:[\w-]*(?=")')
MIN_STEP, MAX_CHECKPOINTS, CHECKPOINT_CHARACTERS = 64, 64, 3
ADDRESS_PARTS = ("scheme", "host", "port", "path", "query")
_PLAIN_SEGMENT = re.compile(r"[a-z]{0,12}|v\d[a-z\d]{0,6}")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_FIELD.search(name))


def digest(text: str) -> str:
    return make_key("excerpt", text)[:16]


def excerpt(value: Any, characters: int) -> Any:
    """Return JSON data with each text cut short, and no credential. A hash stands for what is left out."""
    if isinstance(value, str):
        if len(value) <= characters:
            return value
        return f"{value[:characters]}… #{digest(value)}{_checkpoints(value) if characters else ''}"
    if isinstance(value, list | tuple):
        return [excerpt(inner, characters) for inner in value]
    if isinstance(value, dict):
        return {
            name: excerpt(inner, 0 if is_secret_name(name) else characters) for name, inner in value.items()
        }
    return value


def without_checkpoints(json_text: str) -> str:
    return _CHECKPOINTS.sub("", json_text)


def is_same_text(first: str, second: str) -> bool:
    """Compare two texts, of which either may be an excerpt of any length."""
    if first == second:
        return True
    cuts = _CUT.fullmatch(first), _CUT.fullmatch(second)
    pairs = zip(cuts, (first, second), strict=True)
    return any(cuts) and len({cut["digest"] if cut else digest(text) for cut, text in pairs}) == 1


def hidden_parting(first: str, second: str) -> tuple[int, int | None] | None:
    """Return the range of characters in which two texts part, if their excerpts read the same.

    The range has no end if they agree at every checkpoint that both have.
    """
    cuts = [cut for text in (first, second) if (cut := _CUT.fullmatch(text))]
    starts = sorted(
        (cut["start"] if (cut := _CUT.fullmatch(text)) else text for text in (first, second)), key=len
    )
    if not cuts or not starts[0] or not starts[1].startswith(starts[0]):
        return None
    equal = len(starts[0])
    if len(cuts) == 2:
        first_sums, second_sums = map(_sums_by_position, cuts)
        for position in sorted(first_sums.keys() & second_sums.keys()):
            if first_sums[position] != second_sums[position]:
                return equal, position
            equal = max(equal, position)
    return equal, None


def address_digests(address: str) -> str | None:
    """Hash each part of a URL by itself, so that a miss can name the part that changed."""
    parts = _address_parts(address)
    return " ".join(digest(part)[:8] for part in parts) if parts else None


def shown_address(address: str) -> str | None:
    """Return a URL for a message, without what may be secret: its user, its query and ids in its path."""
    if not (parts := _address_parts(address)):
        return None
    scheme, host, port, path, query = parts
    path = "/".join(segment if _PLAIN_SEGMENT.fullmatch(segment) else "…" for segment in path.split("/"))
    return f"{scheme}://{host}{port and f':{port}'}{path}{query and '?…'}"


def _address_parts(address: str) -> tuple[str, ...] | None:
    try:
        url = urlsplit(address)
        return (url.scheme, url.hostname, str(url.port or ""), url.path, url.query) if url.hostname else None
    except ValueError:  # A caller's own `endpoint` may be any text.
        return None


def _checkpoints(text: str) -> str:
    step = MIN_STEP
    while len(text) > step * MAX_CHECKPOINTS:
        step *= 2  # So that texts of different lengths have checkpoints in common.
    running, sums = hashlib.sha256(), []
    for start in range(0, len(text), step):
        running.update(text[start : start + step].encode(errors="surrogatepass"))
        sums.append(base64.urlsafe_b64encode(running.digest()).decode()[:CHECKPOINT_CHARACTERS])
    return f" ~{step}:{''.join(sums)}"


def _sums_by_position(cut: re.Match[str]) -> dict[int, str]:
    sums = re.findall("." * CHECKPOINT_CHARACTERS, cut["sums"] or "")
    return {number * int(cut["step"]): checksum for number, checksum in enumerate(sums, 1)}
