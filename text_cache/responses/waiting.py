"""Two ways to wait, so that one coroutine serves both blocking and async callers."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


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


Waiter = Blocking | Awaiting


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("A blocking call tried to await.")
