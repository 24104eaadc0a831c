"""Putting the cache under an SDK or a framework, as its HTTP client.

The SDK then parses replays as it parses the provider's bytes, so its types, helpers and retries all work.
The one private part that we use is an SDK client's `_client`.
"""

import sys
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, TypeVar

from text_cache.responses.flow import run_blocking
from text_cache.responses.http.certificates import token_of
from text_cache.responses.http.exchange import Settings
from text_cache.responses.http.sending import AsyncSender, BlockingSender, send

Client = TypeVar("Client")


def wrapped(client: Client, settings: Settings) -> Client:
    sdk_client: Any = client
    inner = getattr(client, "_client", None)
    inner = inner._inner if isinstance(inner, _Delegate) else inner
    name, kind = type(client).__name__, _kind_of(inner)
    if kind is None or not hasattr(client, "copy"):
        raise TypeError(f"wrap takes a client of the openai or anthropic package, not {name}.")
    http, is_async = kind
    bases = (_AsyncDelegate, http.AsyncClient) if is_async else (_BlockingDelegate, http.Client)
    delegate = type("CachingClient", bases, {})(inner, settings, http)
    delegate.aws_secret = getattr(client, "aws_secret_key", None) or ""
    copy: Client = sdk_client.copy(http_client=delegate)
    # A wrapper, such as instructor's, passes that call on to its SDK client.
    if type(copy) is not type(client):
        raise TypeError(
            f"{name} is built on an SDK's client. Wrap that client first, and build {name} on the result."
        )
    return copy


def caching_client(inner: Any, settings: Settings) -> Any:
    """The cache is the new client's transport, where it sees each request with its credentials applied."""
    if inner is None:
        import httpx2

        inner = httpx2.Client(follow_redirects=True)
    if (kind := _kind_of(inner)) is None:
        raise TypeError(f"http_client takes a client of httpx2 or httpx, not {type(inner).__name__}.")
    http, is_async = kind
    bases = (
        (_AsyncTransport, http.AsyncBaseTransport) if is_async else (_BlockingTransport, http.BaseTransport)
    )
    # Cookies count as credentials, so one that a server sets would change every key.
    cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    for cookie in inner.cookies.jar:
        cookies.set_cookie(cookie)
    kept = ("auth", "base_url", "follow_redirects", "headers", "params", "timeout")
    return (http.AsyncClient if is_async else http.Client)(
        transport=type("CachingTransport", bases, {})(inner, settings, http),
        cookies=cookies,
        trust_env=False,  # The inner client knows any proxy.
        **{name: getattr(inner, name) for name in kept},
    )


def _kind_of(client: object) -> tuple[Any, bool] | None:
    """Return an HTTP client's package, and whether the client is async."""
    for http in filter(None, map(sys.modules.get, ("httpx2", "httpx"))):
        if isinstance(client, http.Client | http.AsyncClient):
            return http, isinstance(client, http.AsyncClient)
    return None


class _Layer:
    def __init__(self, inner: Any, settings: Settings, http: Any) -> None:
        self._inner, self._settings, self._http = inner, settings, http


class _Delegate(_Layer):
    """Stands in for an SDK's own HTTP client, and shares all its state."""

    aws_secret = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def _signer(self, options: dict[str, Any]) -> str:
        """Stand for the credentials that are added after us. An `auth` is known only as that one object."""
        auth = options.get("auth")
        auth = auth if isinstance(auth, self._http.Auth) else self._inner.auth
        adds_nothing = auth is None or type(auth) is self._http.Auth
        return self.aws_secret if adds_nothing else token_of(auth)


class _BlockingDelegate(_Delegate):
    def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        sender = BlockingSender(self._inner, self._http, self._signer(options), **options)
        response = run_blocking(send(request, self._settings, sender))
        if not stream:
            run_blocking(sender.read(response))
        return response

    def close(self) -> None:
        self._inner.close()


class _AsyncDelegate(_Delegate):
    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        sender = AsyncSender(self._inner, self._http, self._signer(options), **options)
        response = await send(request, self._settings, sender)
        if not stream:
            await sender.read(response)
        return response

    async def aclose(self) -> None:
        await self._inner.aclose()


class _BlockingTransport(_Layer):
    def handle_request(self, request: Any) -> Any:
        sender = BlockingSender(self._inner, self._http, None, auth=None, follow_redirects=False)
        return run_blocking(send(request, self._settings, sender))

    def close(self) -> None:
        self._inner.close()


class _AsyncTransport(_Layer):
    async def handle_async_request(self, request: Any) -> Any:
        sender = AsyncSender(self._inner, self._http, None, auth=None, follow_redirects=False)
        return await send(request, self._settings, sender)

    async def aclose(self) -> None:
        await self._inner.aclose()
