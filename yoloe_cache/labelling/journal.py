"""An output folder's database. Any process may read it and append edits, while one run writes the rest."""

import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from yoloe_cache.labelling.edits import Edit, review_of
from yoloe_cache.labelling.model import Entry, File, Setup, Target, Version
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.media.own_files import JOURNAL, LOCK
from yoloe_cache.media.sources import Source

FORMAT_VERSION = 3
BUSY_SECONDS = 30  # For another process's transaction.
LOCK_SECONDS = 1  # `evaluate` and `teach` hold the lock while they look for edited files.

# Files' names are BLOBs, because they need not be valid Unicode.
SCHEMA = (
    "CREATE TABLE setups (key TEXT PRIMARY KEY, setup TEXT)",
    "CREATE TABLE sources (id INTEGER PRIMARY KEY AUTOINCREMENT, facts TEXT)",
    "CREATE TABLE records (prediction INTEGER, record TEXT)",
    "CREATE TABLE edits (id INTEGER PRIMARY KEY AUTOINCREMENT, source INTEGER, frame INTEGER, edit TEXT)",
    "CREATE TABLE decisions (source INTEGER, frame INTEGER, digest TEXT, time INTEGER)",
    "CREATE TABLE formats (name TEXT PRIMARY KEY, target TEXT, key TEXT)",
    "CREATE TABLE files (name BLOB PRIMARY KEY, source INTEGER, key TEXT, versions TEXT)",
    "CREATE INDEX records_by_prediction ON records (prediction)",
    "CREATE INDEX files_of_source ON files (source)",
)
T = TypeVar("T")


class FolderBusyError(ValueError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"Another run is writing to {folder}. Wait, or choose another folder.")


def _encoded(value: object) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:  # A name that is no Unicode has lone surrogates, which only `json` takes.
        return json.dumps(msgspec.to_builtins(value))


def _decoded(text: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(text), kind, str_keys=True)


