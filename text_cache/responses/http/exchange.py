"""One HTTP request, seen by the cache. Nothing here waits for the network."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from email.utils import formatdate
from functools import lru_cache, partial
from typing import Any, NamedTuple

from text_cache.responses.answers import Answer
from text_cache.responses.calls import Call, StoreIf
from text_cache.responses.deletions import Deletion
from text_cache.responses.eligibility import why_not_replayable
from text_cache.responses.http import protocols
from text_cache.responses.http.certificates import certificate_of
from text_cache.responses.http.headers import (
    KEY_HEADER,
    KIND_HEADER,
    OUR_HEADERS,
    RequestHeaders,
    directives,
    seconds,
)
from text_cache.responses.http.protocols import Protocol
from text_cache.responses.http.refusals import refusal_in
from text_cache.responses.http.transcript import answer_in_events
from text_cache.responses.pending import Pending
from text_cache.responses.requests import END_USER_FIELDS, IGNORED_FIELDS, KeyedRequest
from text_cache.responses.store import Answered, Hit, ResponseStore
from text_cache.responses.usage import sent_counts

_http_date = lru_cache(1024)(partial(formatdate, usegmt=True))


@dataclass(frozen=True)
class Settings:
    store: ResponseStore
    pending: Pending
    ignored_headers: frozenset[str]
    salt: str | None
    breakpoints: bool | None
    on_hit: Callable[[Hit], object] | None
    tags: list[str]
    store_if: StoreIf | None
    shares_between_keys: bool
    # The hosts and models that have refused a request with our breakpoints, and taken it without.
    refusing_breakpoints: set[tuple[str, str]] = field(default_factory=set)

    def __post_init__(self) -> None:
        if not isinstance(self.salt, str | None):
            raise TypeError("A salt is a string.")


class Reply(NamedTuple):
    """A whole response, of which any number of callers can get their own."""

    status: int
    headers: list[tuple[bytes, bytes]]
    content: bytes

    @classmethod
    def error(cls, status: int, message: str) -> "Reply":
        """Make an error in a form that both providers' SDKs show."""
        body = {"type": "error", "error": {"type": "response_cache_error", "message": message}}
        headers = [(b"content-type", b"application/json"), (b"date", _http_date(int(time.time())).encode())]
        return cls(status, headers, json.dumps(body).encode())

    @classmethod
    def miss(cls, status: int, message: str) -> "Reply":
        """Make the error for a request that may not be sent. The SDKs would otherwise try it again."""
        reply = cls.error(status, message)
        return reply._replace(headers=[*reply.headers, (b"x-should-retry", b"false")])

    def response_to(self, request: Any, http: Any) -> Any:
        headers = [*self.headers, (b"content-length", b"%d" % len(self.content))]
        response = http.Response(
            self.status, headers=headers, stream=http.ByteStream(self.content), request=request
        )
        response.elapsed = timedelta()
        return response


