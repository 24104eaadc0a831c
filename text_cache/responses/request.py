"""What makes two requests the same, and the excerpt by which people recognise a stored one."""

import base64
import copy
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from cache_core import make_key
from cache_core.checks import checked_ttl
from text_cache.responses.answer import Answer

# In a provider's chat request, they change neither what is asked nor the answer.
IGNORED_FIELDS = frozenset(
    {
        "cache_control",
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "timeout",
        "user",
    }
)
END_USER_FIELDS = frozenset({"safety_identifier", "user"})
# The model reads these, so there 1 and 1.0 are different tokens.
PROMPT_FIELDS = frozenset(
    {
        "messages",
        "input",
        "prompt",
        "system",
        "tools",
        "functions",
        "response_format",
        "text",
        "output_config",
    }
)
MAX_MODEL_CHARACTERS = 200

StoreIf = Callable[[Any, Any], object]
MAX_TAGS = 100
ENDPOINT_PARTS = "endpoint parts"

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


class Unmatchable(Exception):
    """Only an exact hit may serve this request. The message is the reason under which that is counted."""


class KeyedRequest:
    """A request as it was when this was made, whatever the caller does to it later.

    `ignored` are fields that its provider is known not to read. It is None for a caller's own request.
    """

    def __init__(
        self,
        request: Mapping[str, Any],
        endpoint: str,
        salt: str | None,
        sample: int = 0,
        ignored: Collection[str] | None = None,
    ) -> None:
        if not isinstance(request, Mapping):
            raise TypeError(f"A request is a dict, not {type(request).__name__}.")
        if not isinstance(salt, str | None) or not isinstance(endpoint, str):
            raise TypeError("A salt and an endpoint are strings.")
        if type(sample) is not int or sample < 0:
            raise ValueError(f"A sample is a whole number from 0, not {sample!r}.")
        is_chat = ("messages" in request or "input" in request) and (
            ignored is not None or "model" in request
        )
        kept = {name: value for name, value in request.items() if not (is_chat and name in (ignored or ()))}
        if ignored and is_prewarm(request):
            kept["prompt_cache_options"] = {"prewarm": True}
        try:
            # Twice, because JSON turns keys into strings, and keys of mixed types can't be sorted.
            self._raw_fields: dict[str, Any] = json.loads(json.dumps(kept), object_hook=_with_property_order)
            self.fields = _normalised(self._raw_fields, is_chat)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(
                f"A request is JSON data: {error}. For an SDK's object, pass its .to_dict()."
            ) from error
        self._context = [endpoint, salt, *([sample] if sample else [])]
        self.key = self._hash(self.fields)

    def with_legacy_key(self, endpoint: str) -> Self:
        """Return this request under the key that older entries have, which tells 0 from 0.0."""
        legacy = copy.copy(self)
        legacy.fields, legacy._context = self._raw_fields, [endpoint, *self._context[1:]]
        legacy.key = legacy._hash(legacy.fields)
        return legacy

    def recording_key(self, endpoint: str) -> str:
        """Return the key of its recording. A caller's own request may hold the credential as `api_key`."""
        fields = {name: value for name, value in self.fields.items() if name != "api_key"}
        return make_key(
            "recording", json.dumps([endpoint, *self._context[1:]]), json.dumps(fields, sort_keys=True)
        )

    @property
    def model(self) -> str:
        model = self.fields.get("model")
        name = model[:MAX_MODEL_CHARACTERS] if isinstance(model, str) else ""
        return name.encode(errors="replace").decode()

    def split(self) -> tuple[str, str]:
        """Return a hash of all but the last user text, and that text, or raise `Unmatchable`."""
        field = "messages" if "messages" in self.fields else "input"
        turns = self.fields.get(field)
        if isinstance(turns, str):
            return self._hash(self.fields | {field: None}), turns
        if not isinstance(turns, list) or not turns or not isinstance(last := turns[-1], dict):
            raise Unmatchable("no question")
        content = last.get("content")
        blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
        kinds = [last.get("role"), last.get("type"), *(block.get("type") for block in blocks)]
        if any(kind in ("tool", "function") or str(kind).endswith(("_result", "_output")) for kind in kinds):
            raise Unmatchable("tool turn")
        texts = [block for block in blocks if block.get("type") in ("text", "input_text")]
        text = texts[-1].get("text") if texts else content
        if last.get("role") != "user" or not isinstance(text, str):
            raise Unmatchable("no question")
        rest = [b | {"text": None} if b is texts[-1] else b for b in content] if texts else None  # type: ignore[union-attr]
        return self._hash(self.fields | {field: [*turns[:-1], last | {"content": rest}]}), text

    def _hash(self, fields: dict[str, Any]) -> str:
        return make_key(json.dumps(self._context), json.dumps(fields, sort_keys=True))


