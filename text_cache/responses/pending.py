"""Where equal requests that are under way in one process find each other."""

import os
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from cache_core.forks import ForkSafeLock
from text_cache.responses.waiting import Waiter

T = TypeVar("T")


class _Flight:
    def __init__(self, caller: object) -> None:
        self.caller = caller
        self.landed: Future[None] = Future()
        self.landed.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self.error: BaseException | None = None


# A call that makes its own request again must not wait for itself.
_leading: ContextVar[tuple[_Flight, ...]] = ContextVar("leading", default=())


class Pending:
    def __init__(self) -> None:
        self._flights: dict[object, _Flight] = {}
        self._streams: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._lock = ForkSafeLock()

    async def take_turn(
        self,
        key: str,
        waiter: Waiter,
        work: Callable[[], Awaitable[T]],
        *,
        caller: object = None,
        retries: int = 0,
        timeout: float | None = None,
    ) -> T:
        """Do the work, after any equal work that is under way, whose answer it will then find stored.

        If that work fails, `retries` of the waiters try in turn, and the rest fail with the last one's error.
        A `caller` who differs, say by a credential, might not fail, and so goes ahead. Raises `TimeoutError`
        after `timeout` seconds of waiting.
        """
        place = _place(key, waiter)
        while True:
            own = _Flight(caller)
            with self._lock:
                flight = self._flights.setdefault(place, own)
            if flight is own:
                return await self._lead(place, own, work)
            if flight in _leading.get():
                return await work()
            await waiter.wait(flight.landed, timeout)
            if flight.error is None or flight.caller != caller:
                return await work()
            if isinstance(flight.error, Exception):  # Otherwise it was cancelled or interrupted.
                if not retries:
                    raise flight.error
                retries -= 1

    async def _lead(self, place: object, flight: _Flight, work: Callable[[], Awaitable[T]]) -> T:
        token = _leading.set((*_leading.get(), flight))
        try:
            return await work()
        except BaseException as error:
            flight.error = error
            raise
        finally:
            with self._lock:
                del self._flights[place]
            flight.landed.set_result(None)
            _leading.reset(token)

    def offer_stream(self, key: str, waiter: Waiter, stream: object) -> None:
        """Let equal requests find a stream for as long as somebody reads it."""
        with self._lock:
            self._streams[_place(key, waiter)] = stream

    def running_stream(self, key: str, waiter: Waiter) -> Any:
        with self._lock:
            return self._streams.get(_place(key, waiter))

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Copies share a cache, so their equal requests make one call too.


def _place(key: str, waiter: Waiter) -> object:
    """A forked child can't wait for its parent's call, nor a blocking call for the loop that it blocks."""
    return os.getpid(), waiter.loop, key
