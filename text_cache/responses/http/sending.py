"""A request joins an equal one, is replayed, or goes to the provider and has its answer stored."""

import json
import time
import warnings
from contextlib import suppress
from itertools import product
from typing import Any
from urllib.parse import quote

from text_cache.responses.flow import Action, Awaiting, Blocking
from text_cache.responses.http.chats import ChatExchange
from text_cache.responses.http.deletions import Deletion
from text_cache.responses.http.embeddings import EmbeddingExchange, inputs_of
from text_cache.responses.http.exchange import REFUSING_STATUSES, Exchange, Reply, Sender, Settings
from text_cache.responses.http.headers import KEY_HEADER, RequestHeaders, directives, for_decoded_body
from text_cache.responses.http.protocols import DELETABLE, Protocol, is_bedrock_stream, protocol_of
from text_cache.responses.http.streams import AsyncSharedStream, BlockingSharedStream
from text_cache.responses.inspect import offline_message

OFFLINE_STATUS = 412  # No client tries it again, as it would a 504.
NOT_CACHED = "No stored answer suits this request, which says only-if-cached."


class BlockingSender(Sender, Blocking):
    shared_stream = BlockingSharedStream

    async def send(self, request: Any, stream: bool) -> Any:
        return self.client.send(request, stream=stream, **self._options)

    async def read(self, response: Any) -> None:
        try:
            response.read()
        finally:
            response.close()


class AsyncSender(Sender, Awaiting):
    shared_stream = AsyncSharedStream

    async def send(self, request: Any, stream: bool) -> Any:
        return await self.client.send(request, stream=stream, **self._options)

    async def read(self, response: Any) -> None:
        try:
            await response.aread()
        finally:
            await response.aclose()


AnySender = BlockingSender | AsyncSender


class _ErrorStatus(Exception):
    """An error response, on its way to the caller and to all who waited for that request."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


async def send(request: Any, settings: Settings, sender: AnySender) -> Any:
    """Return a response whose body is not read yet."""
    try:
        exchange, deletion = _exchange(request, settings, sender), _deletion(request, settings, sender)
    except ValueError as error:
        return Reply.error(400, str(error)).response_to(request, sender.http)
    try:
        return await (_serve(exchange, sender) if exchange else _pass_on(request, deletion, settings, sender))
    except _ErrorStatus as failure:
        return failure.reply.response_to(request, sender.http)


async def _serve(exchange: Exchange, sender: AnySender) -> Any:
    store, (action, bypass_reason) = exchange.store, exchange.decision
    match action:
        case Action.READ_THROUGH:
            return await _read_through(exchange, sender)
        case Action.REFRESH:
            return await _forward(exchange, sender)
        case Action.BYPASS:
            store.count_bypass(bypass_reason)
            return await _forward(exchange, sender)
        case Action.REPLAY_ONLY if response := await _replay(exchange, sender):
            return response
    if not store.is_offline:  # Either rejected or missed, under only-if-cached.
        raise _ErrorStatus(Reply.miss(504, NOT_CACHED))
    message = await sender.offload(offline_message, store, exchange.missed_call, bypass_reason, True)
    raise _ErrorStatus(Reply.miss(OFFLINE_STATUS, message))


async def _pass_on(request: Any, deletion: Deletion | None, settings: Settings, sender: AnySender) -> Any:
    """Send a request that is never cached. If it deletes something, erase the answers that name it."""
    if settings.store.is_offline:
        message = f"The cache is offline, and {request.method} {request.url.path} is never recorded."
        raise _ErrorStatus(Reply.miss(OFFLINE_STATUS, message))
    if "only-if-cached" in directives(request.headers):
        raise _ErrorStatus(Reply.miss(504, NOT_CACHED))
    response = await sender.send(request, stream=True)
    # A redirect may have turned a deletion into a GET.
    if not (deletion and response.is_success and response.request.method == "DELETE"):
        return response
    is_deleted = True
    try:
        await sender.read(response)
        with suppress(ValueError, AttributeError, RecursionError):
            outcome = response.json()
            is_deleted = outcome.get("deleted") is not False and not outcome.get("error")
    finally:  # If the body breaks off, the status stands.
        if is_deleted:
            settings.deletions.append((time.monotonic(), deletion))
            await sender.offload(settings.store.delete_where, deletion.erases)
    reply = Reply(response.status_code, for_decoded_body(response.headers), response.content)
    return reply.response_to(request, sender.http)


def _deletion(request: Any, settings: Settings, sender: AnySender) -> Deletion | None:
    """Return what the request would delete. Call this before sending, which may add credentials to it."""
    if request.method != "DELETE" or not (target := DELETABLE.fullmatch(request.url.path)):
        return None
    certificate = sender.certificate(request)
    # The provider may have set a cookie since the entry was stored, and a key in the query is hashed with
    # the path. So find the credential of each request that this caller might have made.
    without_cookies = [(name, value) for name, value in request.headers.raw if name.lower() != b"cookie"]
    paths = [target["base"] + protocol.value.removeprefix("/v1") for protocol in Protocol]
    contexts = []
    for path, headers in product(paths, (request.headers, without_cookies)):
        earlier = sender.http.Request("POST", request.url.copy_with(path=quote(path)), headers=headers)
        caller = RequestHeaders(earlier, settings.ignored_headers, sender.signer, certificate)
        contexts += [caller.origin(None, is_shared).context for is_shared in (False, True)]
    credentials = frozenset(context["credential"] for context in contexts if "credential" in context)
    return Deletion(target["id"], target["kind"] == "files", credentials, contexts[0])


def _exchange(request: Any, settings: Settings, sender: AnySender) -> Exchange | None:
    """Return the request's exchange, or None if it is only passed on."""
    body = None
    if protocol := protocol_of(request.method, request.url.path):
        with suppress(ValueError, RecursionError, sender.http.RequestNotRead):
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
        return kind(request, body, settings, sender)
    except TypeError:  # Nested too deeply to make a key of.
        return None


