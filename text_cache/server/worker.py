"""One thread runs the model, and requests wait for it in a bounded queue."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress

import anyio

from text_cache.local.chat_model import ChatModel, ChatRequest, Finish, Part
from text_cache.local.usage import Usage
from text_cache.server.errors import ApiError

Event = Usage | Part | Finish


class Generation:
    """Passes one answer's events from the model's thread to the event loop. Its reader must close it."""

    def __init__(self, on_close: Callable[["Generation"], object]) -> None:
        self.job: Future[None] | None = None
        self._on_close, self._cancelled = on_close, threading.Event()
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | Exception | None] = asyncio.Queue()

    def run(self, model: ChatModel, request: ChatRequest, salt: str | None) -> None:
        try:
            with closing(model.stream(request, salt, self._cancelled)) as events:
                for event in events:
                    if self._cancelled.is_set():
                        break
                    self._put(event)
        except Exception as error:
            self._put(error)
        finally:
            self._put(None)

    async def next_event(self) -> Event:
        event = await self._events.get()
        if isinstance(event, Exception):
            raise event
        if event is None:
            raise ApiError(503, "The answer was stopped before its end.")
        return event

    def close(self) -> None:
        self._cancelled.set()
        if self.job:
            self.job.cancel()
        self._on_close(self)

    def _put(self, event: Event | Exception | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


class Worker:
    def __init__(self, model: ChatModel, max_queue: int) -> None:
        self._model, self._max_queue = model, max_queue
        self._thread = ThreadPoolExecutor(1, "model")
        self._open: set[Generation] = set()

    async def start(self, request: ChatRequest, salt: str | None) -> Generation:
        """Check the request and queue it, so that a wrong one needn't wait for its refusal."""
        if len(self._open) > self._max_queue:
            message = (
                f"The model is busy, and its --max-queue of {self._max_queue:,} is full. Try again soon."
            )
            raise ApiError(429, message, code="queue_full")
        self._open.add(generation := Generation(self._open.discard))
        try:
            await anyio.to_thread.run_sync(self._model.check, request)
            generation.job = self._thread.submit(generation.run, self._model, request, salt)
        except BaseException:
            generation.close()
            raise
        return generation

    async def stop(self) -> None:
        for generation in list(self._open):
            generation.close()
        await anyio.to_thread.run_sync(self._thread.shutdown)
