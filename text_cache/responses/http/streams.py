"""One live stream from the provider, read by every caller who asks the same while it runs.

Whoever runs out of chunks fetches the next, so no reader waits for another to get on. Many programs stop
reading at the finish reason, so from there one more reader, the tail, reads the stream to its end.
"""

import asyncio
import io
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import cache
from typing import IO, Any

from cache_core.budget import MB
from cache_core.forks import ForkSafeLock
from text_cache.responses.http.chats import ChatExchange, caller_fields

MAX_READ_BYTES = MB

MAX_IDLE_SECONDS = 60  # A stream that nobody has read for so long may have been cut off.
TAIL_SECONDS = 1  # The longest that the finish reason is held back, so that the answer is stored by then.
MAX_TAIL_SECONDS = 10


class Cursor:
    position = 0


class Spool:
    """Keeps a stream from its start, up to a limit. Past that it keeps only what a reader has yet to get.

    A reader who falls behind by more than the limit is served from a temporary file. Making the others wait
    could deadlock, because one thread may hold several readers.
    """

    def __init__(self, max_bytes: int) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._start = 0  # The position in the stream of the first byte that is kept.
        self._kept: IO[bytes] = io.BytesIO()
        self._cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self._lock = ForkSafeLock()

    @property
    def is_over_limit(self) -> bool:
        return self.size > self._max_bytes

    def open(self) -> Cursor:
        """Return a cursor at the start, which is kept until the stream is over the limit."""
        with self._lock:
            self._cursors.add(cursor := Cursor())
        return cursor

    def release(self, cursor: Cursor) -> None:
        with self._lock:
            self._cursors.discard(cursor)

    def append(self, chunk: bytes) -> None:
        with self._lock:
            if self.size + len(chunk) > self._max_bytes:
                self._make_room(len(chunk))
            self._kept.seek(0, io.SEEK_END)
            self._kept.write(chunk)
            self.size += len(chunk)

    def read(self, cursor: Cursor) -> bytes:
        """Return the reader's next bytes, which are none if it has caught up."""
        with self._lock:
            if cursor not in self._cursors and cursor.position < self._start:
                raise ValueError("The stream was closed.")
            self._kept.seek(cursor.position - self._start)
            chunk = self._kept.read(MAX_READ_BYTES)
            cursor.position += len(chunk)
        return chunk

    def _make_room(self, needed: int) -> None:
        slowest = min((cursor.position for cursor in self._cursors), default=self.size)
        unread = self.size - slowest
        # Copying no more than is dropped keeps the time linear.
        if unread <= min(slowest - self._start, self._max_bytes):
            self._kept.seek(slowest - self._start)
            rest = self._kept.read()
            self._kept.close()
            self._kept, self._start = io.BytesIO(rest), slowest
        elif isinstance(self._kept, io.BytesIO) and self.size - self._start + needed > self._max_bytes:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            file.write(self._kept.getvalue())
            self._kept = file


class _SharedStream:
    def __init__(self, response: Any, exchange: ChatExchange, reader: type) -> None:
        self.response = response
        self.has_ended = False
        self.error: BaseException | None = None
        self._exchange, self._reader = exchange, reader
        self._transcript = exchange.new_transcript()
        self.spool = Spool(self._transcript.max_bytes)
        self._is_stored = self._has_tail = False
        self._readers, self._joiners = 1, 0
        self._counting = ForkSafeLock()
        self._active = time.monotonic()

    def first_response(self, headers: list[tuple[bytes, bytes]]) -> Any:
        return self._response(self._exchange, headers, self.spool.open())

    def join(self, exchange: ChatExchange) -> Any:
        """Return a response that reads this stream from its start, unless it is too late or private."""
        if caller_fields(exchange.body) != caller_fields(self._exchange.body):
            return None
        if self._exchange.deleted_meanwhile():  # It may have been this very response.
            return None
        with self._counting:
            is_over = self.has_ended or self._is_stored or self._transcript.answer.has_failed
            if is_over or self.spool.is_over_limit or time.monotonic() - self._active > MAX_IDLE_SECONDS:
                return None
            cursor = self.spool.open()
            self._readers += 1
            self._joiners += 1
        exchange.store.cache.count({"hits": 1, "exact_hits": 1})
        return self._response(exchange, exchange.own_headers("joined", exchange.call.request.key), cursor)

    def _response(self, exchange: ChatExchange, headers: list[tuple[bytes, bytes]], cursor: Cursor) -> Any:
        stream = _as_byte_stream(self._reader, exchange.http)(self, cursor)
        return exchange.http.Response(200, headers=headers, stream=stream, request=exchange.request)

    def _leave(self) -> bool:
        """Let a reader go, and return whether it was the last."""
        with self._counting:
            self._readers -= 1
            is_last = not self._readers
            self.has_ended |= is_last
        if is_last and not self._transcript.is_finished:  # A part of an answer is billed too.
            self._exchange.count_sent(self._transcript.usage)
        return is_last

    def _starts_tail(self) -> bool:
        with self._counting:
            starts = not self._has_tail and self._transcript.has_finish_reason and self._is_running()
            self._has_tail |= starts
            self._readers += starts
            return starts

    def _is_running(self) -> bool:
        return not (self.has_ended or self._transcript.is_finished)

    def _note(self, chunk: bytes | None) -> bool:
        """Return whether this chunk finishes the answer. SDKs stop there, before the connection ends."""
        was_finished, self._active = self._transcript.is_finished, time.monotonic()
        if chunk is None:
            self._transcript.close()
        else:
            self._transcript.feed(chunk)
        return self._transcript.is_finished and not was_finished

    def _publish(self, chunk: bytes | None) -> None:
        """Call this after storing, so that a reader who has seen the end finds the entry."""
        with self._counting:  # Nobody joins while the start is being dropped.
            if chunk is None:
                self.has_ended = True
            else:
                self.spool.append(chunk)

    def _store(self) -> None:
        if self._transcript.answer.is_too_large and self._exchange.stores:
            limit = self._transcript.max_bytes
            warnings.warn(f"A response is not cached. It is over the limit of {limit:,} bytes.", stacklevel=1)
        self._exchange.finish_stream(self._transcript, self._joiners)
        self._is_stored = True


