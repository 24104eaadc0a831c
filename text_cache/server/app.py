"""An HTTP client as an ASGI application, with health, metrics, a token and a limit on bodies."""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from email.utils import formatdate
from functools import lru_cache
from typing import Any

import anyio
import httpx2
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from cache_core import Cache
from cache_core.metrics import CacheCollector
from text_cache.responses.http.exchange import Reply
from text_cache.responses.http.headers import KIND_HEADER
from text_cache.responses.http.protocols import protocol_of

TOKEN_HEADER = b"x-cache-token"
HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
    *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}

logger = logging.getLogger(__name__)
Headers = list[tuple[bytes, bytes]]


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.reply = Reply.error(status, message)


def application(
    client: httpx2.AsyncClient,
    upstream: httpx2.URL,
    caches: Mapping[str, Cache[Any]],
    *,
    max_body: int,
    token: str | None,
) -> ASGIApp:
    """Pass requests to `client`. The caches appear in the metrics, and are flushed at shutdown."""
    registry = CollectorRegistry()
    registry.register(CacheCollector(**caches))

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    def metrics(request: Request) -> Response:  # It asks the store, so Starlette runs it in a thread.
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")  # As Prometheus sends it.
        if not _has_token(request, token, bearer.encode("latin-1")):
            refusal = _no_token().reply
            return Response(refusal.content, refusal.status, media_type="application/json")
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        async with client:
            yield
        for cache in caches.values():
            cache.flush()

    return Router(
        [Route("/health", health), Route("/metrics", metrics)],
        redirect_slashes=False,
        default=_Forwarder(client, upstream, max_body, token),
        lifespan=lifespan,
    )


class _Forwarder:
    def __init__(
        self, client: httpx2.AsyncClient, upstream: httpx2.URL, max_body: int, token: str | None
    ) -> None:
        self._client, self._upstream, self._max_body, self._token = client, upstream, max_body, token
        self._url_of = lru_cache(64)(upstream.copy_with)  # Not for a query, which may hold a key.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The server cancels what outlasts its shutdown, and would log a traceback for each.
        with suppress(asyncio.CancelledError):
            await self._forward(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            outgoing = await self._outgoing(Request(scope, receive))
        except ClientDisconnect:
            return
        except _Refusal as refusal:
            await _send_reply(refusal.reply, send)
            return
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
            await self._relay(outgoing, send)
            tasks.cancel_scope.cancel()

    async def _outgoing(self, request: Request) -> httpx2.Request:
        if not _has_token(request, self._token):
            raise _no_token()
        url = self._url(request.scope)
        dropped = {b"host", b"content-length", b"expect", TOKEN_HEADER}
        if protocol_of(request.method, url.path):
            dropped.add(b"accept-encoding")  # We read the answer, and can't unpack all that clients can.
        headers = _end_to_end(request.headers.raw, dropped)
        return httpx2.Request(request.method, url, headers=headers, content=await self._body(request))

    def _url(self, scope: Scope) -> httpx2.URL:
        path, query = scope["raw_path"], scope["query_string"]
        if path.startswith(b"/") and ".." not in scope["path"].replace("\\", "/").split("/"):
            with suppress(httpx2.InvalidURL, UnicodeError):
                target = self._upstream.raw_path.rstrip(b"/") + path + (b"?" + query if query else b"")
                return self._upstream.copy_with(raw_path=target) if query else self._url_of(raw_path=target)
        raise _Refusal(400, 'A path is ASCII, starts with "/" and has no "..".')

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        if int(request.headers.get("content-length", 0)) <= self._max_body:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self._max_body:
                    break
            else:
                return bytes(body)
        raise _Refusal(413, f"The body is over this server's --max-body of {self._max_body:,} bytes.")

    async def _relay(self, request: httpx2.Request, send: Send) -> None:
        """Pass the answer on. An error is named by its type alone, since its text may quote a header."""
        try:
            response = await self._client.send(request, stream=True)
        except httpx2.RequestError as error:
            message = f"The upstream, {self._upstream}, gave no answer: {type(error).__name__}."
            logger.warning(message)
            status = 504 if isinstance(error, httpx2.TimeoutException) else 502
            await _send_reply(Reply.error(status, message), send)
            return
        try:
            headers = _end_to_end(response.headers.raw)
            if protocol_of(request.method, request.url.path) and KIND_HEADER not in response.headers:
                headers.append((KIND_HEADER.encode(), b"miss"))
            if "date" not in response.headers:
                headers.append((b"date", formatdate(usegmt=True).encode()))
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            async for chunk in response.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        except httpx2.RequestError as error:
            # The server now drops the connection, so that the client can't take a part for the whole.
            logger.warning("The upstream broke off an answer: %s.", type(error).__name__)
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()


def _has_token(request: Request, token: str | None, fallback: bytes = b"") -> bool:
    given = dict(request.headers.raw).get(TOKEN_HEADER, fallback)
    return not token or hmac.compare_digest(given, token.encode())


def _no_token() -> _Refusal:
    return _Refusal(401, f"Send this server's token in the header {TOKEN_HEADER.decode()}.")


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _send_reply(reply: Reply, send: Send) -> None:
    await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
    await send({"type": "http.response.body", "body": reply.content})


def _end_to_end(headers: Headers, dropped: Iterable[bytes] = ()) -> Headers:
    named = b",".join(value for name, value in headers if name.lower() == b"connection").lower()
    left_out = {*HOP_BY_HOP, *dropped, *(name.strip() for name in named.split(b","))}
    return [(name.lower(), value) for name, value in headers if name.lower() not in left_out]
