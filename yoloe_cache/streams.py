"""Overlapping the steps of a stream, in bounded memory."""

import atexit
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from itertools import groupby, islice
from queue import SimpleQueue
from threading import Event, Semaphore, Thread
from typing import Any, TypeVar

STOP_SECONDS = 1
T = TypeVar("T")
_END: Any = object()


def read_ahead(items: Iterable[T], count: int) -> Generator[T, None, None]:
    """The same items, made by another thread up to `count` ahead. An error is raised in its item's place."""
    remaining, requests, is_stopped = iter(items), Semaphore(count), Event()
    made: SimpleQueue[tuple[T, BaseException | None]] = SimpleQueue()

    def work() -> None:
        try:
            while requests.acquire() and not is_stopped.is_set():
                made.put((next(remaining, _END), None))
        except BaseException as error:
            made.put((_END, error))

    def stop() -> None:
        is_stopped.set()
        requests.release()
        worker.join(STOP_SECONDS)  # Exiting in the middle of a decoder's call would abort the process.

    # A daemon, unlike an executor's thread: one that waits for a camera or a pipe must not block the exit.
    worker = Thread(target=work, daemon=True)
    worker.start()
    atexit.register(stop)
    try:
        while True:
            item, error = made.get()
            if error is not None:
                raise error
            if item is _END:
                return
            requests.release()
            yield item
    finally:
        atexit.unregister(stop)
        stop()


def batches(items: Iterable[T], size: int, kind: Callable[[T], Hashable]) -> Iterator[list[T]]:
    """Runs of up to `size` neighbours of one kind."""
    for _, alike in groupby(items, kind):
        while batch := list(islice(alike, size)):
            yield batch
