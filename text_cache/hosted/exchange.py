"""One HTTP request, seen by the cache. Nothing here waits for the network."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from text_cache.hosted import protocols
from text_cache.hosted.headers import KEY_HEADER, KIND_HEADER, OUR_HEADERS, RequestHeaders
from text_cache.responses.calls import Call, StoreIf
from text_cache.responses.pending import Pending
from text_cache.responses.requests import KeyedRequest
from text_cache.responses.store import Hit, ResponseStore
from text_cache.responses.usage import provider_counts, sent_counts


@dataclass(frozen=True)
class Settings:
    store: ResponseStore
    pending: Pending
    salt: str | None
    breakpoints: bool | None
    on_hit: Callable[[Hit], object] | None
    tags: list[str]
    store_if: StoreIf | None
    shares_between_keys: bool
    # The hosts and models that have refused a request with our breakpoints, and taken it without.
    refusing_breakpoints: set[tuple[str, str]] = field(default_factory=set)


class Reply(NamedTuple):
    """A whole response, of which any number of callers can get their own."""

    status: int
    headers: list[tuple[bytes, bytes]]
    content: bytes

    @classmethod
    def error(cls, status: int, message: str) -> "Reply":
        """In a form that both providers' SDKs show."""
        body = {"type": "error", "error": {"type": "response_cache_error", "message": message}}
        return cls(status, [(b"content-type", b"application/json")], json.dumps(body).encode())

    def response_to(self, request: Any, http: Any) -> Any:
        headers = [*self.headers, (b"content-length", b"%d" % len(self.content))]
        response = http.Response(
            self.status, headers=headers, stream=http.ByteStream(self.content), request=request
        )
        response.elapsed = timedelta()
        return response


class Exchange(ABC):
    """`http` is the request's package: httpx2, or httpx."""

    is_stream = False

    def __init__(self, request: Any, body: dict[str, Any], settings: Settings, http: Any) -> None:
        self.request, self.body, self.settings, self.http = request, body, settings, http
        self.headers, self.store = RequestHeaders(request), settings.store
        self.stores = self.headers.stores and not protocols.must_reach_provider(body)
        self.reads = self.stores and self.headers.reads
        self.model = protocols.model_in(request.url.path)
        self._endpoint = self.headers.endpoint(settings.shares_between_keys)
        keyed = self.keyed(body)
        former = keyed.as_spelled(self.headers.former_endpoint()) if settings.shares_between_keys else None
        context = self.headers.context(settings.salt, settings.shares_between_keys)
        max_age = self.headers.max_age  # A client may shorten the cache's lifetime, but not lengthen it.
        ttl = min(max_age, self.store.ttl or max_age) if max_age else None
        self.call = Call(keyed, former, context, [*settings.tags, *self.headers.tags], ttl)

    @abstractmethod
    def look_up(self) -> list[Hit] | None:
        """The hits that answer the whole request, or None. Only called if `reads`."""

    @abstractmethod
    def replayed(self, hits: list[Hit]) -> bytes:
        """The body for those hits."""

    @abstractmethod
    def rewritten(self) -> dict[str, Any] | None:
        """A body to send in place of the caller's."""

    @abstractmethod
    def rewriting_was_refused(self, original_was_taken: bool) -> None:
        """The answer that follows is to the caller's own body."""

    @abstractmethod
    def finish_body(self, content: bytes) -> bytes | None:
        """Store the provider's answer, and return the caller's. None asks for the original to be sent."""

    def keyed(self, body: dict[str, Any]) -> KeyedRequest:
        body = {"model": self.model} | body if self.model else body
        return KeyedRequest(body, self._endpoint, self.settings.salt, self.headers.sample)

    def replay(self, hits: list[Hit]) -> Reply:
        for hit in hits if self.settings.on_hit else ():
            self.settings.on_hit(hit)  # type: ignore[misc]
        return Reply(200, self.own_headers(hits[0].kind, hits[0]._key), self.replayed(hits))

    def own_headers(self, kind: str, key: str) -> list[tuple[bytes, bytes]]:
        media_type = "text/event-stream" if self.is_stream else "application/json"
        headers = {"content-type": f"{media_type}; charset=utf-8", KIND_HEADER: kind, KEY_HEADER: key}
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    def outgoing(self, body: dict[str, Any] | None = None) -> Any:
        """The caller's request, with this body if one is given."""
        request = self.request
        if body is None and (
            self.headers.is_signed or not any(name in request.headers for name in OUR_HEADERS)
        ):
            return request
        dropped = ("content-length", "transfer-encoding", *OUR_HEADERS)
        headers = [one for one in request.headers.raw if one[0].decode().lower() not in dropped]
        content = request.content if body is None else json.dumps(body)
        return self.http.Request(
            "POST", request.url, headers=headers, content=content, extensions=request.extensions
        )

    @property
    def read_timeout(self) -> float | None:
        """The seconds that the caller would wait for the provider."""
        seconds: float | None = self.request.extensions.get("timeout", {}).get("read")
        return seconds

    def count_sent(self, usage: Any) -> None:
        self.store.cache.count(provider_counts(usage) | sent_counts(self.call.request.model, usage))