class BlockingSharedStream(_SharedStream):
    def __init__(self, response: Any, exchange: ChatExchange) -> None:
        super().__init__(response, exchange, _BlockingReader)
        self._source, self._fetching = response.iter_bytes(), ForkSafeLock()

    def fetch(self, position: int) -> None:
        self._fetch(position)
        if self._starts_tail():
            tail = threading.Thread(target=self._read_tail, daemon=True)
            tail.start()
            tail.join(TAIL_SECONDS)

    def leave(self) -> None:
        if self._leave():
            self.response.close()

    def _fetch(self, position: int) -> None:
        with self._fetching:
            if position == self.spool.size and not self.has_ended:
                try:
                    if self._note(chunk := next(self._source, None)):
                        self._store()
                    self._publish(chunk)
                except BaseException as error:
                    self.error, self.has_ended = error, True
                    raise

    def _read_tail(self) -> None:
        deadline = time.monotonic() + MAX_TAIL_SECONDS
        with suppress(Exception):  # The other readers find it in `error`.
            while self._is_running() and time.monotonic() < deadline:
                self._fetch(self.spool.size)
        self.leave()


class AsyncSharedStream(_SharedStream):
    def __init__(self, response: Any, exchange: ChatExchange) -> None:
        super().__init__(response, exchange, _AsyncReader)
        self._source = response.aiter_bytes()
        self._fetching: asyncio.Task[None] | None = None
        self._tail: asyncio.Task[None] | None = None

    async def fetch(self) -> None:
        await self._next_chunk()
        if self._tail:
            await asyncio.wait([self._tail], timeout=TAIL_SECONDS)

    async def leave(self) -> None:
        if self._leave():
            await asyncio.shield(self._close())

    async def _next_chunk(self) -> None:
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch())
        await asyncio.shield(self._fetching)  # One reader's cancellation is not the others'.

    async def _fetch(self) -> None:
        try:
            if self._note(chunk := await anext(self._source, None)):
                await asyncio.to_thread(self._store)
            self._publish(chunk)
        except Exception as error:
            self.error, self.has_ended = error, True
            return
        if self._starts_tail():
            self._tail = asyncio.create_task(self._read_tail())

    async def _read_tail(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_TAIL_SECONDS):
                    while self._is_running():
                        await self._next_chunk()
        finally:
            await self.leave()

    async def _close(self) -> None:
        if self._fetching:
            self._fetching.cancel()
            await asyncio.wait([self._fetching])
        await self.response.aclose()


class _Reader:
    def __init__(self, stream: Any, cursor: Cursor) -> None:
        self._stream, self._cursor = stream, cursor
        self._spool: Spool = stream.spool

    def _has_ended(self) -> bool:
        # In this order, because another thread may add the last chunk and then end the stream.
        if not self._stream.has_ended or self._cursor.position < self._spool.size:
            return False
        if self._stream.error:
            raise self._stream.error
        return True


class _BlockingReader(_Reader):
    def __iter__(self) -> Iterator[bytes]:
        while not self._has_ended():
            if chunk := self._spool.read(self._cursor):
                yield chunk
            else:
                self._stream.fetch(self._cursor.position)

    def close(self) -> None:
        self._spool.release(self._cursor)
        self._stream.leave()


class _AsyncReader(_Reader):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self._has_ended():
            if chunk := self._spool.read(self._cursor):
                yield chunk
            else:
                await self._stream.fetch()

    async def aclose(self) -> None:
        self._spool.release(self._cursor)
        await self._stream.leave()


@cache
def _as_byte_stream(reader: type, http: Any) -> type:
    base = http.SyncByteStream if reader is _BlockingReader else http.AsyncByteStream
    return type(reader.__name__, (reader, base), {})
