"""Overlapping the steps of a stream, in bounded memory."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import closing, nullcontext
from functools import cached_property, partial
from itertools import groupby
from threading import Condition, Event, Thread
from typing import Any, Generic, TypeVar

from yoloe_cache.runtimes.threads import thread_count

STOP_SECONDS = 1
MAX_BYTES_AHEAD = 100_000_000
MAX_THREADS = 8
T = TypeVar("T")
Result = TypeVar("Result")
_END: Any = object()


class unlocked_property(cached_property[T]):
    """A cached property without Python 3.11's lock, which lets only one instance compute at a time."""

    lock = property(lambda _: nullcontext(), lambda *_: None)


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


def in_parallel(work: Callable[[T], Result], items: Iterable[T]) -> Iterator[Result]:
    """Like `map`, but on up to half of the cores, and on fewer threads while the results are large."""
    threads, latest_bytes = min(thread_count() // 2, MAX_THREADS), MAX_BYTES_AHEAD + 1
    if threads < 2:
        yield from map(work, items)
        return

    def start(item: T) -> _Task[Result]:
        return _Task(partial(work, item), latest_bytes)

    with closing(read_ahead(map(start, items), threads - 1)) as tasks:
        for task in tasks:
            result = task.result()
            latest_bytes = getattr(result, "nbytes", 0)
            yield result


class _Task(Thread, Generic[T]):
    """One call on a thread of its own. An executor would refuse work once the main thread has ended."""

    def __init__(self, work: Callable[[], T], expected_bytes: int) -> None:
        super().__init__(daemon=True)
        self._work, self.nbytes = work, expected_bytes
        self._error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error

    def result(self) -> T:
        self.join()
        if self._error is not None:
            raise self._error
        return self._result


@atexit.register  # On import, so that it runs after every stream has been stopped.
def _finish_tasks() -> None:
    for thread in threading.enumerate():
        if isinstance(thread, _Task):
            thread.join(STOP_SECONDS)


def batches(items: Iterable[T], size: int, kind: Callable[[T], Hashable] = type) -> Iterator[list[T]]:
    """Yield runs of up to `size` neighbours of one kind, or fewer of them if they are large."""
    for _, alike in groupby(items, kind):
        batch: list[T] = []
        try:
            for item in alike:
                batch.append(item)
                if len(batch) == size or sum(getattr(held, "nbytes", 0) for held in batch) > MAX_BYTES_AHEAD:
                    yield batch
                    batch = []
        except Exception:
            yield from filter(None, [batch])  # What came before the error isn't lost.
            raise
        yield from filter(None, [batch])
