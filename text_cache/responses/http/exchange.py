"""One HTTP request, seen by the cache. Nothing here waits for the network."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from email.utils import formatdate
from functools import lru_cache, partial
from typing import Any, NamedTuple

from text_cache.responses.answer import Answer
from text_cache.responses.flow import Action, Options, SingleFlight, decide
from text_cache.responses.http import protocols
from text_cache.responses.http.certificates import certificate_of
from text_cache.responses.http.deletions import Deletion, RecentDeletions
from text_cache.responses.http.headers import (
    KEY_HEADER,
    KIND_HEADER,
    OUR_HEADERS,
    RequestHeaders,
    directives,
    seconds,
)
from text_cache.responses.http.protocols import Protocol
from text_cache.responses.http.transcript import answer_in_events
from text_cache.responses.request import END_USER_FIELDS, IGNORED_FIELDS, Call, KeyedRequest, StoreIf
from text_cache.responses.store import Answered, Hit, ResponseStore
from text_cache.responses.usage import sent_counts

_http_date = lru_cache(1024)(partial(formatdate, usegmt=True))

REFUSING_STATUSES = (400, 422)
_ECHOES = ("input", "body", "failed_generation")  # The caller's or the model's words, not the provider's.
_BLAMES_REQUEST = re.compile(
    r"\b(invalid|bad ?request|validation|unprocessable|malformed|unsupported|not supported|unrecognized"
    r"|missing|required|must|too (long|large)|context (length|window|size)|content (filter|policy))"
)
_BLAMES_ACCOUNT_OR_LOAD = re.compile(
    r"\b(api ?(key|token)|(invalid|incorrect|bad|wrong|missing|your|virtual) key|key (is|was|has|not)\b"
    r"|(invalid|access|bearer|security) token\b|credential|(un)?auth(\b|enticat|ori[sz])|certificate"
    r"|permission|forbidden|access\b|denied|revoked|suspended|account|organi[sz]ation|workspace|project\b"
    r"|team\b|billing|payment|credit|balance|funds|quota|budget|subscription|plan\b|tier\b|spend|arrear"
    r"|(rate|usage|daily|monthly) ?limit|too many requests|per (minute|hour|day)|throttl"
    r"|expired|later\b|retry|temporar|overload|busy|capacity|unavailable|time ?out|timed out|download"
    r"|location|region|country|precondition|operation not allowed)"
)
_QUOTED_NAME = re.compile(r"""['"`]([\w.-]+)['"`]""")


@dataclass(frozen=True)
class Settings:
    store: ResponseStore
    flights: SingleFlight
    deletions: RecentDeletions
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


class Sender:
    """The HTTP client that really sends, with its package and the options for its `send`.

    `signer` stands for the credentials of a wrapped client that its requests don't show.
    """

    def __init__(self, client: Any, http: Any, signer: str | None, **options: Any) -> None:
        self.client, self.http, self.signer, self._options = client, http, signer, options

    def certificate(self, request: Any) -> str:
        return certificate_of(self.client, request.url, self.http)


class Exchange(ABC):
    """One request is looked up, sent and stored."""

    def __init__(self, request: Any, body: dict[str, Any], settings: Settings, sender: Sender) -> None:
        self.request, self.body, self.settings, self.store = request, body, settings, settings.store
        self.http, self._sender, self._certificate = sender.http, sender, sender.certificate(request)
        self.protocol = protocols.protocol_of(request.method, request.url.path)
        self.is_stream = self.protocol is not Protocol.EMBEDDINGS and bool(body.get("stream"))
        self.headers = RequestHeaders(request, settings.ignored_headers, sender.signer, self._certificate)
        options = Options(
            offline=self.store.is_offline,
            bypass=self.headers.no_store,
            refresh=self.headers.no_cache,
            # A batch of embeddings is stored input by input, which no caller can vouch for.
            replayable=self.headers.is_replayable and self.protocol is not Protocol.EMBEDDINGS,
            only_if_cached=self.headers.only_if_cached,
        )
        self.decision = decide(body, options)
        self.stores = self.decision.action is not Action.BYPASS
        self.may_be_shared = True  # Until the provider's headers say otherwise.
        self.model = protocols.model_in(request.url.path)
        self._endpoint = self.headers.endpoint(settings.shares_between_keys)
        keyed = self.keyed(body)
        legacy = (
            keyed.with_legacy_key(self.headers.legacy_endpoint()) if settings.shares_between_keys else None
        )
        max_age = self.headers.max_age  # A client may shorten the cache's lifetime, but not lengthen it.
        ttl = min(max_age, self.store.ttl or max_age) if max_age else None
        origin = partial(self.headers.origin, settings.salt, settings.shares_between_keys)
        read = answer_in_events if self.is_stream else Answer.of
        self.call = Call(keyed, legacy, [*settings.tags, *self.headers.tags], ttl, origin=origin, read=read)
        self._age, self._started = 0, time.monotonic()

    def deleted_meanwhile(self) -> list[Deletion]:
        recent = (deletion for when, deletion in self.settings.deletions.copy() if when >= self._started)
        return [deletion for deletion in recent if deletion.owns(self.call.context)]

    @property
    def missed_call(self) -> Call:
        return self.call

    @abstractmethod
    def look_up(self) -> list[Hit] | None:
        """Return the hits that answer the whole request, or None."""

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
        stored_at = min((detail.stored_at for detail in details), default=None)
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
            aged = [(replace(call, age=self._age), stored, usage) for call, stored, usage in answers]
            flaw = flaw if self.may_be_shared else "no-store"
            if any(deletion.is_named_in(self.body, response) for deletion in self.deleted_meanwhile()):
                flaw = "deleted"
            if self._sender.certificate(self.request) != self._certificate:
                flaw = "certificate changed"
            self.store.keep(
                aged if self._age else answers, flaw, rule and partial(rule, self.body, response), status
            )

    def finish_error(self, status: int, content: bytes) -> None:
        is_chat = self.protocol is not Protocol.EMBEDDINGS
        refusal = _refusal_in(status, content, self.request.content) if is_chat else None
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
        headers = [
            (name, value) for name, value in request.headers.raw if name.decode().lower() not in dropped
        ]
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


def _refusal_in(status: int, content: bytes, request: bytes) -> Any:
    """Return an error's body if any caller would get it for this request at any time, or else None.

    Providers also answer 400 to a bad key, an empty account or a busy moment, often under the same type as to
    a bad request. So an error must blame the request in words that we know, and mention none of those.
    """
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
    blames_the_request = status == 422 or _BLAMES_REQUEST.search(words)
    return body if blames_the_request and not _BLAMES_ACCOUNT_OR_LOAD.search(words) else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [inner for name, inner in value.items() if name not in _ECHOES]
    if isinstance(value, str):
        yield value
    for inner in value if isinstance(value, list) else ():
        yield from _texts(inner)