class Journal:
    """With `is_run`, it holds the folder's lock until it is closed or its process dies."""

    def __init__(self, folder: Path, is_run: bool = True) -> None:
        self.folder, self._file, self._is_run = folder, folder / JOURNAL, is_run
        self._is_new_folder = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        with self._explaining(), ExitStack() as stack:
            if self._is_run:
                stack.enter_context(self.locked())
            self.db = sqlite3.connect(self._file, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            stack.callback(self.db.close)
            if self._version() > FORMAT_VERSION:
                raise ValueError(
                    f"{self.folder} was written by a newer yoloe-cache. Upgrade, or choose another."
                )
            # A run can make its rows again after a power cut. Nobody can make an edit again.
            safety = "NORMAL" if self._is_run else "FULL"
            self.db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {safety}")
            if self._version() < FORMAT_VERSION:
                self._upgrade()
            self._closing = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._explaining(), self._closing:
            if isinstance(error, sqlite3.Error):
                raise error
            is_empty = not self.db.execute("SELECT 1 FROM files UNION ALL SELECT 1 FROM records").fetchone()
        if is_empty and self._is_new_folder and self._is_run:  # A refused run leaves nothing behind.
            with suppress(OSError):
                self._file.unlink()
                (self.folder / LOCK).unlink()
                self.folder.rmdir()

    def _version(self) -> int:
        return int(self.db.execute("PRAGMA user_version").fetchone()[0])

    def _upgrade(self) -> None:
        from yoloe_cache.labelling.migrate import migrate

        with self.transaction():
            if (version := self._version()) < FORMAT_VERSION:  # Another process may have been quicker.
                migrate(self.db, self.folder, version, SCHEMA, _encoded)
                self.db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise FolderBusyError(self.folder) from error
            raise ValueError(f"The journal {self._file} can't be used: {error}.") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only one who changes sources and files. `filelock` would take longer to import."""
        with ExitStack() as stack:
            with self._explaining():
                lock = stack.enter_context(closing(sqlite3.connect(self.folder / LOCK, LOCK_SECONDS)))
                lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            yield

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self.db.in_transaction:
            yield
            return
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield

    def setups(self) -> dict[str, Setup]:
        """Return them by key, with the latest run's last."""
        return {key: _decoded(text, Setup) for key, text in self.db.execute("SELECT * FROM setups")}

    def put_setup(self, key: str, setup: Setup) -> None:
        self.db.execute("REPLACE INTO setups VALUES (?, ?)", (key, _encoded(setup)))

    def entries(self) -> list[Entry]:
        return [_decoded(facts, Entry) for (facts,) in self.db.execute("SELECT facts FROM sources")]

    def entry(self, id_: int) -> Entry | None:
        row = self.db.execute("SELECT facts FROM sources WHERE id = ?", (id_,)).fetchone()
        return _decoded(row[0], Entry) if row else None

    def add(self, path: str, name: str = "", stem: str = "") -> Entry:
        with self.transaction():
            entry = Entry(
                self.db.execute("INSERT INTO sources DEFAULT VALUES").lastrowid or 0, path, name, stem
            )
            self.put(entry)
        return entry

    def put(self, entry: Entry) -> None:
        self.db.execute("UPDATE sources SET facts = ? WHERE id = ?", (_encoded(entry), entry.id))

    def forget(self, entry: Entry) -> None:
        self.db.execute("DELETE FROM sources WHERE id = ?", (entry.id,))

    def add_record(self, prediction: int, record: Record) -> None:
        row = [*record[1:5], [detection[:6] for detection in record.detections], record.is_truncated]
        self.db.execute("INSERT INTO records VALUES (?, ?)", (prediction, _encoded(row)))

    def records(self, prediction: int, source: Source) -> Iterator[Record]:
        # In batches, because SQLite can't begin to write while it reads a state that others have changed.
        query, last = "SELECT rowid, record FROM records WHERE prediction = ? AND rowid > ? LIMIT 256", 0
        while rows := self.db.execute(query, (prediction, last)).fetchall():
            for _, text in rows:
                number, seconds, width, height, found, is_truncated = _decoded(text, list[Any])
                yield Record(
                    source, number, seconds, width, height, [Detection(*d) for d in found], is_truncated
                )
            if len(rows) < 256:
                return
            last = rows[-1][0]

    def keep_predictions(self, wanted: Collection[int]) -> None:
        stored = self.db.execute("SELECT DISTINCT prediction FROM records").fetchall()
        for row in stored:
            if row[0] not in wanted:
                self.db.execute("DELETE FROM records WHERE prediction = ?", row)

    def decisions(self) -> list[tuple[int, int | None, str, int]]:
        """List the source's id, the frame, the digest and the time of each decision that was taken in."""
        return self.db.execute("SELECT * FROM decisions ORDER BY time").fetchall()

    def add_decision(self, source: int, frame: int | None, digest: str, time: int) -> None:
        self.db.execute("INSERT INTO decisions VALUES (?, ?, ?, ?)", (source, frame, digest, time))

    def formats(self) -> dict[str, tuple[Target, str]]:
        """Return each one's target, and the key of its files about all sources. It is empty after a kill."""
        rows = self.db.execute("SELECT * FROM formats ORDER BY name")
        return {name: (_decoded(target, Target), key) for name, target, key in rows}

    def put_format(self, name: str, target: Target, key: str) -> None:
        self.db.execute("REPLACE INTO formats VALUES (?, ?, ?)", (name, _encoded(target), key))

    def file(self, name: str) -> File | None:
        return next(iter(self._files("name = ?", os.fsencode(name))), None)

    def files_of(self, entry: Entry | None) -> list[File]:
        return self._files("source IS ?", entry and entry.id)

    def files_under(self, folder: str) -> list[File]:
        return self._files("name > ? AND name < ?", os.fsencode(f"{folder}/"), os.fsencode(f"{folder}0"))

    def _files(self, condition: str, *values: Any) -> list[File]:
        rows = self.db.execute(f"SELECT * FROM files WHERE {condition}", values)
        return [
            File(os.fsdecode(name), source, key, _decoded(versions, list[Version]) if versions else [])
            for name, source, key, versions in rows
        ]

    def put_file(self, file: File) -> None:
        row = os.fsencode(file.name), file.source, file.key, _encoded(file.versions) if file.versions else ""
        self.db.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", row)

    def forget_file(self, name: str) -> None:
        self.db.execute("DELETE FROM files WHERE name = ?", (os.fsencode(name),))


class EditLog:
    """A journal's edits, in memory. They are only ever appended, so it catches up by reading the newest."""

    def __init__(self, journal: Journal) -> None:
        self._db, self._newest = journal.db, 0
        self._edits = defaultdict[int, dict[int | None, list[Edit]]](dict)
        self._last: dict[int, int] = {}
        self.catch_up()

    def catch_up(self) -> None:
        for id_, source, frame, text in self._db.execute("SELECT * FROM edits WHERE id > ?", (self._newest,)):
            self._edits[source].setdefault(frame, []).append(_decoded(text, Edit)._replace(id=id_))
            self._last[source] = self._newest = id_

    def append(self, source: int, frame: int | None, edit: Edit) -> int:
        row = self._db.execute("INSERT INTO edits VALUES (NULL, ?, ?, ?)", (source, frame, _encoded(edit)))
        self.catch_up()
        return row.lastrowid or 0

    def frames(self, source: int) -> dict[int | None, list[Edit]]:
        return self._edits.get(source, {})

    def of(self, source: int, frame: int | None) -> list[Edit]:
        return self.frames(source).get(frame, [])

    def last(self, source: int) -> int:
        return self._last.get(source, 0)

    def is_corrected(self, source: int) -> bool:
        return any(map(review_of, self.frames(source).values()))
