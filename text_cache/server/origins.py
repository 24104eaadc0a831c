"""Keeping web pages from a local model, since a browser can reach loopback from any site."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from text_cache.server.errors import ApiError


def refusing_web_pages(app: ASGIApp, host: str, has_token: bool) -> ASGIApp:
    """Refuse requests from another origin, and those to a name that another site may have pointed at us.

    A page doesn't know the token, so a server that has one may go by any name.
    """

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (reason := why_refused(Headers(scope=scope))):
            await JSONResponse(ApiError(403, reason).body, 403)(scope, receive, send)
        else:
            await app(scope, receive, send)

    def why_refused(headers: Headers) -> str | None:
        address = headers.get("host", "")
        is_own_origin = headers.get("origin") in (None, f"http://{address}", f"https://{address}")
        # A page's plain GET has no Origin.
        if not is_own_origin or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return "A web page from another origin can't use this server."
        if not has_token and not _is_ours(address, host):
            return "The Host header is not localhost, an IP address or --host. Other names need --token."
        return None

    return guarded


def _is_ours(address: str, host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{address}").hostname or ""
        return name in ("localhost", host.lower()) or ipaddress.ip_address(name) is not None
    return False