async def _read_through(exchange: Exchange, sender: AnySender) -> Any:
    flights, key, timeout = exchange.settings.flights, exchange.call.request.key, exchange.read_timeout

    async def answer() -> Any:
        running = flights.running_stream(key, sender)
        joined = running and running.join(exchange)
        return joined or await _replay(exchange, sender) or await _forward(exchange, sender)

    try:
        caller = exchange.headers.credential, timeout
        return await flights.run(key, sender, answer, caller=caller, timeout=timeout)
    except TimeoutError as error:
        message = "An equal request is still waiting for its answer."
        raise sender.http.ReadTimeout(message, request=exchange.request) from error


async def _replay(exchange: Exchange, sender: AnySender) -> Any:
    hits = await sender.offload(exchange.look_up)
    return exchange.replay(hits).response_to(exchange.request, sender.http) if hits else None


async def _forward(exchange: Exchange, sender: AnySender, may_rewrite: bool = True) -> Any:
    rewritten = exchange.rewritten() if may_rewrite and not exchange.headers.is_signed else None
    response = await _ask(exchange, rewritten, sender)
    if rewritten and response.status_code in REFUSING_STATUSES:
        response = await _ask(exchange, None, sender)
        exchange.rewriting_was_refused(response.status_code == 200)
    headers, key = for_decoded_body(response.headers), exchange.call.request.key
    exchange.read_response_headers(response.headers)
    if response.status_code != 200:
        await sender.offload(exchange.finish_error, response.status_code, response.content)
        raise _ErrorStatus(Reply(response.status_code, headers, response.content))
    if not isinstance(exchange, ChatExchange) or not exchange.is_stream:
        content = await sender.offload(exchange.finish_body, response.content)
        if content is None:
            return await _forward(exchange, sender, may_rewrite=False)
        return Reply(200, _with_key(headers, exchange), content).response_to(exchange.request, sender.http)
    shared_stream = sender.shared_stream(response, exchange)
    is_events = "json" not in response.headers.get("content-type", "")  # Some servers ignore `stream`.
    # A caller's rule may keep this answer from others, and that is known only at its end.
    if is_events and exchange.stores and exchange.may_be_shared and not exchange.settings.store_if:
        exchange.settings.flights.offer_stream(key, sender, shared_stream)
    return shared_stream.first_response(_with_key(headers, exchange))


async def _ask(exchange: Exchange, body: dict[str, Any] | None, sender: AnySender) -> Any:
    try:
        response = await sender.send(exchange.outgoing(body), stream=True)
        if response.status_code != 200 or not exchange.is_stream:
            await sender.read(response)
    except sender.http.RequestError:
        await sender.offload(exchange.finish_error, 502, b"")
        raise
    return response


def _with_key(headers: list[tuple[bytes, bytes]], exchange: Exchange) -> list[tuple[bytes, bytes]]:
    """Tell the caller which entry to show or explain. A batch of embeddings has no one entry."""
    is_named = exchange.stores and isinstance(exchange, ChatExchange)
    return [*headers, (KEY_HEADER.encode(), exchange.call.request.key.encode())] if is_named else headers
