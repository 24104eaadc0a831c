"""The SQLite index of a cache folder: its schema, and a connection that outlives damage and forks."""

import concurrent.futures.thread  # noqa: F401 (filelock may need it at exit, when it can't be imported)
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path, PurePath
from weakref import WeakSet

from cache_core.forks import ForkAware, ForkSafeLock
from cache_core.stores.base import NewerFormatError, StoreError

FORMAT_VERSION = 1
BUSY_SECONDS = 10
POLL_MILLISECONDS = 5
MAX_LOG_WAIT_SECONDS = 2
MARK_TEXT = "This is a cache of yoloe-cache. Deleting the whole folder loses nothing else.\n"

# The default page of 4 KB would hold a single embedding of 2 KB.
SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
BEGIN;
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE entries (
    namespace TEXT NOT NULL, key TEXT NOT NULL, kind TEXT NOT NULL, size INTEGER NOT NULL,
    used INTEGER NOT NULL, expires REAL, file TEXT, value BLOB,
    serial INTEGER PRIMARY KEY AUTOINCREMENT, UNIQUE (namespace, key)
);
-- Starting from the time, serials keep growing even when an index is replaced.
INSERT INTO sqlite_sequence VALUES ('entries', CAST((julianday() - 2440587.5) * 86400e6 AS INTEGER));
CREATE INDEX by_use ON entries (kind, used);
CREATE INDEX by_expiry ON entries (expires) WHERE expires IS NOT NULL;
CREATE INDEX by_file ON entries (kind, file) WHERE file IS NOT NULL;
CREATE TABLE kinds (
    kind TEXT PRIMARY KEY, budget INTEGER NOT NULL, entries INTEGER DEFAULT 0, bytes INTEGER DEFAULT 0
);
CREATE TABLE counters (kind TEXT, name TEXT, value INTEGER NOT NULL, PRIMARY KEY (kind, name));
CREATE TRIGGER added AFTER INSERT ON entries BEGIN
    UPDATE kinds SET entries = entries + 1, bytes = bytes + new.size WHERE kind = new.kind;
END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
    UPDATE kinds SET entries = entries - 1, bytes = bytes - old.size WHERE kind = old.kind;
