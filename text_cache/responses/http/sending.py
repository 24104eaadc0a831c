"""A request joins an equal one, is replayed, or goes to the provider and has its answer stored."""

import json
import warnings
from contextlib import suppress
from itertools import product
from typing import Any
from urllib.parse import quote

from text_cache.responses.deletions import Deletion
from text_cache.responses.http.certificates import certificate_of
from text_cache.responses.http.chats import ChatExchange
from text_cache.responses.http.embeddings import EmbeddingExchange, inputs_of
from text_cache.responses.http.exchange import Exchange, Reply, Settings
from text_cache.responses.http.headers import KEY_HEADER, RequestHeaders, directives, for_decoded_body
from text_cache.responses.http.protocols import Protocol, deleted_by, is_bedrock_stream, protocol_of
from text_cache.responses.http.refusals import REFUSING_STATUSES
from text_cache.responses.http.streams import AsyncRecording, BlockingRecording
from text_cache.responses.waiting import Awaiting, Blocking

OFFLINE_STATUS = 412  # No client tries it again, as it would a 504.


class _Link:
    """A link holds the HTTP client that really sends, with the options for its `send`."""

    def __init__(self, client: Any, http: Any, **options: Any) -> None:
        self.client, self.http, self._options = client, http, options


class BlockingLink(_Link, Blocking):
    recording = BlockingRecording

    async def send(self, request: Any, stream: bool) -> Any:
        return self.client.send(request, stream=stream, **self._options)

    async def read(self, response: Any) -> None:
        try:
            response.read()
        finally:
            response.close()


class AsyncLink(_Link, Awaiting):
    recording = AsyncRecording

    async def send(self, request: Any, stream: bool) -> Any:
        return await self.client.send(request, stream=stream, **self._options)

    async def read(self, response: Any) -> None:
        try:
            await response.aread()
        finally:
            await response.aclose()


Link = BlockingLink | AsyncLink


class _ErrorStatus(Exception):
    """The provider's refusal, on its way to all who waited for that request."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


async def send(request: Any, settings: Settings, link: Link, signer: str | None = None) -> Any:
    """Return a response whose body is not read yet."""
    try:
        exchange = _exchange(request, settings, link, signer)
        deletion = _deletion(request, settings, link, signer)
    except ValueError as error:
        return Reply.error(400, str(error)).response_to(request, link.http)
    if settings.store.is_offline or "only-if-cached" in directives(request.headers):
        reply = await _replay_or_fail(request, exchange, settings, link)
        return reply.response_to(request, link.http)
    if deletion:
        return await _delete(request, deletion, settings, link)
    if exchange is None:
        return await link.send(request, stream=True)
    if exchange.bypass:
        settings.store.count_bypass(exchange.bypass)
    try:
        return await (_answer_in_turn(exchange, link) if exchange.reads else _forward(exchange, link))
    except _ErrorStatus as failure:
        return failure.reply.response_to(request, link.http)


async def _replay_or_fail(request: Any, exchange: Exchange | None, settings: Settings, link: Link) -> Reply:
    store = settings.store
    if exchange and (exchange.reads or store.is_offline) and (hits := await link.offload(exchange.look_up)):
        return exchange.replay(hits)
    if not store.is_offline:
        return Reply.miss(504, "No stored answer suits this request, which says only-if-cached.")
    if not exchange:
        what = f"{request.method} {request.url.path}"
        return Reply.miss(OFFLINE_STATUS, f"The cache is offline, and {what} is never recorded.")
    message = await link.offload(store.offline_message, exchange.missed_call, exchange.bypass, True)
    return Reply.miss(OFFLINE_STATUS, message)


async def _delete(request: Any, deletion: Deletion, settings: Settings, link: Link) -> Any:
    response = await link.send(request, stream=True)
    if not response.is_success or response.request.method != "DELETE":  # A redirect may turn it into a GET.
        return response
    is_deleted = True
    try:
        await link.read(response)
        with suppress(ValueError, AttributeError, RecursionError):
            outcome = response.json()
            is_deleted = outcome.get("deleted") is not False and not outcome.get("error")
    finally:  # If the body breaks off, the status stands.
        if is_deleted:
            await link.offload(settings.store.forget, deletion)
    reply = Reply(response.status_code, for_decoded_body(response.headers), response.content)
    return reply.response_to(request, link.http)


def _deletion(request: Any, settings: Settings, link: Link, signer: str | None) -> Deletion | None:
    """Return what the request would delete. Call this before sending, which may add credentials to it."""
    if not (deleted := deleted_by(request.method, request.url.path)):
        return None
    certificate = certificate_of(link.client, request.url, link.http)
    # The provider may have set a cookie since the entry was stored, and a key in the query is hashed with
    # the path. So find the credential of each request that this caller might have made.
    without_cookies = [(name, value) for name, value in request.headers.raw if name.lower() != b"cookie"]
    contexts = []
    for path, headers in product(deleted.cached_paths, (request.headers, without_cookies)):
        earlier = link.http.Request("POST", request.url.copy_with(path=quote(path)), headers=headers)
        caller = RequestHeaders(earlier, settings.ignored_headers, signer, certificate)
        contexts += [caller.origin(None, is_shared).context for is_shared in (False, True)]
    credentials = frozenset(context["credential"] for context in contexts if "credential" in context)
    return Deletion(deleted.id, deleted.is_file, credentials, contexts[0])


def _exchange(request: Any, settings: Settings, link: Link, signer: str | None) -> Exchange | None:
    """Return the request's exchange, or None if it is only passed on."""
    body = None
    if protocol := protocol_of(request.method, request.url.path):
        with suppress(ValueError, RecursionError, link.http.RequestNotRead):
            body = json.loads(request.content)
    if not isinstance(body, dict):
        return None
    if is_bedrock_stream(request.url.path):
        warnings.warn("Bedrock's streams are not cached. Its other calls are.", stacklevel=1)
        settings.store.count_bypass("Bedrock stream")
        return None
    if protocol is Protocol.EMBEDDINGS and not inputs_of(body):
        return None
    kind = EmbeddingExchange if protocol is Protocol.EMBEDDINGS else ChatExchange
    try:
        return kind(request, body, settings, link.client, link.http, signer)
    except TypeError:  # Nested too deeply to make a key of.
        return None


