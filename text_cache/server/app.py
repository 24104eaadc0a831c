"""An HTTP client as an ASGI application."""

import json
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from email.utils import formatdate
from functools import lru_cache
from typing import Any, NamedTuple

import anyio
import httpx2
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from cache_core import Cache, make_key
from cache_core.serving import TOKEN_HEADER, Access, Guard
from text_cache.responses.cache import ResponseCache
from text_cache.responses.http.exchange import Reply
from text_cache.responses.http.headers import ACCOUNT_HEADERS, KIND_HEADER, SALT_HEADER, is_credential
from text_cache.responses.http.protocols import protocol_of
from text_cache.server.errors import ApiError

SALT = "prefix_salt"  # The name of the request's extension that holds it.
HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
    *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}

logger = logging.getLogger(__name__)
Headers = list[tuple[bytes, bytes]]


def application(client: httpx2.AsyncClient, upstream: httpx2.URL, caches: Iterable[Cache[Any]]) -> ASGIApp:
    """Pass requests to `client`. The caches are flushed at shutdown."""

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        async with client:
            yield
        for cache in caches:
            cache.flush()

    return Router(default=_Forwarder(client, upstream), lifespan=lifespan)


class Replays(NamedTuple):
    responses: ResponseCache
    model_identity: str


def local_app(
    transport: httpx2.AsyncBaseTransport,
    kv_cache: Cache[Any],
    access: Access,
    replays: Replays | None,
    share_between_keys: bool,
) -> Guard:
    """Serve a local model's transport. Whole answers are replayed only if `replays` is given."""
    client = httpx2.AsyncClient(transport=transport, trust_env=False)
    caches = {"model": kv_cache}
    address = "http://model.invalid"  # Nothing connects to it.
    if replays:
        responses = replays.responses
        client = responses.http_client(client, breakpoints=False, share_between_keys=share_between_keys)
        caches["proxy"] = responses.cache
        # The address is in each response's key, so other weights under the same name get no replay.
        address = f"http://{make_key(replays.model_identity)[:32]}.model.invalid"

    async def add_salt(request: httpx2.Request) -> None:  # The response cache doesn't send its header on.
        request.extensions[SALT] = _prefix_salt(request.headers, share_between_keys)

    client.event_hooks["request"].append(add_salt)
    return Guard(application(client, httpx2.URL(address), caches.values()), access, caches, _refusal)


def _refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse(ApiError(status, message).body, status)


def _prefix_salt(headers: httpx2.Headers, is_shared: bool) -> str:
    """Always a hash, so that no caller can name the salt of a command, a program or another key."""
    credentials = sorted(
        (name, value)
        for name, value in headers.items()
        if name in ACCOUNT_HEADERS or (is_credential(name) and not is_shared)
    )
    return make_key(json.dumps([credentials, headers.get(SALT_HEADER)]))


class _Forwarder:
    def __init__(self, client: httpx2.AsyncClient, upstream: httpx2.URL) -> None:
        self._client, self._upstream = client, upstream
        self._url_of = lru_cache(64)(upstream.copy_with)  # Not for a query, which may hold a key.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (url := self._url(scope)) is None:
            await _send_reply(Reply.error(400, 'A path is ASCII, starts with "/" and has no "..".'), send)
            return
        outgoing = await _outgoing(Request(scope, receive), url)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
            await self._relay(outgoing, send)
            tasks.cancel_scope.cancel()

    def _url(self, scope: Scope) -> httpx2.URL | None:
        path, query = scope["raw_path"], scope["query_string"]
        if path.startswith(b"/") and ".." not in scope["path"].replace("\\", "/").split("/"):
            with suppress(httpx2.InvalidURL, UnicodeError):
                target = self._upstream.raw_path.rstrip(b"/") + path + (b"?" + query if query else b"")
                return self._upstream.copy_with(raw_path=target) if query else self._url_of(raw_path=target)
        return None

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


async def _outgoing(request: Request, url: httpx2.URL) -> httpx2.Request:
    dropped = {b"host", b"content-length", b"expect", TOKEN_HEADER.encode()}
    if protocol_of(request.method, url.path):
        dropped.add(b"accept-encoding")  # We read the answer, and can't unpack all that clients can.
    headers = _end_to_end(request.headers.raw, dropped)
    return httpx2.Request(request.method, url, headers=headers, content=await request.body())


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
