"""One live stream from the provider, read by every caller who asks the same while it runs.

Whoever runs out of chunks fetches the next, so no reader waits for another to get on.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

from cache_core.forks import ForkSafeLock
from text_cache.hosted.exchange import Exchange
from text_cache.hosted.protocols import Transcript

MAX_IDLE_SECONDS = 60  # A stream that nobody has read for so long may have been cut off.


class _Recording:
    def __init__(self, response: Any, exchange: Exchange) -> None:
        self.response = response
        self.chunks: list[bytes] = []
        self.has_ended = False
        self.error: BaseException | None = None
        self._exchange = exchange
        self._transcript = Transcript()
        self._is_stored = False
        self._readers = 0
        self._counting = ForkSafeLock()
        self._active = time.monotonic()

    def join(self, exchange: Exchange, reader: type, shared: object) -> Any:
        """A response that reads this stream from its start, or None if it is too late for that."""
        with self._counting:
            if self.has_ended or self._is_stored or time.monotonic() - self._active > MAX_IDLE_SECONDS:
                return None
            self._readers += 1
        if exchange is not self._exchange:
            exchange.count_joining()
        # The chunks are decoded already.
        headers = [
            h
            for h in self.response.headers.multi_items()
            if h[0] not in ("content-encoding", "content-length")
        ]
        stream = _as_byte_stream(reader, exchange.http)(self, shared)
        return exchange.http.Response(200, headers=headers, stream=stream, request=exchange.request)

    def leave(self) -> bool:
        """Whether that was the last reader."""
        with self._counting:
            self._readers -= 1
            self.has_ended |= not self._readers
            return not self._readers

    def note(self, chunk: bytes | None) -> bool:
        """Whether this chunk finishes the answer. SDKs stop reading there, before the connection ends."""
        was_finished, self._active = self._transcript.is_finished, time.monotonic()
        if chunk is None:
            self.has_ended = True
        else:
            self.chunks.append(chunk)
            self._transcript.feed(chunk)
        return self._transcript.is_finished and not was_finished

    def store(self) -> None:
        self._exchange.finish(self._transcript.events, self._transcript.usage)
        self._is_stored = True


class Recording(_Recording):
    def __init__(self, response: Any, exchange: Exchange) -> None:
        super().__init__(response, exchange)
        self._source, self._fetching = response.iter_bytes(), ForkSafeLock()

    def fetch(self, position: int) -> None:
        with self._fetching:
            if position == len(self.chunks) and not self.has_ended:
                try:
                    if self.note(next(self._source, None)):
                        self.store()
                except BaseException as error:
                    self.error, self.has_ended = error, True
                    raise


class AsyncRecording(_Recording):
    def __init__(self, response: Any, exchange: Exchange) -> None:
        super().__init__(response, exchange)
        self._source = response.aiter_bytes()
        self.fetching: asyncio.Task[None] | None = None

    async def fetch(self) -> None:
        if self.fetching is None or self.fetching.done():
            self.fetching = asyncio.create_task(self._fetch())
        await asyncio.shield(self.fetching)  # One reader's cancellation is not the others'.

    async def _fetch(self) -> None:
        try:
            if self.note(await anext(self._source, None)):
                await asyncio.to_thread(self.store)
        except Exception as error:
            self.error, self.has_ended = error, True


class _Reader:
    def __init__(self, recording: Any, shared: object) -> None:
        self._recording, self._position = recording, 0
        self._shared = shared  # Kept alive, for later callers to find the stream by.

    def _has_ended(self) -> bool:
        if self._position < len(self._recording.chunks) or not self._recording.has_ended:
            return False
        if self._recording.error:
            raise self._recording.error
        return True

    def _ready(self) -> list[bytes]:
        chunks: list[bytes] = self._recording.chunks[self._position :]
        self._position += len(chunks)
        return chunks


class Reader(_Reader):
    def __iter__(self) -> Iterator[bytes]:
        while not self._has_ended():
            if self._position == len(self._recording.chunks):
                self._recording.fetch(self._position)
            yield from self._ready()

    def close(self) -> None:
        if self._recording.leave():
            self._recording.response.close()


class AsyncReader(_Reader):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self._has_ended():
            if self._position == len(self._recording.chunks):
                await self._recording.fetch()
            for chunk in self._ready():
                yield chunk

    async def aclose(self) -> None:
        if self._recording.leave():
            if fetching := self._recording.fetching:
                fetching.cancel()
                await asyncio.wait([fetching])
            await self._recording.response.aclose()


@cache
def _as_byte_stream(reader: type, http: Any) -> type:
    return type(
        reader.__name__, (reader, http.SyncByteStream if reader is Reader else http.AsyncByteStream), {}
    )
