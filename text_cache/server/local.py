"""The application before a local model."""

import json
from typing import Any, NamedTuple

import httpx2
from starlette.responses import JSONResponse

from cache_core import Cache, make_key
from cache_core.serving import Access, Guard
from text_cache.local.chat import ChatModel
from text_cache.local.usage import OnUsage
from text_cache.responses.cache import ResponseCache
from text_cache.responses.http.header_names import ACCOUNT_HEADERS, is_credential
from text_cache.responses.http.headers import SALT_HEADER
from text_cache.server.app import application
from text_cache.server.errors import ApiError
from text_cache.server.transport import SALT, ModelTransport


class Replays(NamedTuple):
    responses: ResponseCache
    model_identity: str


def model_app(
    model: ChatModel,
    access: Access,
    replays: Replays | None = None,
    *,
    max_queue: int,
    share_between_keys: bool = False,
    on_usage: OnUsage | None = None,
) -> Guard:
    """Serve the model behind OpenAI's API. Whole answers are replayed only if `replays` is given."""
    model.reuse_shared_texts()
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
