"""The tier below the hot one: a store seen through a codec and a checksum. Its failures are misses."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic

import xxhash

from cache_core.backlog import Backlog, Change
from cache_core.budget import MB
from cache_core.codecs import Codec, V
from cache_core.forks import ForkAware
from cache_core.hot import Entry
from cache_core.keys import Namespace
from cache_core.stores.base import Record, Store, StoreError, Usage

logger = logging.getLogger(__name__)

CHECKSUM_BYTES = 16
WRITE_BYTES = 16 * MB  # Encoding copies a value, so a long backlog goes out in parts.


class StoredTier(ForkAware, Generic[V]):
    def __init__(self, store: Store, namespace: Namespace, codec: Codec[V], budget: int | None) -> None:
        self.store = store
        self.backlog = Backlog[V](self._write)
        self.counts: Counter[str] = Counter()
        self._namespace = namespace
        self._codec = codec
        self._lock = threading.Lock()
        self._reported: set[str] = set()
        self.watch_forks()
        with self._tolerating_failure():
            store.open(namespace, budget)

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._lock = threading.Lock()

    def read(self, keys: Sequence[str]) -> dict[str, Entry[V]]:
        entries: dict[str, Entry[V]] = {}
        with self._tolerating_failure():
            for key, record in self.store.read(self._namespace, keys).items():
                try:
                    value = self._codec.decode(self._verified(key, record.data or b""))
                except Exception as error:  # A codec may raise anything.
                    self._report(f"A damaged {self._namespace.kind} entry is dropped: {error}")
                    self.store.delete(self._namespace, [key])
                else:
                    entries[key] = Entry(value, self._codec.size(value), record.expires)
        return entries

    def keys(self) -> list[str]:
        self.backlog.drain()
        with self._tolerating_failure():
            return self.store.keys(self._namespace)
        return []

    def added(self, cursor: str | None) -> tuple[list[str], str | None]:
        with self._tolerating_failure():
            return self.store.added(self._namespace, cursor)
        return [], cursor

    def delete(self, keys: Sequence[str] | None) -> None:
        with self._tolerating_failure():
            self.store.delete(self._namespace, keys)

    def usage(self) -> Usage:
        with self._tolerating_failure():
            return self.store.usage().get(self._namespace.kind, Usage())
        return Usage()

    def _write(self, changes: dict[str, Change[V]], counts: Counter[str]) -> None:
        records: dict[str, Record] = {}
        size = 0
        for key, change in changes.items():
            if size > WRITE_BYTES:
                self._commit(records, Counter())
                records, size = {}, 0
            if not isinstance(change, Entry):
                records[key] = Record(None, change)
                continue
            try:
                data = self._codec.encode(change.value)
            except Exception as error:  # One bad value must not cost the rest of the batch.
                self._report(f"A {self._namespace.kind} entry can't be stored: {error}")
            else:
                records[key] = Record(self._checksum(key, data) + data, change.expires)
                size += len(data)
        self._commit(records, counts)

    def _commit(self, records: dict[str, Record], counts: Counter[str]) -> None:
        with self._tolerating_failure():
            evictions = self.store.write(self._namespace, records, counts)
            with self._lock:
                self.counts["evictions"] += evictions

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
        with self._lock:
            self.counts["errors"] += 1
            level = logging.DEBUG if problem in self._reported else logging.WARNING
            self._reported.add(problem)
        logger.log(level, problem)
