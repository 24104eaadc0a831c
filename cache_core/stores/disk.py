"""A store in a folder: small values in an SQLite index, large ones in files beside it.

A file is written before its row commits and unlinked after its row's deletion commits. So a killed process
can leave a file without a row, which the next sweep removes, but not a row without its file. Only
`clear` on a full disk unlinks first, and such a row is a miss.
"""

import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cache_core.budget import MB
from cache_core.keys import Namespace
from cache_core.stores import accounts
from cache_core.stores.base import Record, Store, StoreError, Usage
from cache_core.stores.edits import Edit
from cache_core.stores.index import Index
from cache_core.stores.tombstones import Tombstones
from cache_core.stores.value_files import ValueFiles

MAX_INLINE_BYTES = 64 * 1024
RESERVED_DISK_BYTES = 100 * MB
RECORDS_AT_ONCE = 2500
PAUSE_SECONDS = 0.02  # Between the slices of a long deletion, for the writers that wait.
# SQLite's default, and enough that a slice doesn't write the same pages of the keys' index again and again.
PAGE_CACHE_KIB, SLICE_PAGE_CACHE_KIB = 2000, 65536
MAX_EXPIRY_SECONDS = 2  # On opening. Later writes delete the rest.
# The largest index that is rewritten to scrub it, after a routine deletion and after one of many entries.
MAX_QUICK_SCRUB_BYTES, MAX_SCRUB_BYTES = 8 * MB, 128 * MB

_LIVE = "(expires IS NULL OR expires > ?)"
_BY_KEY = "namespace = ? AND key = ?"
# A folder from an earlier release may hold keys that are bytes, which no caller can ask for.
_LISTED = "namespace = ? AND typeof(key) = 'text'"


