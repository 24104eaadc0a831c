"""The tier below the hot one: a store seen through a codec and a checksum. Its failures are misses."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic

import xxhash

from cache_core.backlog import Backlog, Change
from cache_core.budget import MB
from cache_core.codecs import Codec, V
from cache_core.failed_writes import outdated_in
from cache_core.forks import ForkSafeLock
from cache_core.hot import HotValue
from cache_core.keys import Namespace
from cache_core.stores.base import Record, Store, StoreError, Usage
from cache_core.stores.buffers import for_each

logger = logging.getLogger(__name__)

CHECKSUM_BYTES = 16
WRITE_BYTES = 16 * MB  # Encoding copies a value, so a long backlog goes out in parts.
MAX_MESSAGE_CHARACTERS = 600  # A library's error may quote a whole key or value.


class StoredTier(Generic[V]):
    def __init__(self, store: Store, namespace: Namespace, codec: Codec[V], budget: int | None) -> None:
        self.store = store
        self.backlog = Backlog[V](self._write)
        self.counts: Counter[str] = Counter()
        self._namespace = namespace
        self._codec = codec
        self._lock = ForkSafeLock()
        self._outdated = outdated_in(store, namespace)
        self._reported: set[str] = set()
        with self._tolerating_failure():
            store.open(namespace, budget)

    def read(self, keys: Sequence[str]) -> dict[str, HotValue[V]]:
        entries: dict[str, HotValue[V]] = {}

        def decode(key: str) -> None:
            try:
                value = self._codec.decode(self._verified(key, records[key].data or b""))
                entries[key] = HotValue(value, self._codec.size(value), records[key].expires)
            except Exception as error:  # A codec may raise anything.
                self._report(f"A damaged {self._namespace.kind} entry is dropped: {error}")
                self._outdated.give_up([key])

        with self._tolerating_failure():
            records = self.store.read(self._namespace, self._outdated.without(keys))
            for_each(decode, records, sum(len(record.data or b"") for record in records.values()))
        return {key: entries[key] for key in keys if key in entries}

    def flush(self) -> None:
        self.backlog.drain()
        self._outdated.retry()

    def keys(self) -> list[str]:
        self.flush()
        with self._tolerating_failure():
            return self._outdated.without(self.store.keys(self._namespace))
        return []

    def added(self, cursor: str | None) -> tuple[list[str], str | None]:
        with self._tolerating_failure():
            return self.store.added(self._namespace, cursor)
        return [], cursor

    @contextmanager
    def deleting(self, keys: Sequence[str] | None) -> Iterator[None]:
        """Hide some keys, or all, run the block, and delete them. Writers don't wait for the deletion."""
        with self.backlog.cancelling(keys):
            marks = self._outdated.mark(keys)
            yield
        with self._tolerating_failure():
            try:
                self.store.delete(self._namespace, keys)
            except BaseException:
                self._outdated.delete_later()
                raise
            self._outdated.unmark(marks)

    def usage(self) -> Usage:
        with self._tolerating_failure():
            return self.store.usage().get(self._namespace.kind, Usage())
        return Usage()

    def _write(self, changes: dict[str, Change[V]], counts: Counter[str]) -> None:
        try:
            self._outdated.retry()
            self._write_in_parts(changes, counts)
        except BaseException:  # Such as Ctrl-C.
            self._outdated.mark(key for key, change in changes.items() if isinstance(change, HotValue))
            self._outdated.delete_later()
            raise

    def _write_in_parts(self, changes: dict[str, Change[V]], counts: Counter[str]) -> None:
        records: dict[str, Record] = {}
        size = 0
        for key, change in changes.items():
            if size > WRITE_BYTES:
                self._commit(records, Counter())
                records, size = {}, 0
            if not isinstance(change, HotValue):
                records[key] = Record(None, change)
                continue
            try:
                data = self._codec.encode(change.value)
                records[key] = Record(self._checksum(key, data) + data, change.expires)
                size += len(data)
            except Exception as error:  # One bad value must not cost the rest of the batch.
                self._report(f"A {self._namespace.kind} entry can't be stored: {error}")
                self._outdated.give_up([key])
        self._commit(records, counts)

    def _commit(self, records: dict[str, Record], counts: Counter[str]) -> None:
        written = [key for key, record in records.items() if record.data is not None]
        marks = self._outdated.marks_of(written)
        with self._tolerating_failure():
            evictions = self.store.write(self._namespace, records, counts)
            self._outdated.unmark(marks)
            with self._lock:
                self.counts["evictions"] += evictions
            return
        if written:
            self._outdated.give_up(written)

    def _checksum(self, key: str, data: bytes | memoryview) -> bytes:
        # Covers the key too, so that a damaged index can't hand out another entry's sound value.
        checksum = xxhash.xxh3_128(f"{self._namespace}\0{key}\0".encode())
        checksum.update(data)
        return checksum.digest()

    def _verified(self, key: str, stored: bytes | memoryview) -> memoryview:
        data = memoryview(stored)[CHECKSUM_BYTES:]
        if self._checksum(key, data) != stored[:CHECKSUM_BYTES]:
            raise ValueError("its checksum is wrong")
        return data

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self._report(f"Going on without the cache: {error}")

    def _report(self, problem: str) -> None:
        if len(problem) > MAX_MESSAGE_CHARACTERS:
            problem = f"{problem[:MAX_MESSAGE_CHARACTERS]}..."
        with self._lock:
            self.counts["errors"] += 1
            level = logging.DEBUG if problem in self._reported else logging.WARNING
            self._reported.add(problem)
        logger.log(level, problem)
