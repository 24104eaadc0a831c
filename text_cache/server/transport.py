"""A local model as an HTTP transport, so that it can stand where the proxy has a provider."""

import json
import logging
import time
from collections.abc import AsyncIterator

import anyio
import httpx2

from text_cache.local.chat_model import ChatModel, InvalidRequest, Json, Unsupported
from text_cache.local.usage import OnUsage, Usage
from text_cache.responses.http.exchange import Reply
from text_cache.server.app import SALT
from text_cache.server.completions import Completion, server_sent
from text_cache.server.errors import ApiError
from text_cache.server.fields import completion_request
from text_cache.server.worker import Generation, Worker

logger = logging.getLogger(__name__)


class ModelTransport(httpx2.AsyncBaseTransport):
    def __init__(self, model: ChatModel, max_queue: int, on_usage: OnUsage | None) -> None:
        self._name, self._worker, self._on_usage = model.name, Worker(model, max_queue), on_usage
        self._advice = model.advice
        self._card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "local"}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await self._route(request)
        except Unsupported as error:
            failure = ApiError(400, f"{error} {self._advice}", error.field, error.code)
        except Exception as error:
            failure = _api_error(error)
        return _json_response(request, failure.body, failure.status)

    async def aclose(self) -> None:
        await self._worker.stop()

    async def _route(self, request: httpx2.Request) -> httpx2.Response:
        asked = f"{request.method} {request.url.path}"
        if asked == "POST /v1/chat/completions":
            return await self._complete(request)
        if asked == "GET /v1/models":
            return _json_response(request, {"object": "list", "data": [self._card]})
        if asked == f"GET /v1/models/{self._name}":
            return _json_response(request, self._card)
        served = "POST /v1/chat/completions and GET /v1/models"
        raise ApiError(
            404, f"This server has {served}, not {asked[:200]}. {self._advice}", code="unknown_url"
        )

    async def _complete(self, request: httpx2.Request) -> httpx2.Response:
        asked = await anyio.to_thread.run_sync(completion_request, request.content)
        generation = await self._worker.start(asked, request.extensions[SALT])
        try:
            # A stream's headers wait for this too, so that an early failure has its own status.
            usage = await generation.next_event()
            assert isinstance(usage, Usage)
            if self._on_usage:
                self._on_usage(usage)
            completion = Completion(self._name, usage, bool(asked.stream_options.include_usage))
            if asked.stream:
                headers = {"content-type": "text/event-stream; charset=utf-8", "x-accel-buffering": "no"}
                return httpx2.Response(200, headers=headers, stream=_EventStream(generation, completion))
            while not (finish := completion.finish):
                await _advance(generation, completion)
        except BaseException:
            generation.close()
            raise
        return _json_response(request, completion.whole(finish))


class _EventStream(httpx2.AsyncByteStream):
    def __init__(self, generation: Generation, completion: Completion) -> None:
        self._generation, self._completion = generation, completion

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._completion.opening()
        try:
            while not self._completion.finish:
                yield await _advance(self._generation, self._completion)
        except Exception as error:
            yield server_sent(_api_error(error).body)

    async def aclose(self) -> None:
        self._generation.close()


async def _advance(generation: Generation, completion: Completion) -> bytes:
    event = await generation.next_event()
    assert not isinstance(event, Usage)
    chunk = completion.add(event)
    if completion.finish:  # Its place in the queue is free before the client can ask again.
        generation.close()
    return chunk


def _json_response(request: httpx2.Request, body: Json, status: int = 200) -> httpx2.Response:
    reply = Reply(status, [(b"content-type", b"application/json")], json.dumps(body).encode())
    response: httpx2.Response = reply.response_to(request, httpx2)
    return response


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InvalidRequest):
        return ApiError(400, str(error), error.field or None, error.code)
    logger.warning("The model failed: %s.", type(error).__name__)  # Its text may quote a prompt.
    return ApiError(500, f"The model failed with {type(error).__name__}: {error}")