class DiskStore(Store):
    name = "disk"

    def __init__(self, folder: Path) -> None:
        if os.path.isfile(folder):  # noqa: PTH113 (pathlib's raises without permission)
            raise NotADirectoryError(f"The cache must be a folder, and {folder} is a file.")
        # A folder of our own, so that the user's may be any folder, even a home folder.
        self._root = folder / "prompt-cache"
        self.location = str(folder)
        self._tombstones = Tombstones(self._root)
        self._files = ValueFiles(self._root / "values")
        # Two connections, so that a hit doesn't wait for a write behind.
        self._reader = Index(self._root)
        self._writer = Index(self._root)
        self._budgets: dict[str, int | None] = {}  # To set again if the index is rebuilt.

    def open(self, namespace: Namespace, budget: int | None) -> None:
        self._budgets[namespace.kind] = budget
        with self._edit() as edit:
            former = edit.budget_of(namespace.kind)
            is_lowered = edit.register(namespace, budget) < (former or 0)
        removed = self._in_slices(Edit.expire, MAX_EXPIRY_SECONDS)
        if is_lowered:
            removed += self._in_slices(lambda edit: edit.evict(namespace.kind))
        self._sweep(namespace.kind)
        if removed:
            self._writer.scrub(MAX_QUICK_SCRUB_BYTES)

    def read(self, namespace: Namespace, keys: Sequence[str]) -> dict[str, Record]:
        if not self._reader.exists():
            return {}
        query = f"SELECT serial, file, value, expires FROM entries WHERE {_BY_KEY} AND {_LIVE}"
        name, now, deleted = str(namespace), time.time(), self._tombstones.serials()
        with self._reader.transaction(write=False) as db:
            rows = {key: row for key in keys if (row := db.execute(query, (name, key, now)).fetchone())}
        try:
            files = self._files.read(file for _, file, _, _ in rows.values())
        except OSError as error:
            raise StoreError(f"{self._root}: {error.strerror}") from error
        return {
            key: Record(files.get(file, value), expires)
            for key, (serial, file, value, expires) in rows.items()
            # A missing file was evicted a moment ago.
            if serial not in deleted and (file is None or file in files)
        }

    def write(self, namespace: Namespace, records: Mapping[str, Record], counts: Mapping[str, int]) -> int:
        items, evictions = list(records.items()), 0
        with self._tombstone_on_failure(namespace, [key for key, record in items if record.data is not None]):
            for start in range(0, max(len(items), 1), RECORDS_AT_ONCE):
                if start:
                    time.sleep(PAUSE_SECONDS)
                evictions += self._write(namespace, dict(items[start : start + RECORDS_AT_ONCE]), counts)
                counts = {}
        return evictions

    def _write(self, namespace: Namespace, records: Mapping[str, Record], counts: Mapping[str, int]) -> int:
        values = {key: record.data for key, record in records.items() if record.data is not None}
        if not values and not self._writer.exists():
            return 0  # Mere uses don't bring back a folder that its owner has deleted.
        kind, name = namespace.kind, str(namespace)
        with self._new_files(kind, values) as files, self._edit() as edit:
            budget = edit.register(namespace, self._budgets.get(kind))
            edit.expire(limit=len(records) + 1)
            (latest,) = edit.db.execute("SELECT max(used) FROM entries WHERE kind = ?", (kind,)).fetchone()
            for used, (key, (data, expires)) in enumerate(records.items(), (latest or 0) + 1):
                if data is None:
                    use = f"UPDATE entries SET used = ?, expires = max(?, expires) WHERE {_BY_KEY}"
                    edit.db.execute(use, (used, expires or 0, name, key))  # NULL, for never, stays NULL.
                    continue
                edit.remove(_BY_KEY, name, key)
                file = files.get(key)
                if len(data) > budget:  # It would evict everything else, and then itself.
                    edit.obsolete_files.append(file)
                    continue
                if file:
                    # Another process may have swept it before we had the lock.
                    self._files.ensure(file, data)
                row = (name, key, kind, len(data), used, expires, file, None if file else data)
                edit.db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)", row)
            evictions = edit.evict(kind) if values else 0
            edit.db.executemany(
                "INSERT INTO counters VALUES (?, ?, ?) "
                "ON CONFLICT (kind, name) DO UPDATE SET value = value + excluded.value",
                [(kind, counter, n) for counter, n in (*counts.items(), ("evictions", evictions)) if n],
            )
        return evictions

    def keys(self, namespace: Namespace) -> list[str]:
        if not self._reader.exists():
            return []
        with self._reader.transaction(write=False) as db:
            query = f"SELECT key, serial FROM entries WHERE {_LISTED} AND {_LIVE}"
            rows, deleted = db.execute(query, (str(namespace), time.time())), self._tombstones.serials()
            return [key for key, serial in rows if serial not in deleted]

    def added(self, namespace: Namespace, cursor: str | None) -> tuple[list[str], str | None]:
        if not self._reader.exists():
            return [], cursor
        with self._reader.transaction(write=False) as db:
            # With a cursor, the plus has SQLite scan the new rows rather than the whole namespace.
            query = f"SELECT key FROM entries WHERE {'+' if cursor else ''}{_LISTED} AND serial > ?"
            keys = [key for (key,) in db.execute(query, (str(namespace), int(cursor or 0)))]
            (latest,) = db.execute("SELECT max(serial) FROM entries").fetchone()
        return keys, cursor if latest is None else str(latest)

    def delete(self, namespace: Namespace, keys: Sequence[str] | None, *, wait: bool = True) -> None:
        if not self._writer.exists():
            return
        if keys is None:
            self._remove_all("namespace", str(namespace), wait)
            max_rewritten_bytes = MAX_SCRUB_BYTES
        else:
            with self._tombstone_on_failure(namespace, keys if wait else ()), self._edit(wait) as edit:
                removed = sum(edit.remove(_BY_KEY, str(namespace), key) for key in keys)
            max_rewritten_bytes = MAX_QUICK_SCRUB_BYTES if removed else 0
        if wait:
            self._writer.scrub(max_rewritten_bytes)

    def usage(self) -> dict[str, Usage]:
        if not self._reader.exists():
            return {}
        with self._reader.transaction(write=False) as db:
            counters = "SELECT name, value FROM counters WHERE kind = ? ORDER BY name"
            kinds = db.execute("SELECT kind, entries, bytes, budget FROM kinds ORDER BY kind").fetchall()
            return {
                kind: Usage(
                    entries, size + accounts.overhead(db, kind), budget, dict(db.execute(counters, (kind,)))
                )
                for kind, entries, size, budget in kinds
            }

    def kinds(self) -> list[str]:
        try:
            listed = set(self.usage())
        except StoreError:
            if self._reader.exists():
                raise
            listed = set()  # The index was damaged, and its files are still to be swept.
        with_files = self._files.kinds()  # They come first, because clearing them makes room on a full disk.
        return sorted(with_files) + sorted(listed - with_files)

    def prune(self, kind: str, max_bytes: int | None = None) -> int:
        self._mend_accounts(kind)
        removed = self._in_slices(Edit.expire) + self._in_slices(lambda edit: edit.evict(kind, max_bytes))
        self._sweep(kind)
        self._writer.scrub(MAX_SCRUB_BYTES)
        return removed

    def clear(self, kind: str) -> int:
        if kind in self.usage() and shutil.disk_usage(self._root).free < RESERVED_DISK_BYTES:
            self._files.unlink(self._files.names(kind))  # SQLite needs room even to delete.
        removed = self._remove_all("kind", kind)
        with self._edit() as edit:
            edit.db.execute("DELETE FROM counters WHERE kind = ?", (kind,))
        self._mend_accounts(kind)
        self._sweep(kind)
        self._writer.scrub(MAX_SCRUB_BYTES)
        return removed

    def _remove_all(self, column: str, value: str, wait: bool = True) -> int:
        """Remove entries but spare those written meanwhile, or a busy writer could keep this from ending."""
        with self._edit(wait) as edit:
            (latest,) = edit.db.execute("SELECT max(serial) FROM entries").fetchone()
        return self._in_slices(lambda edit: edit.remove(f"{column} = ? AND +serial <= ?", value, latest))

    def _in_slices(self, remove: Callable[[Edit], int], max_seconds: float = math.inf) -> int:
        removed, deadline = 0, time.monotonic() + max_seconds
        while True:
            with self._edit() as edit:
                removed += remove(edit)
                is_last = not edit.is_unfinished or time.monotonic() > deadline
                edit.db.execute(f"PRAGMA cache_size = -{PAGE_CACHE_KIB if is_last else SLICE_PAGE_CACHE_KIB}")
            if is_last:
                return removed
            time.sleep(PAUSE_SECONDS)

    def _mend_accounts(self, kind: str) -> None:
        with self._reader.transaction(write=False) as db:  # Counting is slow, so writers don't wait for it.
            if accounts.are_right(db, kind):
                return
        with self._edit() as edit:
            accounts.recount(edit.db, kind)

    def _sweep(self, kind: str) -> None:
        """Unlink files that have no row."""
        if not (strays := self._files.names(kind)):
            return
        with self._writer.transaction(write=False) as db:
            rows = db.execute("SELECT file FROM entries WHERE kind = ? AND file IS NOT NULL", (kind,))
            strays -= {file for (file,) in rows}

        def unlink_some(edit: Edit) -> int:  # The write lock keeps their rows from committing meanwhile.
            query = "SELECT 1 FROM entries WHERE kind = ? AND file = ?"
            some = [strays.pop() for _ in range(min(len(strays), RECORDS_AT_ONCE))]
            self._files.unlink(file for file in some if not edit.db.execute(query, (kind, file)).fetchone())
            edit.is_unfinished = bool(strays)
            return len(some)

        if strays:
            self._in_slices(unlink_some)

    @contextmanager
    def _edit(self, wait: bool = True) -> Iterator[Edit]:
        with self._writer.transaction(write=True, wait=wait) as db:
            edit, deleted = Edit(db), self._tombstones.serials()
            for serial in deleted:
                edit.remove("serial = ?", serial)
            yield edit
        self._files.unlink(edit.obsolete_files)
        self._tombstones.discard(deleted)

    @contextmanager
    def _tombstone_on_failure(self, namespace: Namespace, keys: Sequence[str]) -> Iterator[None]:
        """Make sure that, if the block fails, no process is served these keys' former values."""
        try:
            yield
        except StoreError:
            with suppress(OSError):
                if keys and self._reader.exists():
                    query, name = f"SELECT serial FROM entries WHERE {_BY_KEY}", str(namespace)
                    with self._reader.transaction(write=False) as db:
                        serials = [serial for key in keys for (serial,) in db.execute(query, (name, key))]
                    self._tombstones.add(serials)
            raise

    @contextmanager
    def _new_files(self, kind: str, values: Mapping[str, bytes | memoryview]) -> Iterator[dict[str, str]]:
        """Write the large values before taking the write lock, and unlink them again if the block fails."""
        files = {
            key: self._files.new_name(kind) for key, data in values.items() if len(data) > MAX_INLINE_BYTES
        }
        try:
            if values and self._writer.exists():
                if shutil.disk_usage(self._root).free < RESERVED_DISK_BYTES + sum(map(len, values.values())):
                    raise StoreError(f"{self._root}: the disk is nearly full")
                for key, file in files.items():
                    self._files.ensure(file, values[key])
            yield files
        except OSError as error:
            self._files.unlink(files.values())
            if isinstance(error, StoreError):
                raise
            raise StoreError(f"{self._root}: {error.strerror}") from error
