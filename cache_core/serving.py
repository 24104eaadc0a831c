"""What all our servers share: listening, the guard before the application, health and metrics."""

import asyncio
import hmac
import ipaddress
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import click
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.formparsers import MultiPartException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cache_core.cache import Cache
from cache_core.keys import make_key
from cache_core.metrics import CacheCollector

TOKEN_HEADER = "x-cache-token"
SHUTDOWN_SECONDS = 25  # Kubernetes kills a process after 30.
KEEP_ALIVE_SECONDS = 75  # Longer than clients' and load balancers', so that they close first.
OPEN_FILES = 10_240  # The most that macOS allows.


@dataclass(frozen=True)
class Access:
    """The operator's --host, --max-body and --token."""

    host: str
    max_body: int
    token: str | None = None

    def __post_init__(self) -> None:
        token = self.token
        if token is not None and not (
            token and token.isascii() and token.isprintable() and token == token.strip()
        ):
            raise ValueError("A token is ASCII text with no space at its ends, since it is sent in a header.")


class Guard:
    """Adds /health and /metrics to an application, and refuses what must not reach it.

    Args:
        app: Gets the requests that pass, and the lifespan's events.
        access: Who may ask, and how much.
        caches: Those in the metrics, by label.
        refusal: Makes the application's own error response from a status and a message.
        takes_bearer: Whether the token may come as the API key. A proxy would send that on.
        has_page: Whether people open / in a browser. A link from anywhere may then lead there, and the token
            may come as ?token=, which a cookie remembers.
        token_field: The field of a form that may hold the token, for clients that can't set a header.
    """

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        caches: Mapping[str, Cache[Any]],
        refusal: Callable[[int, str], Response],
        *,
        takes_bearer: bool = True,
        has_page: bool = False,
        token_field: str | None = None,
    ) -> None:
        self._app, self._access, self._refusal = app, access, refusal
        self._takes_bearer, self._has_page, self._token_field = takes_bearer, has_page, token_field
        # Servers on one host share their cookies, so each token has a name of its own.
        self._cookie_name = "token-" + make_key("cookie name", access.token or "")[:8]
        self._cookie = make_key("cookie", access.token or "")
        self._registry = CollectorRegistry()
        self._registry.register(CacheCollector(**caches))
        routes = [Route("/health", JSONResponse({"status": "ok"})), Route("/metrics", self._metrics)]
        self._routes = Router(routes, redirect_slashes=False, default=app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        # The server cancels what outlasts its shutdown, and would log a traceback for each.
        with suppress(asyncio.CancelledError, ClientDisconnect):
            await self._admit(Request(scope, receive), send)

    async def _admit(self, request: Request, send: Send) -> None:
        scope, access = request.scope, self._access
        lacks_token = (
            access.token and scope["path"] != "/health" and not self._has_token(request, access.token)
        )
        if self._is_from_another_site(request):
            refusal = self._refusal(403, "A web page from another origin can't use this server.")
        elif not (access.token or _is_our_name(request.headers.get("host", ""), access.host)):
            # A site can point its own name at this machine, but its page doesn't know the token.
            message = "The Host header is not localhost, an IP address or --host. Other names need --token."
            refusal = self._refusal(403, message)
        elif lacks_token and not (self._token_field and "form" in request.headers.get("content-type", "")):
            refusal = self._asking_for_token()
        elif (body := await _read_body(request, access.max_body)) is None:
            message = f"The body is over this server's --max-body of {access.max_body:,} bytes."
            refusal = self._refusal(413, message)
        elif lacks_token and not await self._has_token_field(
            Request(scope, _replaying(body, request.receive))
        ):
            refusal = self._asking_for_token()
        else:
            if self._has_page and scope["path"] == "/" and access.token and "token" in request.query_params:
                send = _setting_cookie(send, f"{self._cookie_name}={self._cookie}")
            await self._routes(scope, _replaying(body, request.receive), send)
            return
        await refusal(scope, request.receive, send)

    def _is_from_another_site(self, request: Request) -> bool:
        headers, address = request.headers, request.headers.get("host")
        asked = (request.method, request.scope["path"], headers.get("sec-fetch-dest"))
        if self._has_page and asked == ("GET", "/", "document"):
            return False
        is_own_origin = headers.get("origin") in (None, f"http://{address}", f"https://{address}")
        # A page's plain GET has no Origin.
        return not is_own_origin or headers.get("sec-fetch-site") in ("cross-site", "same-site")

    def _has_token(self, request: Request, token: str) -> bool:
        pairs = [(request.headers.get(TOKEN_HEADER, ""), token)]
        if self._takes_bearer or request.scope["path"] == "/metrics":  # As Prometheus sends it.
            pairs.append((request.headers.get("authorization", "").removeprefix("Bearer "), token))
        if self._takes_bearer:  # As Anthropic's clients send their key.
            pairs.append((request.headers.get("x-api-key", ""), token))
        if self._has_page:
            pairs.append((request.query_params.get("token", ""), token))
            pairs.append((request.cookies.get(self._cookie_name, ""), self._cookie))
        return any(hmac.compare_digest(given.encode(), wanted.encode()) for given, wanted in pairs)

    async def _has_token_field(self, request: Request) -> bool:
        with suppress(MultiPartException, ValueError):
            async with request.form(max_files=1, max_fields=32) as form:
                given, token = form.get(self._token_field or ""), self._access.token or ""
                return isinstance(given, str) and hmac.compare_digest(given.encode(), token.encode())
        return False

    def _asking_for_token(self) -> Response:
        ways = [f"in the header {TOKEN_HEADER}"]
        ways += ["as the API key"] * self._takes_bearer + ["as ?token= in the address"] * self._has_page
        return self._refusal(401, f"Send this server's token {' or '.join(ways)}.")

    def _metrics(self, request: Request) -> Response:  # It asks the store, so Starlette runs it in a thread.
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


def _is_our_name(address: str, host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{address}").hostname or ""
        return name in ("localhost", host.lower()) or ipaddress.ip_address(name) is not None
    return False


async def _read_body(request: Request, max_body: int) -> bytes | None:
    if int(request.headers.get("content-length", 0)) > max_body:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_body:
            return None
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _setting_cookie(send: Send, cookie: str) -> Send:
    async def send_with_cookie(message: Message) -> None:
        if message["type"] == "http.response.start":
            header = (b"set-cookie", f"{cookie}; HttpOnly; SameSite=Lax".encode())
            message["headers"] = [*message.get("headers", ()), header]
        await send(message)

    return send_with_cookie


def listen(host: str, port: int) -> socket.socket:
    """Take the port now, so that a mistake doesn't wait for a model to load."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise OSError(
            f"Can't listen on {host}:{port}. {error.strerror}. Try another --host or --port."
        ) from error
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket, host: str) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def run(app: Guard, listener: socket.socket, greeting: str) -> None:
    """Serve until Ctrl+C or SIGTERM, and then let the answers under way finish."""
    allow_many_connections()
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,  # A query may hold a key.
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped, which would turn a clean exit into a failure.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    click.echo(greeting, err=True)
    server.run([listener])


def allow_many_connections() -> None:
    """Raise the limit of open files, which is 1,024, or 256 on macOS. Each stream takes two."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            if 0 <= soft < OPEN_FILES:
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (OPEN_FILES if hard < 0 else min(OPEN_FILES, hard), hard)
                )