END;
COMMIT;
PRAGMA journal_mode = WAL;
"""
# With secure_delete, deleted text is overwritten. Only some builds of SQLite do that by default.
SETTINGS = "PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 4194304; PRAGMA secure_delete = ON;"

_indexes: WeakSet["Index"] = WeakSet()
_indexes_lock = ForkSafeLock()

# A flipped bit can give a field another type, or make two rows alike. Callers' arguments can't cause these,
# because `Cache` has checked them.
_OF_GARBLED_ROWS = (UnicodeDecodeError, TypeError, sqlite3.IntegrityError)


def _is_damage(error: Exception) -> bool:
    if isinstance(error, _OF_GARBLED_ROWS):
        return True
    # With no code, it is Python that can't decode a row's text.
    default = sqlite3.SQLITE_CORRUPT if isinstance(error, sqlite3.OperationalError) else 0
    code = getattr(error, "sqlite_errorcode", default) & 0xFF
    # SQLite reports a damaged schema or header as a plain error, and our statements cause no others.
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def _lacks_room(error: Exception) -> bool:
    codes = (sqlite3.SQLITE_IOERR_SHMOPEN, sqlite3.SQLITE_IOERR_SHMSIZE)
    return getattr(error, "sqlite_errorcode", None) in codes


class Index(ForkAware):
    """One connection, opened on demand. A damaged index is deleted, and the next writer starts a new one."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "index.sqlite3"
        # Only this tells a garbled index of ours from somebody's own file of that name.
        self._mark = folder / "yoloe-cache.txt"
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self.watch_forks()
        with _indexes_lock:
            _indexes.add(self)

    def __del__(self) -> None:
        self._disconnect()

    def before_fork(self) -> None:
        # A child that inherits an open connection believes that it holds its parent's file locks.
        self._lock.acquire()
        self._disconnect()

    def after_fork(self, in_child: bool) -> None:
        self._lock.release()

    def exists(self) -> bool:
        return self._current_inode() is not None

    @contextmanager
    def transaction(self, *, write: bool, wait: bool = True) -> Iterator[sqlite3.Connection]:
        with self._using() as db, db:
            if write:
                _begin_writing(db, BUSY_SECONDS if wait else 0)
            else:
                db.execute("BEGIN")
            yield db

    def scrub(self, max_rewritten_bytes: int) -> None:
        """Remove the copies that deleted rows leave behind.

        The log has some, and a long read elsewhere can put off emptying it. Others lie in the unused parts
        of pages that rows have moved from. Only a rewrite removes those, and writers wait for it.
        """
        with suppress(StoreError), self._using() as db:  # It needs room on the disk.
            (size,) = db.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
            if size <= max_rewritten_bytes:
                db.execute("VACUUM")
        deadline = time.monotonic() + MAX_LOG_WAIT_SECONDS
        while True:
            with self._using() as db, _polling(db):
                is_busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            if not is_busy or time.monotonic() > deadline:
                return
            time.sleep(POLL_MILLISECONDS / 1000)

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                with self._connected() as db:
                    yield db
            except StoreError:
                raise
            except (sqlite3.Error, OSError, *_OF_GARBLED_ROWS) as error:
                outcome = self._discard() if _is_damage(error) else ""
                raise StoreError(f"{self.path.parent}: {error}.{outcome}") from error

    def _connected(self) -> AbstractContextManager[sqlite3.Connection]:
        try:
            return nullcontext(self._connect())
        except sqlite3.OperationalError as error:
            if not os.access(self.path, os.R_OK):
                raise PermissionError(f"Permission denied to read {self.path.name}") from error
            # Even a reader of a WAL database creates files beside it. These two don't, but mustn't stay open.
            if _lacks_room(error):
                return closing(self._open("mode=rw", locking="EXCLUSIVE"))
            if os.access(self.path.parent, os.W_OK):
                raise
            return closing(self._open("immutable=1"))

    def _connect(self) -> sqlite3.Connection:
        if self._connection is not None and self._inode == self._current_inode():
            return self._connection
        self._disconnect()
        if not self.exists():
            self._create()
        elif not self._mark.exists():
            raise FileExistsError(
                f"{self.path.name} has no {self._mark.name} beside it, so it is left alone. "
                "If it is only a cache, delete that folder"
            )
        self._inode = self._current_inode()
        self._connection = self._open("mode=rw")
        return self._connection

    def _open(self, options: str, locking: str = "NORMAL") -> sqlite3.Connection:
        uri = f"{sqlite_uri(self.path)}?{options}"
        db = sqlite3.connect(
            uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            db.execute(f"PRAGMA locking_mode = {locking}")
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise NewerFormatError(
                    f"The cache in {self.path.parent} has format {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade yoloe-cache, or choose another folder. "
                    "If no later release has used it, it is damaged: delete it."
                )
            db.executescript(SETTINGS)
        except BaseException:
            db.close()
            raise
        return db

    def _create(self) -> None:
        for folder in (self.path.parent.parent, self.path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._replacement_lock():
            if self.exists():
                return
            self._mark.write_text(MARK_TEXT)
            draft = self.path.with_suffix(".draft")
            _unlink_database(draft)
            with closing(sqlite3.connect(draft)) as db:
                db.executescript(SCHEMA)
            _unlink_database(self.path)
            draft.rename(self.path)

    def _discard(self) -> str:
        """Delete a damaged index, and say how that went."""
        try:
            with self._replacement_lock():
                if self._inode == self._current_inode():  # Otherwise another process has replaced it.
                    # Windows can't unlink an open file. A busy connection will meet the damage itself.
                    self._disconnect()
                    close_idle_connections(self.path)
                    _unlink_database(self.path)
        except OSError:
            return " The index is damaged, and can't be replaced while it is read-only or in use."
        finally:
            self._disconnect()
        return " The index was damaged, so the cache starts empty."

    def _replacement_lock(self) -> AbstractContextManager[object]:
        from filelock import FileLock  # Here, because it is slow to import and rarely needed.

        return FileLock(self.path.with_suffix(".lock"), timeout=BUSY_SECONDS)

    def _current_inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StoreError(f"{self.path.parent}: {error.strerror}") from error

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def close_idle_connections(path: Path | None = None) -> None:
    """Close this process's idle connections to one index, or to all. They open again on demand."""
    with _indexes_lock:
        indexes = [index for index in _indexes if path in (None, index.path)]
    for index in indexes:
        if index._lock.acquire(blocking=False):
            index._disconnect()
            index._lock.release()


def sqlite_uri(path: PurePath) -> str:
    """Return a file's URI. SQLite refuses a host, so a Windows share's server becomes part of the path."""
    place = path.as_uri().removeprefix("file://")
    return f"file://{place}" if place.startswith("/") else f"file:////{place}"


@contextmanager
def _polling(db: sqlite3.Connection) -> Iterator[None]:
    """Wait by polling, since SQLite's own sleeps of up to 0.1 s would miss a long deletion's pauses."""
    db.execute(f"PRAGMA busy_timeout = {POLL_MILLISECONDS}")
    try:
        yield
    finally:
        db.execute(f"PRAGMA busy_timeout = {int(1000 * BUSY_SECONDS)}")


def _begin_writing(db: sqlite3.Connection, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with _polling(db):
        while True:
            try:
                db.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() >= deadline:
                    raise


def _unlink_database(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