def is_prewarm(request: Mapping[str, Any]) -> bool:
    """Tell whether a request only fills OpenAI's prompt cache, and gets no answer."""
    options = request.get("prompt_cache_options")
    return isinstance(options, Mapping) and bool(options.get("prewarm"))


def _normalised(fields: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    """Give each setting one spelling. Other defaults, such as the temperature's, differ between servers."""
    normal = {
        name: value if name in PROMPT_FIELDS else _floats_as_ints(value) for name, value in fields.items()
    }
    if not is_chat:
        return normal
    if normal.get("stream") is False:
        del normal["stream"]
    if isinstance(normal.get("stop"), str):
        normal["stop"] = [normal["stop"]]
    if normal.get("n") == 1:
        del normal["n"]
    return {name: value for name, value in normal.items() if value is not None}


def _floats_as_ints(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _floats_as_ints(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_floats_as_ints(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _with_property_order(fields: dict[str, Any]) -> dict[str, Any]:
    """A model fills in a JSON schema's properties in their order, so there it does matter."""
    properties = fields.get("properties")
    is_schema = fields.get("type") == "object" and isinstance(properties, dict)
    return fields | {"properties": list(fields["properties"].items())} if is_schema else fields


class Origin(NamedTuple):
    context: dict[str, str]  # Hashes of the key's other parts, such as the salt.
    recording_endpoint: str
    address: str  # For messages. It is never stored.


@dataclass(frozen=True)
class Call:
    """A request, with how its caller wants the answer kept."""

    request: KeyedRequest
    legacy: KeyedRequest | None = None  # Where the first release would have stored it.
    origin: Callable[[], Origin] = field(kw_only=True)  # Worked out late, since a hit doesn't need it.
    tags: list[str] = field(default_factory=list)
    ttl: float | None = None  # How long the answer lives, and the oldest that it accepts; 0 for no limit.
    by_meaning: bool = True
    age: int = 0  # Of the answer, in seconds, when it arrives from another cache.
    read: Callable[[Any], Answer] = Answer.of  # Reads a stored response, so that it can be judged.

    @classmethod
    def of(
        cls,
        request: Mapping[str, Any],
        salt: str | None,
        endpoint: str,
        sample: int = 0,
        tags: str | Iterable[str] = (),
        ttl: float | None = None,
    ) -> Self:
        keyed = KeyedRequest(request, endpoint, salt, sample)
        context = hashed_context({"salt": salt, "endpoint": endpoint or None}, sample)
        legacy = keyed.with_legacy_key(endpoint)
        origin = partial(Origin, context, endpoint, endpoint)
        return cls(keyed, legacy, checked_tags(tags), checked_ttl(ttl), origin=origin)

    @property
    def context(self) -> dict[str, str]:
        return self.origin().context

    @cached_property
    def recording_key(self) -> str:
        return self.request.recording_key(self.origin().recording_endpoint)

    @property
    def variants(self) -> list[KeyedRequest]:
        """The request under each key that its answer may be stored with."""
        legacy = self.legacy
        return [self.request, legacy] if legacy and legacy.key != self.request.key else [self.request]

    @property
    def keys(self) -> list[str]:
        return [variant.key for variant in self.variants]


def hashed_context(parts: Mapping[str, str | None], sample: int) -> dict[str, str]:
    """Describe a key's parts by hashes, since a salt, an address or a header may hold a credential."""
    hashes = {name: digest(value) for name, value in parts.items() if value is not None}
    if address := address_digests(parts.get("endpoint") or ""):
        hashes[ENDPOINT_PARTS] = address
    return hashes | ({"sample": str(sample)} if sample else {})


def checked_tags(tags: str | Iterable[str]) -> list[str]:
    listed = [tags] if isinstance(tags, str) else list(tags)
    if len(listed) > MAX_TAGS or not all(isinstance(tag, str) for tag in listed):
        raise ValueError(f"Tags are strings, {MAX_TAGS} at most.")
    return listed


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_FIELD.search(name))


def is_key_header(part_of_context: str) -> bool:
    return part_of_context.startswith("header ") and is_secret_name(part_of_context)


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


def hidden_divergence(first: str, second: str) -> tuple[int, int | None] | None:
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
