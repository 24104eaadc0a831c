"""The application before a local model."""

import json
from typing import Any, NamedTuple

import httpx2
from starlette.types import ASGIApp

from cache_core import Cache, make_key
from text_cache.local.chat import ChatModel
from text_cache.local.usage import OnUsage
from text_cache.responses.cache import ResponseCache
from text_cache.responses.http.header_names import ACCOUNT_HEADERS, is_credential
from text_cache.responses.http.headers import SALT_HEADER
from text_cache.server.app import application
from text_cache.server.origins import refusing_web_pages
from text_cache.server.transport import SALT, ModelTransport


class Replays(NamedTuple):
    responses: ResponseCache
    model_identity: str


def model_app(
    model: ChatModel,
    replays: Replays | None = None,
    *,
    host: str,
    max_body: int,
    max_queue: int,
    token: str | None = None,
    share_between_keys: bool = False,
    on_usage: OnUsage | None = None,
) -> ASGIApp:
    """Serve the model behind OpenAI's API. Whole answers are replayed only if `replays` is given."""
    client = httpx2.AsyncClient(transport=ModelTransport(model, max_queue, on_usage), trust_env=False)
    caches: dict[str, Cache[Any]] = {"model": model.cache}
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
    app = application(client, httpx2.URL(address), caches, max_body=max_body, token=token)
    return refusing_web_pages(app, host, has_token=bool(token))


def _prefix_salt(headers: httpx2.Headers, is_shared: bool) -> str | None:
    """Without a credential the salt is the header's own, so that `warm --salt` fills the same entries."""
    salt: str | None = headers.get(SALT_HEADER)
    credentials = sorted(
        (name, value)
        for name, value in headers.items()
        if name in ACCOUNT_HEADERS or (is_credential(name) and not is_shared)
    )
    return make_key(json.dumps([credentials, salt])) if credentials else salt
