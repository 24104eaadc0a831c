"""Whether a request is replayed, sent or refused, and how equal requests wait for one call."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

from cache_core.forks import ForkSafeLock
from text_cache.responses.answer import Answer
from text_cache.responses.eligibility import why_not_replayable
from text_cache.responses.inspect import OfflineError, offline_message
from text_cache.responses.request import Call, StoreIf
from text_cache.responses.store import ResponseStore
from text_cache.responses.usage import sent_counts, usage_of

T = TypeVar("T")


class Options(NamedTuple):
    """What the caller asks of the cache, in arguments or in headers."""

    offline: bool
    bypass: bool
    refresh: bool
    replayable: bool
    only_if_cached: bool = False


class Action(Enum):
    READ_THROUGH = auto()  # Replay a hit. On a miss, call the provider and store its answer.
    REFRESH = auto()  # Call, and replace what is stored.
    BYPASS = auto()  # Call, and neither read nor store.
    REPLAY_ONLY = auto()  # Replay a hit, and fail on a miss.
    REJECT = auto()  # Fail, because the request allows neither a replay nor a call.


class Decision(NamedTuple):
    action: Action
    bypass_reason: str | None  # Offline, it tells why the request may have no recording.


def decide(request: Mapping[str, Any], options: Options) -> Decision:
    reason = "asked" if options.bypass else None
    if not (options.bypass or options.replayable):
        reason = why_not_replayable(request)
    if options.offline:
        action = Action.REPLAY_ONLY
    elif options.only_if_cached:
        action = Action.REJECT if reason or options.refresh else Action.REPLAY_ONLY
    elif reason:
        action = Action.BYPASS
    else:
        action = Action.REFRESH if options.refresh else Action.READ_THROUGH
    return Decision(action, reason)


class Blocking:
    """This waiter never suspends, so `run_blocking` needs no event loop."""

    loop: asyncio.AbstractEventLoop | None = None

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        return work(*arguments)

    async def wait(self, future: Future[None], seconds: float | None) -> None:
        future.result(seconds)


class Awaiting:
    """This waiter keeps the store's and the models' work off the event loop."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.to_thread(work, *arguments)

    async def wait(self, future: Future[None], seconds: float | None) -> None:
        async with asyncio.timeout(seconds):
            await asyncio.wrap_future(future)


Waiter = Blocking | Awaiting  # Two ways to wait, so that one coroutine serves blocking and async callers.


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("A blocking call tried to await.")


class _Flight:
    def __init__(self, caller: object) -> None:
        self.caller = caller
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self.error: BaseException | None = None


# A call that makes its own request again must not wait for itself.
_leading: ContextVar[tuple[_Flight, ...]] = ContextVar("leading", default=())


class SingleFlight:
    """Equal requests that are under way in one process make one call."""

    def __init__(self) -> None:
        self._flights: dict[object, _Flight] = {}
        self._streams: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._lock = ForkSafeLock()

    async def run(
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
        scoped_key = _scoped(key, waiter)
        while True:
            own = _Flight(caller)
            with self._lock:
                flight = self._flights.setdefault(scoped_key, own)
            if flight is own:
                return await self._lead(scoped_key, own, work)
            if flight in _leading.get():
                return await work()
            await waiter.wait(flight.done, timeout)
            if flight.error is None or flight.caller != caller:
                return await work()
            if isinstance(flight.error, Exception):  # Otherwise it was cancelled or interrupted.
                if not retries:
                    raise flight.error
                retries -= 1

    async def _lead(self, scoped_key: object, flight: _Flight, work: Callable[[], Awaitable[T]]) -> T:
        token = _leading.set((*_leading.get(), flight))
        try:
            return await work()
        except BaseException as error:
            flight.error = error
            raise
        finally:
            with self._lock:
                del self._flights[scoped_key]
            flight.done.set_result(None)
            _leading.reset(token)

    def offer_stream(self, key: str, waiter: Waiter, stream: object) -> None:
        """Let equal requests find a stream for as long as somebody reads it."""
        with self._lock:
            self._streams[_scoped(key, waiter)] = stream

    def running_stream(self, key: str, waiter: Waiter) -> Any:
        with self._lock:
            return self._streams.get(_scoped(key, waiter))

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Copies share a cache, so their equal requests make one call too.


def _scoped(key: str, waiter: Waiter) -> object:
    """A forked child can't wait for its parent's call, nor a blocking call for the loop that it blocks."""
    return os.getpid(), waiter.loop, key


@dataclass(frozen=True)
class Caller:
    """Carries out a decision with the caller's own function, as `http.sending` does with a client."""

    store: ResponseStore
    flights: SingleFlight
    store_if: StoreIf | None
    waiter: Waiter

    async def get_or_call(
        self,
        request: Any,
        options: Options,
        make_call: Callable[[], Call],
        ask: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        store, waiter = self.store, self.waiter
        action, bypass_reason = decide(request, options)
        if action is Action.BYPASS:  # Before a key is made, so that the request needn't be JSON.
            store.count_bypass(bypass_reason)
            return await ask(request)
        call = make_call()

        async def answer() -> Any:
            if action is not Action.REFRESH and (hit := await waiter.offload(store.get, call)):
                return hit.response
            if action is Action.REPLAY_ONLY:
                raise OfflineError(await waiter.offload(offline_message, store, call, bypass_reason, False))
            try:
                response = await ask(request)
            except Exception:
                await waiter.offload(store.note_unanswered, call)
                raise
            await waiter.offload(self._keep, request, call, response)
            return response

        if action is not Action.READ_THROUGH:
            return await answer()
        # We can't tell whether a failure is the provider's or that one call's, so one waiter tries again.
        return await self.flights.run(call.request.key, waiter, answer, retries=1)

    def _keep(self, request: Any, call: Call, response: Any) -> None:
        self.store.cache.count(sent_counts(call.request.model, usage := usage_of(response)))
        flaw = Answer.of(response).flaw(call.request.fields, self.store.endings)
        is_wanted = self.store_if and partial(self.store_if, request, response)
        self.store.keep([(call, response, usage)], flaw, is_wanted)