class Exchange(ABC):
    """One request is looked up, sent and stored. `client` sends it, and `http` is their package."""

    def __init__(
        self,
        request: Any,
        body: dict[str, Any],
        settings: Settings,
        client: Any,
        http: Any,
        signer: str | None,
    ) -> None:
        self.request, self.body, self.settings, self.http = request, body, settings, http
        self.protocol = protocols.protocol_of(request.method, request.url.path)
        self.is_stream = self.protocol is not Protocol.EMBEDDINGS and bool(body.get("stream"))
        self._client, self._certificate = client, certificate_of(client, request.url, http)
        self.headers = RequestHeaders(request, settings.ignored_headers, signer, self._certificate)
        self.store = settings.store
        # A batch of embeddings is stored input by input, which no caller can vouch for.
        is_vouched_for = self.headers.is_replayable and self.protocol is not Protocol.EMBEDDINGS
        self.bypass = (
            (None if is_vouched_for else why_not_replayable(body)) if self.headers.stores else "asked"
        )
        self.stores = not self.bypass
        self.reads = self.stores and self.headers.reads
        self.may_be_shared = True  # Until the provider's headers say otherwise.
        self.model = protocols.model_in(request.url.path)
        self._endpoint = self.headers.endpoint(settings.shares_between_keys)
        keyed = self.keyed(body)
        former = keyed.as_spelled(self.headers.former_endpoint()) if settings.shares_between_keys else None
        max_age = self.headers.max_age  # A client may shorten the cache's lifetime, but not lengthen it.
        ttl = min(max_age, self.store.ttl or max_age) if max_age else None
        origin = partial(self.headers.origin, settings.salt, settings.shares_between_keys)
        read = answer_in_events if self.is_stream else Answer.of
        self.call = Call(keyed, former, [*settings.tags, *self.headers.tags], ttl, origin=origin, read=read)
        self._age, self._started = 0, time.monotonic()

    def deleted_meanwhile(self) -> list[Deletion]:
        recent = (deletion for when, deletion in self.store.deletions.copy() if when >= self._started)
        return [deletion for deletion in recent if deletion.reaches(self.call.context)]

    @property
    def missed_call(self) -> Call:
        return self.call

    @abstractmethod
    def look_up(self) -> list[Hit] | None:
        """Return the hits that answer the whole request, or None. It is called only if `reads`."""

    @abstractmethod
    def replayed(self, hits: list[Hit]) -> bytes:
        """Return the body that replays the hits."""

    @abstractmethod
    def rewritten(self) -> dict[str, Any] | None:
        """Return a body to send in place of the caller's, if there is one."""

    @abstractmethod
    def rewriting_was_refused(self, original_was_taken: bool) -> None:
        """Note that the provider refused our body, so that the next answer is to the caller's own."""

    @abstractmethod
    def finish_body(self, content: bytes) -> bytes | None:
        """Store the provider's answer, and return the caller's. None asks for the original to be sent."""

    def keyed(self, body: dict[str, Any]) -> KeyedRequest:
        body = {"model": self.model} | body if self.model else body
        # The id of a response that the provider keeps lets its holder read and continue it.
        is_kept = body.get("store") is not False if self.protocol is Protocol.RESPONSES else body.get("store")
        ignored = IGNORED_FIELDS - END_USER_FIELDS if is_kept else IGNORED_FIELDS
        return KeyedRequest(body, self._endpoint, self.settings.salt, self.headers.sample, ignored)

    def replay(self, hits: list[Hit]) -> Reply:
        if on_hit := self.settings.on_hit:
            for hit in hits:
                on_hit(hit)
        details = [hit._details for hit in hits if hit._details]
        status = details[0].status if details else 200
        stored_at = min((one.stored_at for one in details), default=None)
        headers = self.own_headers(hits[0].kind, hits[0]._key, stored_at, status)
        return Reply(status, headers, self.replayed(hits) if status == 200 else hits[0]._body)

    def own_headers(
        self, kind: str, key: str, stored_at: float | None = None, status: int = 200
    ) -> list[tuple[bytes, bytes]]:
        now = time.time()
        media_type = "text/event-stream" if self.is_stream and status == 200 else "application/json"
        headers = {
            "content-type": f"{media_type}; charset=utf-8",
            "date": _http_date(int(stored_at or now)),
            "age": str(max(int(now - (stored_at or now)), 0)),
            KIND_HEADER: kind,
            KEY_HEADER: key,
        }
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    def read_response_headers(self, headers: Any) -> None:
        control = directives(headers)
        is_private = "private" in control and self.settings.shares_between_keys
        self.may_be_shared = "no-store" not in control and not is_private
        self._age = seconds(headers.get("age", "")) or 0

    def keep(self, answers: Sequence[Answered], flaw: str | None, response: Any, status: int = 200) -> None:
        """Store the answers in one response, unless something speaks against that."""
        if self.stores:
            rule = self.settings.store_if
            aged = [(replace(call, age=self._age), one, usage) for call, one, usage in answers]
            flaw = flaw if self.may_be_shared else "no-store"
            if any(deletion.is_named_in(self.body, response) for deletion in self.deleted_meanwhile()):
                flaw = "deleted"
            if certificate_of(self._client, self.request.url, self.http) != self._certificate:
                flaw = "certificate changed"
            self.store.keep(
                aged if self._age else answers, flaw, rule and partial(rule, self.body, response), status
            )

    def finish_error(self, status: int, content: bytes) -> None:
        is_chat = self.protocol is not Protocol.EMBEDDINGS
        refusal = refusal_in(status, content, self.request.content) if is_chat else None
        flaw = "failed" if refusal is None else "refused request"
        self.keep([(self.missed_call, refusal, None)], flaw, refusal, status)

    def outgoing(self, body: dict[str, Any] | None = None) -> Any:
        """Return the caller's request, with this body if one is given."""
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
        seconds: float | None = self.request.extensions.get("timeout", {}).get("read")
        return seconds

    def count_sent(self, usage: Any) -> None:
        self.store.cache.count(sent_counts(self.call.request.model, usage))
