"""One HTTP request of an SDK, seen by the cache. Nothing here waits for the network."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from text_cache.hosted import protocols
from text_cache.hosted.breakpoints import mark_for_anthropic, mark_for_openai
from text_cache.hosted.echoes import without_private_echoes
from text_cache.hosted.usage import billed_tokens, input_counts
from text_cache.responses.cache import Hit, ResponseCache
from text_cache.responses.requests import KeyedRequest

# Credentials, transport and tracing. Any other header, such as anthropic-beta, is part of the key.
IGNORED_HEADERS = (
    *("authorization", "proxy-authorization", "x-api-key", "api-key", "cookie", "x-amz-"),
    *("accept-encoding", "connection", "content-length", "user-agent", "cache-control", "x-stainless-"),
    *("idempotency-key", "x-request-id", "x-client-request-id", "traceparent", "tracestate", "baggage"),
    *("sentry-trace", "x-datadog-", "b3", "x-b3-", "x-amzn-trace-id", "x-correlation-id"),
)
# With these the provider keeps state, which a replay would skip.
STATEFUL_FIELDS = ("conversation", "background", "container")


class Settings(NamedTuple):
    responses: ResponseCache
    salt: str | None
    breakpoints: bool
    on_hit: Callable[[Hit], object] | None


class Exchange:
    """`http` is the SDK's HTTP package: httpx2, or httpx."""

    def __init__(self, request: Any, body: dict[str, Any], settings: Settings, http: Any) -> None:
        self.request, self._body, self._settings, self.http = request, body, settings, http
        self.responses = settings.responses
        control = request.headers.get("cache-control", "").lower()
        self.stores = "no-store" not in control and not any(map(body.get, STATEFUL_FIELDS))
        self.reads = self.stores and "no-cache" not in control
        self.is_stream = bool(body.get("stream"))
        headers = sorted(item for item in request.headers.items() if not item[0].startswith(IGNORED_HEADERS))
        address = str(request.url.copy_with(userinfo=b""))
        endpoint = json.dumps([address, headers])
        self.identity = KeyedRequest(body, endpoint, settings.salt)

    @classmethod
    def of(cls, request: Any, settings: Settings, http: Any) -> "Exchange | None":
        """None for a request that is no chat call."""
        if request.method == "POST" and request.url.path.endswith(protocols.PATHS):
            with suppress(ValueError, http.RequestNotRead):
                if isinstance(body := json.loads(request.content), dict):
                    return cls(request, body, settings, http)
        return None

    def look_up(self) -> Hit | None:
        if not self.stores:
            self.responses.cache.count({"bypasses": 1})
        return self.responses._get(self.identity) if self.reads else None

    def replay(self, hit: Hit) -> Any:
        if self._settings.on_hit:
            self._settings.on_hit(hit)
        text = "".join(hit.response) if self.is_stream else json.dumps(hit.response)
        kind = "text/event-stream" if self.is_stream else "application/json"
        headers = {"content-type": f"{kind}; charset=utf-8", "x-response-cache": hit.kind}
        response = self.http.Response(
            200, headers=headers, stream=self.http.ByteStream(text.encode()), request=self.request
        )
        response.elapsed = timedelta()
        return response

    def count_joining(self) -> None:
        self.responses.cache.count({"hits": 1, "exact_hits": 1})

    @property
    def read_timeout(self) -> float | None:
        """The seconds that the caller would wait for the provider."""
        seconds: float | None = self.request.extensions.get("timeout", {}).get("read")
        return seconds

    def timed_out(self) -> Any:
        return self.http.ReadTimeout(
            "An equal request is still waiting for its answer.", request=self.request
        )

    def outgoing(self) -> Any:
        request = self.request
        is_signed = request.headers.get("authorization", "").startswith("AWS4")  # Over the body too.
        if not self._settings.breakpoints or is_signed:
            return request
        body = json.loads(request.content)
        mark = mark_for_anthropic if request.url.path.endswith("/messages") else mark_for_openai
        try:
            mark(body, self._settings.salt)
        except (LookupError, TypeError, AttributeError):  # The provider will say what is wrong with it.
            return request
        if body == self._body:
            return request
        headers = [item for item in request.headers.multi_items() if item[0] != "content-length"]
        return self.http.Request(
            "POST", request.url, headers=headers, content=json.dumps(body), extensions=request.extensions
        )

    def finish_body(self, content: bytes) -> None:
        with suppress(ValueError):
            if protocols.is_finished(body := json.loads(content)):
                self.finish(body, body.get("usage"))

    def finish(self, response: Any, usage: Any) -> None:
        self.responses.cache.count(input_counts(usage))
        if self.stores:
            stored = without_private_echoes(response)
            self.responses._put_or_warn(self.identity, stored, billed_tokens({"usage": usage}))
