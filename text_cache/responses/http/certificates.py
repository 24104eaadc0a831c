"""Which TLS client certificate an HTTP client shows. It is a credential that no request reveals.

The private parts that we use are a client's `_transport_for_url`, a transport's `_pool`, and the `_ctx` of
truststore's contexts.
"""

import hashlib
import secrets
import ssl
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import finalize

_NO_CERTIFICATE = ("NO_SHARED_CIPHER", "NO_SUITABLE_SIGNATURE_ALGORITHM")

_tokens: dict[int, str] = {}  # By id, because a holder may be unhashable, or equal to another.


def token_of(holder: object) -> str:
    """Stand for credentials that can't be read, so that only this one object gets their entries."""
    if id(holder) not in _tokens:
        finalize(holder, _tokens.pop, id(holder), None)
    return _tokens.setdefault(id(holder), secrets.token_hex())


def certificate_of(client: Any, url: Any, http: Any) -> str:
    """Return a text that stands for the certificate shown at this address, or "" if there is none.

    It is never remembered, since a context can be given another certificate at any time.
    """
    if url.scheme != "https":
        return ""
    return "".join(
        _read(holder) if isinstance(holder, ssl.SSLContext) else token_of(holder)
        for holder in _holders(client, url, http, set())
    )


def _holders(sender: Any, url: Any, http: Any, visited: set[int]) -> Iterator[object]:
    """Yield the TLS contexts under a client or a transport, and any transport that shows none."""
    if id(sender) in visited or isinstance(sender, http.MockTransport | http.ASGITransport):
        return
    visited.add(id(sender))
    if isinstance(sender, ssl.SSLContext):
        yield sender
    elif isinstance(sender, http.Client | http.AsyncClient):
        yield from _holders(sender._transport_for_url(url), url, http, visited)
    else:
        kinds = ssl.SSLContext, http.Client, http.AsyncClient, http.BaseTransport, http.AsyncBaseTransport
        owners = sender, getattr(sender, "_pool", None)
        parts = [attribute for owner in owners for attribute in getattr(owner, "__dict__", {}).values()]
        for part in (parts := [part for part in parts if isinstance(part, kinds)]):
            yield from _holders(part, url, http, visited)
        if not parts:
            yield sender


def _read(context: ssl.SSLContext) -> str:
    """Have the context show its certificate in a handshake in memory, since `ssl` has no call for it."""
    reader = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    reader.check_hostname, reader.verify_mode = False, ssl.CERT_NONE
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        client = reader.wrap_bio(back, there)
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).wrap_bio(there, back, server_side=True)
        server.context = getattr(context, "_ctx", context)
        for side in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
        shown = client.getpeercert(binary_form=True)
    except (ssl.SSLError, TypeError, ValueError) as error:
        return "" if getattr(error, "reason", None) in _NO_CERTIFICATE else token_of(context)
    return hashlib.sha256(shown).hexdigest() if shown else token_of(context)
