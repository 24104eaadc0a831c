"""The application before a provider, with the response cache between them."""

from contextlib import suppress

import httpx2
from starlette.responses import Response

from cache_core.serving import Access, Guard
from text_cache.responses.cache import ResponseCache
from text_cache.responses.http.exchange import Reply
from text_cache.server.app import application

# A model may think for many minutes. The client has its own timeout, and its hanging up ends our request.
TIMEOUT = httpx2.Timeout(None, connect=10)
# Servers commonly close a connection that is idle for 5 seconds, and a request sent just then would fail.
LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=4)


def checked_upstream(address: str) -> httpx2.URL:
    """Refuse a bad address without repeating it, since it may hold a password."""
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(address)
        if url.userinfo or url.query or url.fragment:
            raise ValueError("The upstream takes no password, query or fragment. Clients send their own.")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise ValueError("The upstream is an address such as https://api.openai.com or http://localhost:11434.")


def proxy_app(
    responses: ResponseCache,
    upstream: httpx2.URL,
    access: Access,
    *,
    share_between_keys: bool = False,
    breakpoints: bool | None = None,
) -> Guard:
    client = responses.http_client(
        httpx2.AsyncClient(limits=LIMITS, timeout=TIMEOUT),
        breakpoints=breakpoints,
        share_between_keys=share_between_keys,
    )
    app = application(client, upstream, [responses.cache])
    return Guard(app, access, {"proxy": responses.cache}, _refusal, takes_bearer=False)


def _refusal(status: int, message: str) -> Response:
    return Response(Reply.error(status, message).content, status, media_type="application/json")
