"""A store in a folder: small values in an SQLite index, large ones in files beside it.

A file is written before its row commits and unlinked after its row's deletion commits. So a killed process
can leave a file without a row, which the next sweep removes, but not a row without its file. Only
`clear` on a full disk unlinks first, and such a row is a miss.
"""

import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from cache_core.budget import MB
from cache_core.keys import Namespace
from cache_core.stores.base import Record, Store, StoreError, Usage
from cache_core.stores.index import Index
from cache_core.stores.value_files import ValueFiles

MAX_INLINE_BYTES = 64 * 1024
RESERVED_DISK_BYTES = 100 * MB

_LIVE = "(expires IS NULL OR expires > ?)"


class _Edit:
    """A write transaction, and the files to unlink once it has committed."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.obsolete_files: list[str | None] = []

    def remove(self, condition: str, *parameters: object) -> int:
        rows = self.db.execute(f"SELECT file FROM entries WHERE {condition}", parameters).fetchall()
        if rows:
            self.db.execute(f"DELETE FROM entries WHERE {condition}", parameters)
            self.obsolete_files += [file for (file,) in rows]
        return len(rows)

    def expire(self) -> int:
        return self.remove("expires <= ?", time.time())

    def register(self, namespace: Namespace, budget: int | None) -> int:
        """Make sure that the kind has a budget, and return it."""
        kind, default = namespace.kind, namespace.default_disk_bytes
        self.db.execute("INSERT OR IGNORE INTO kinds (kind, budget) VALUES (?, ?)", (kind, default))
        if budget is not None:
            self.db.execute("UPDATE kinds SET budget = ? WHERE kind = ?", (budget, kind))
        return int(self.db.execute("SELECT budget FROM kinds WHERE kind = ?", (kind,)).fetchone()[0])

    def evict(self, kind: str, max_bytes: int | None = None) -> int:
        query = "SELECT bytes - min(budget, coalesce(?, budget)) FROM kinds WHERE kind = ?"
        (excess,) = self.db.execute(query, (max_bytes, kind)).fetchone() or (0,)
        if excess <= 0:
            return 0
        newest_victim = 0
        rows = self.db.execute("SELECT used, size FROM entries WHERE kind = ? ORDER BY used", (kind,))
        while excess > 0 and (row := rows.fetchone()):
            newest_victim, excess = row[0], excess - row[1]
        rows.close()
        removed = self.remove("kind = ? AND used <= ?", kind, newest_victim)
        if excess > 0:  # The total is damaged, and would evict every later entry too.
            self.recount(kind)
        return removed

    def recount(self, kind: str) -> None:
        totals = "SELECT count(*), coalesce(sum(size), 0) FROM entries WHERE kind = :kind"
        self.db.execute(f"UPDATE kinds SET (entries, bytes) = ({totals}) WHERE kind = :kind", {"kind": kind})


class DiskStore(Store):
    name = "disk"

    def __init__(self, folder: Path) -> None:
        if folder.is_file():
            raise NotADirectoryError(f"The cache must be a folder, and {folder} is a file.")
        # A folder of our own, so that the user's may be any folder, even a home folder.
        self._root = folder / "prompt-cache"
        self._files = ValueFiles(self._root / "values")
        # Two connections, so that a hit doesn't wait for a write behind.
        self._reader = Index(self._root)
        self._writer = Index(self._root)
        self._budgets: dict[str, int | None] = {}  # To set again if the index is rebuilt.

    def open(self, namespace: Namespace, budget: int | None) -> None:
        self._budgets[namespace.kind] = budget
        with self._edit() as edit:
            edit.register(namespace, budget)
            self._prune(edit, namespace.kind)

    def read(self, namespace: Namespace, keys: Sequence[str]) -> dict[str, Record]:
        if not self._reader.exists():
            return {}
        query = f"SELECT file, value, expires FROM entries WHERE namespace = ? AND key = ? AND {_LIVE}"
        name, now = str(namespace), time.time()
        with self._reader.transaction(write=False) as db:
            rows = {key: row for key in keys if (row := db.execute(query, (name, key, now)).fetchone())}
        try:
            files = self._files.read(file for file, _, _ in rows.values())
        except OSError as error:
            raise StoreError(f"{self._root}: {error.strerror}") from error
        return {
            key: Record(files.get(file, value), expires)
            for key, (file, value, expires) in rows.items()
            if file is None or file in files  # A missing file was evicted a moment ago.
        }

    def write(self, namespace: Namespace, records: Mapping[str, Record], counts: Mapping[str, int]) -> int:
        values = {key: record.data for key, record in records.items() if record.data is not None}
        if not values and not self._writer.exists():
            return 0  # Mere uses don't bring back a folder that its owner has deleted.
        kind, name = namespace.kind, str(namespace)
        with self._new_files(kind, values) as files, self._edit() as edit:
            budget = edit.register(namespace, self._budgets.get(kind))
            edit.expire()
            (latest,) = edit.db.execute("SELECT max(used) FROM entries WHERE kind = ?", (kind,)).fetchone()
            for used, (key, (data, expires)) in enumerate(records.items(), (latest or 0) + 1):
                if data is None:
                    edit.db.execute(
                        "UPDATE entries SET used = ?, expires = coalesce(?, expires) "
                        "WHERE namespace = ? AND key = ?",
                        (used, expires, name, key),
                    )
                    continue
                edit.remove("namespace = ? AND key = ?", name, key)
                file = files.get(key)
                if len(data) > budget:  # It would evict everything else, and then itself.
                    edit.obsolete_files.append(file)
                    continue
                if file:
                    # Another process may have swept it before we had the lock.
                    self._files.ensure(file, data)
                row = (name, key, kind, len(data), used, expires, file, None if file else data)
                edit.db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)", row)
            evictions = edit.evict(kind)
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
            query = f"SELECT key FROM entries WHERE namespace = ? AND {_LIVE}"
            return [key for (key,) in db.execute(query, (str(namespace), time.time()))]

    def added(self, namespace: Namespace, cursor: str | None) -> tuple[list[str], str | None]:
        if not self._reader.exists():
            return [], cursor
        with self._reader.transaction(write=False) as db:
            # With a cursor, the plus has SQLite scan the new rows rather than the whole namespace.
            query = f"SELECT key FROM entries WHERE {'+' if cursor else ''}namespace = ? AND serial > ?"
            keys = [key for (key,) in db.execute(query, (str(namespace), int(cursor or 0)))]
            (latest,) = db.execute("SELECT max(serial) FROM entries").fetchone()
        return keys, cursor if latest is None else str(latest)

    def delete(self, namespace: Namespace, keys: Sequence[str] | None) -> None:
        with self._edit() as edit:
            if keys is None:
                edit.remove("namespace = ?", str(namespace))
            for key in keys or ():
                edit.remove("namespace = ? AND key = ?", str(namespace), key)

    def usage(self) -> dict[str, Usage]:
        if not self._reader.exists():
            return {}
        with self._reader.transaction(write=False) as db:
            counters = "SELECT name, value FROM counters WHERE kind = ? ORDER BY name"
            kinds = db.execute("SELECT kind, entries, bytes, budget FROM kinds ORDER BY kind").fetchall()
            return {
                kind: Usage(entries, size, budget, dict(db.execute(counters, (kind,))))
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
        with self._edit() as edit:
            edit.recount(kind)
            return self._prune(edit, kind, max_bytes)

    def clear(self, kind: str) -> int:
        if kind in self.usage() and shutil.disk_usage(self._root).free < RESERVED_DISK_BYTES:
            self._files.unlink(self._files.names(kind))  # SQLite needs room even to delete.
        with self._edit() as edit:
            edit.recount(kind)
            edit.db.execute("DELETE FROM counters WHERE kind = ?", (kind,))
            self._sweep(edit, kind)
            return edit.remove("kind = ?", kind)

    def _prune(self, edit: _Edit, kind: str, max_bytes: int | None = None) -> int:
        removed = edit.expire() + edit.evict(kind, max_bytes)
        self._sweep(edit, kind)
        return removed

    def _sweep(self, edit: _Edit, kind: str) -> None:
        """Unlink files that have no row. The write lock keeps rows from committing meanwhile."""
        rows = edit.db.execute("SELECT file FROM entries WHERE kind = ? AND file IS NOT NULL", (kind,))
        self._files.unlink(self._files.names(kind) - {file for (file,) in rows} - set(edit.obsolete_files))

    @contextmanager
    def _edit(self) -> Iterator[_Edit]:
        with self._writer.transaction(write=True) as db:
            edit = _Edit(db)
            yield edit
        self._files.unlink(edit.obsolete_files)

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
