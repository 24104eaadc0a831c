"""Overlapping the steps of a stream, in bounded memory."""

import atexit
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from itertools import groupby, islice
from threading import Condition, Event, Thread
from typing import Any, TypeVar

STOP_SECONDS = 1
MAX_BYTES_AHEAD = 100_000_000
T = TypeVar("T")
_END: Any = object()


def read_ahead(items: Iterable[T], count: int) -> Generator[T, None, None]:
    """Yield the same items, made by another thread. An error is raised in its item's place.

    The thread rests while `count` items are waiting, or while their `nbytes` exceed `MAX_BYTES_AHEAD`.
    """
    remaining, is_stopped, change = iter(items), Event(), Condition()
    made: deque[tuple[T, int, BaseException | None]] = deque()

    def put(item: T, error: BaseException | None = None) -> bool:
        """Return whether more may follow."""
        with change:
            made.append((item, getattr(item, "nbytes", 0), error))
            change.notify_all()
            return item is not _END

    def has_room() -> bool:
        return len(made) < count and sum(size for _, size, _ in made) <= MAX_BYTES_AHEAD

    def work() -> None:
        try:
            while put(next(remaining, _END)):
                with change:
                    change.wait_for(lambda: is_stopped.is_set() or has_room())
                if is_stopped.is_set():
                    return
        except BaseException as error:
            put(_END, error)

    def stop() -> None:
        with change:
            is_stopped.set()
            change.notify_all()
        worker.join(STOP_SECONDS)  # Exiting in the middle of a decoder's call would abort the process.

    # A daemon, unlike an executor's thread: one that waits for a camera or a pipe must not block the exit.
    worker = Thread(target=work, daemon=True)
    worker.start()
    atexit.register(stop)
    try:
        while True:
            with change:
                change.wait_for(made.__len__)
                item, _, error = made.popleft()
                change.notify_all()
            if error is not None:
                raise error
            if item is _END:
                return
            yield item
    finally:
        atexit.unregister(stop)
        stop()


def batches(items: Iterable[T], size: int, kind: Callable[[T], Hashable]) -> Iterator[list[T]]:
    """Yield runs of up to `size` neighbours of one kind."""
    for _, alike in groupby(items, kind):
        while batch := list(islice(alike, size)):
            yield batch
