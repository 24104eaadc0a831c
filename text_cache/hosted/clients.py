"""Putting the cache under an SDK, as its HTTP client.

The SDK then parses replays as it parses the provider's bytes, so its types, helpers and retries all work.
The one private part that we use is the client's `_client`.
"""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from text_cache.hosted.exchange import Exchange, Settings
from text_cache.hosted.streams import AsyncReader, AsyncRecording, Reader, Recording

Client = TypeVar("Client")


def wrapped(client: Client, settings: Settings) -> Client:
    sdk_client: Any = client
    inner = getattr(client, "_client", None)
    inner = inner._inner if isinstance(inner, _Proxy) else inner
    for http in filter(None, map(sys.modules.get, ("httpx2", "httpx"))):
        for ours, theirs in ((_Sync, http.Client), (_Async, http.AsyncClient)):
            if isinstance(inner, theirs) and hasattr(client, "copy"):
                proxy = type("CachingClient", (ours, theirs), {})(inner, settings, http)
                copy: Client = sdk_client.copy(http_client=proxy)
                return copy
    raise TypeError(f"wrap takes a client of the openai or anthropic package, not {type(client).__name__}.")


class _SharedRequest:
    """Where equal requests take turns, and find a stream that is still running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._async_lock = asyncio.Lock()
        self.recording: Any = None

    @contextmanager
    def turn(self, exchange: Exchange) -> Iterator[None]:
        if not self._lock.acquire(timeout=exchange.read_timeout or -1):
            raise exchange.timed_out()
        try:
            yield
        finally:
            self._lock.release()

    @asynccontextmanager
    async def async_turn(self, exchange: Exchange) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(exchange.read_timeout):
                await self._async_lock.acquire()
        except TimeoutError as error:
            raise exchange.timed_out() from error
        try:
            yield
        finally:
            self._async_lock.release()

    def join(self, exchange: Exchange, reader: type) -> Any:
        return self.recording.join(exchange, reader, self) if self.recording else None


class _Proxy:
    def __init__(self, inner: Any, settings: Settings, http: Any) -> None:
        self._inner, self._settings, self._http = inner, settings, http

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def _shared_request(self, exchange: Exchange, loop: object = None) -> _SharedRequest:
        if not exchange.reads:
            return _SharedRequest()
        return exchange.responses._pending.one_for((exchange.identity.key, loop), _SharedRequest)


class _Sync(_Proxy):
    def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        exchange = Exchange.of(request, self._settings, self._http)
        if exchange is None:
            return self._inner.send(request, stream=stream, **options)
        shared, hit = self._shared_request(exchange), None
        with shared.turn(exchange):
            response = shared.join(exchange, Reader)
            if response is None and (hit := exchange.look_up()) is None:
                response = self._inner.send(
                    exchange.outgoing(), stream=stream and exchange.is_stream, **options
                )
                if response.status_code == 200 and exchange.is_stream:
                    shared.recording = Recording(response, exchange)
                    response = shared.join(exchange, Reader)
                elif response.status_code == 200:
                    exchange.finish_body(response.content)
        response = exchange.replay(hit) if hit else response
        if not stream:
            response.read()
        return response

    def close(self) -> None:
        self._inner.close()


class _Async(_Proxy):
    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        exchange = Exchange.of(request, self._settings, self._http)
        if exchange is None:
            return await self._inner.send(request, stream=stream, **options)
        shared, hit = self._shared_request(exchange, asyncio.get_running_loop()), None
        async with shared.async_turn(exchange):
            response = shared.join(exchange, AsyncReader)
            if response is None and (hit := await asyncio.to_thread(exchange.look_up)) is None:
                response = await self._inner.send(
                    exchange.outgoing(), stream=stream and exchange.is_stream, **options
                )
                if response.status_code == 200 and exchange.is_stream:
                    shared.recording = AsyncRecording(response, exchange)
                    response = shared.join(exchange, AsyncReader)
                elif response.status_code == 200:
                    await asyncio.to_thread(exchange.finish_body, response.content)
        response = exchange.replay(hit) if hit else response
        if not stream:
            await response.aread()
        return response

    async def aclose(self) -> None:
        await self._inner.aclose()