async def _answer_in_turn(exchange: Exchange, link: Link) -> Any:
    timeout = exchange.read_timeout
    try:
        return await exchange.settings.pending.take_turn(
            exchange.call.request.key,
            link,
            lambda: _answer(exchange, link),
            caller=(exchange.headers.credential, timeout),
            timeout=timeout,
        )
    except TimeoutError as error:
        message = "An equal request is still waiting for its answer."
        raise link.http.ReadTimeout(message, request=exchange.request) from error


async def _answer(exchange: Exchange, link: Link) -> Any:
    running = exchange.settings.pending.running_stream(exchange.call.request.key, link)
    if running and (response := running.join(exchange)):
        return response
    if hits := await link.offload(exchange.look_up):
        return exchange.replay(hits).response_to(exchange.request, link.http)
    return await _forward(exchange, link)


async def _forward(exchange: Exchange, link: Link, may_rewrite: bool = True) -> Any:
    rewritten = exchange.rewritten() if may_rewrite and not exchange.headers.is_signed else None
    response = await _ask(exchange, rewritten, link)
    if rewritten and response.status_code in REFUSING_STATUSES:
        response = await _ask(exchange, None, link)
        exchange.rewriting_was_refused(response.status_code == 200)
    headers, key = for_decoded_body(response.headers), exchange.call.request.key
    exchange.read_response_headers(response.headers)
    if response.status_code != 200:
        await link.offload(exchange.finish_error, response.status_code, response.content)
        raise _ErrorStatus(Reply(response.status_code, headers, response.content))
    if not isinstance(exchange, ChatExchange) or not exchange.is_stream:
        content = await link.offload(exchange.finish_body, response.content)
        if content is None:
            return await _forward(exchange, link, may_rewrite=False)
        return Reply(200, _with_key(headers, exchange), content).response_to(exchange.request, link.http)
    recording = link.recording(response, exchange)
    is_events = "json" not in response.headers.get("content-type", "")  # Some servers ignore `stream`.
    # A caller's rule may keep this answer from others, and that is known only at its end.
    if is_events and exchange.stores and exchange.may_be_shared and not exchange.settings.store_if:
        exchange.settings.pending.offer_stream(key, link, recording)
    return recording.first_response(_with_key(headers, exchange))


async def _ask(exchange: Exchange, body: dict[str, Any] | None, link: Link) -> Any:
    try:
        response = await link.send(exchange.outgoing(body), stream=True)
        if response.status_code != 200 or not exchange.is_stream:
            await link.read(response)
    except link.http.RequestError:
        await link.offload(exchange.finish_error, 502, b"")
        raise
    return response


def _with_key(headers: list[tuple[bytes, bytes]], exchange: Exchange) -> list[tuple[bytes, bytes]]:
    """Tell the caller which entry to show or explain. A batch of embeddings has no one entry."""
    is_named = exchange.stores and isinstance(exchange, ChatExchange)
    return [*headers, (KEY_HEADER.encode(), exchange.call.request.key.encode())] if is_named else headers
