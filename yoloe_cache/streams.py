"""Overlapping the steps of a stream, in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def read_ahead(items: Iterable[T], count: int) -> Generator[T, None, None]:
    """The same items, made by another thread up to `count` ahead. An error is raised in its item's place."""
    remaining, worker = iter(items), ThreadPoolExecutor(1)
    try:
        waiting = deque(worker.submit(next, remaining, _END) for _ in range(count))
        while (item := waiting.popleft().result()) is not _END:
            waiting.append(worker.submit(next, remaining, _END))
            yield item
    finally:
        worker.shutdown(wait=False, cancel_futures=True)  # It may be waiting for a camera or a pipe.


def batches(items: Iterable[T], size: int, kind: Callable[[T], Hashable]) -> Iterator[list[T]]:
    """Runs of up to `size` neighbours of one kind."""
    for _, alike in groupby(items, kind):
        while batch := list(islice(alike, size)):
            yield batch
