"""A request, with how its caller wants the answer kept."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from cache_core.checks import checked_ttl
from text_cache.responses.answers import Answer
from text_cache.responses.excerpts import address_digests, digest
from text_cache.responses.requests import KeyedRequest

StoreIf = Callable[[Any, Any], object]
MAX_TAGS = 100
ENDPOINT_PARTS = "endpoint parts"


class Origin(NamedTuple):
    context: dict[str, str]  # Hashes of the key's other parts, such as the salt.
    recording_endpoint: str
    address: str  # For messages. It is never stored.


@dataclass(frozen=True)
class Call:
    request: KeyedRequest
    former: KeyedRequest | None = None  # Where the first release would have stored it.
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
        context = described({"salt": salt, "endpoint": endpoint or None}, sample)
        former = keyed.as_spelled(endpoint)
        origin = partial(Origin, context, endpoint, endpoint)
        return cls(keyed, former, checked_tags(tags), checked_ttl(ttl), origin=origin)

    @property
    def context(self) -> dict[str, str]:
        return self.origin().context

    @cached_property
    def recording_key(self) -> str:
        return self.request.recording_key(self.origin().recording_endpoint)

    @property
    def spellings(self) -> list[KeyedRequest]:
        former = self.former
        return [self.request, former] if former and former.key != self.request.key else [self.request]


def described(parts: Mapping[str, str | None], sample: int) -> dict[str, str]:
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
