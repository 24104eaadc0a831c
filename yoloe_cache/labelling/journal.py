"""What an output folder remembers: its sources, their settings, records, corrections and files.

See docs/formats.md.
"""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from yoloe_cache.labelling.records import Correction, Detection, Record
from yoloe_cache.media.own_files import JOURNAL, read_former_record
from yoloe_cache.media.sources import Source

FORMAT_VERSION = 2

# Paths and names are BLOBs, because a file's name need not be valid Unicode.
_SCHEMA = """
CREATE TABLE settings (key TEXT PRIMARY KEY, names TEXT, has_masks INTEGER, provenance TEXT);
CREATE TABLE sources (id INTEGER PRIMARY KEY AUTOINCREMENT, facts TEXT);
CREATE TABLE records (source INTEGER, record TEXT);
CREATE TABLE files (name BLOB PRIMARY KEY, source INTEGER, settings TEXT, digests TEXT, run INTEGER);
CREATE TABLE wholes (format TEXT PRIMARY KEY, key TEXT);
CREATE INDEX records_by_source ON records (source);
CREATE INDEX files_by_source ON files (source);
"""
# Version 1 kept a split only with sources' files, so other formats get that of the run that wrote them.
_VERSION_2 = """
CREATE TABLE corrections (source INTEGER, frame INTEGER, correction TEXT, PRIMARY KEY (source, frame));
ALTER TABLE wholes ADD COLUMN settings TEXT;
ALTER TABLE wholes ADD COLUMN split REAL;
UPDATE wholes SET settings = (
    SELECT settings FROM files WHERE instr(CAST(name AS TEXT) || '/', CASE format
        WHEN 'coco' THEN 'coco.json' WHEN 'csv' THEN 'detections.csv' WHEN 'html' THEN 'index.html'
        ELSE format END || '/') = 1
    ORDER BY run DESC
);
UPDATE wholes SET split = (
    SELECT value FROM sources, json_each(facts, '$.formats')
    WHERE json_extract(facts, '$.settings') = wholes.settings AND json_each.key = wholes.format
    UNION ALL
    SELECT value FROM sources, json_each(facts, '$.formats')
    WHERE json_extract(facts, '$.settings') = wholes.settings
);
UPDATE sources SET facts = json_set(
    facts,
    '$.is_whole', json(iif(json_extract(facts, '$.digest') IS NULL, 'false', 'true')),
    '$.has_masks', json('false')  -- Its polygons lack a row and a column.
);
PRAGMA user_version = 2;
"""
# A folder gets this table with its first decision.
_DECISIONS = "CREATE TABLE IF NOT EXISTS decisions (source INTEGER, frame INTEGER, digest TEXT, time INTEGER)"


class Setup(NamedTuple):
    """The classes and the provenance that one choice of model, prompts and thresholds gives."""

    names: dict[int, str]
    has_masks: bool
    provenance: Mapping[str, Any]


@dataclass(eq=False, slots=True)
class SourceEntry:
    """What the journal knows of a source. One from before the journal has only a path."""

    id: int
    path: str  # Absolute.
    name: str = ""
    stem: str = ""
    settings: str | None = None  # The key of those that made its records. None while they are being made.
    has_masks: bool = False
    formats: dict[str, float | None] = field(default_factory=dict)  # Each finished one, with its split.
    digest: str | None = None  # Of the content that its outputs were made from.
    state: str | None = None  # While this holds, the content need not be hashed again.
    is_whole: bool = False  # Whether it was read to the end.
    pixels_version: int = 2  # `PIXELS_VERSION` when it was read. The first format didn't say.
    first_name: str = ""  # If it has been renamed. Its side of a split rests on this.
    outdated: list[str] = field(default_factory=list)  # Formats that lack its new name or corrections.

    def source(self, path: str | None = None) -> Source:
        return Source(path or self.path, self.name, self.stem, self.first_name)


class Whole(NamedTuple):
    """How a format's files about all sources were last written."""

    key: str  # Stands for all that went into them.
    settings: str | None
    split: float | None


class File(NamedTuple):
    name: str
    source: int | None  # None for a file about all sources.
    settings: str | None
    digests: str  # Of a label file: what we may have left there, between spaces.
    run: int


class Journal:
    """An output folder's database. It locks the folder until it is closed or its process dies."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / JOURNAL
        self._is_new_folder = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        try:
            self._db = sqlite3.connect(self._file, timeout=0.2, isolation_level=None)
        except sqlite3.Error as error:
            raise self._explained(error) from error
        try:
            self._open()
        except BaseException as error:
            self._db.close()
            if isinstance(error, sqlite3.Error):
                raise self._explained(error) from error
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, sqlite3.Error):
            self._db.close()
            raise self._explained(error) from error
        is_empty = not self._db.execute("SELECT 1 FROM files UNION ALL SELECT 1 FROM records").fetchone()
        self._db.close()
        if is_empty and self._is_new_folder:  # A refused run leaves nothing behind.
            with suppress(OSError):
                self._file.unlink()
                self.folder.rmdir()

    def _open(self) -> None:
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # WAL then needs no shared memory, so NFS will do.
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise ValueError(f"{self.folder} was written by a newer yoloe-cache. Upgrade, or choose another.")
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; BEGIN EXCLUSIVE; COMMIT")
        if version < FORMAT_VERSION:
            db.executescript(f"BEGIN; {'' if version else _SCHEMA} {_VERSION_2}")
            if not version:
                self._import_former_record()
            db.execute("COMMIT")
        self.run: int = db.execute("SELECT coalesce(max(run), 0) + 1 FROM files").fetchone()[0]

    def _explained(self, error: sqlite3.Error) -> ValueError:
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            return ValueError(f"Another run is writing to {self.folder}. Wait, or choose another folder.")
        return ValueError(f"The journal {self._file} can't be used: {error}.")

    def _import_former_record(self) -> None:
        ids: dict[str, int] = {}
        with suppress(FileNotFoundError):
            for name, path in read_former_record(self.folder):
                if path and path not in ids:
                    ids[path] = self.add(path).id
                self.put_file(File(name, ids.get(path or ""), None, "", 0))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._db.in_transaction:
            yield
            return
        self._db.execute("BEGIN")
        with self._db:
            yield

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Take back all that the block writes."""
        self._db.execute("BEGIN")
        try:
            yield
        finally:
            self._db.rollback()

    def setups(self) -> dict[str, Setup]:
        return {
            key: Setup(dict(json.loads(names)), bool(has_masks), json.loads(provenance))
            for key, names, has_masks, provenance in self._db.execute("SELECT * FROM settings")
        }

    def put_setup(self, key: str, setup: Setup) -> None:
        fields = json.dumps(list(setup.names.items())), setup.has_masks, json.dumps(setup.provenance)
        self._db.execute("REPLACE INTO settings VALUES (?, ?, ?, ?)", (key, *fields))

    def entries(self) -> list[SourceEntry]:
        return [
            SourceEntry(id_, **json.loads(facts)) for id_, facts in self._db.execute("SELECT * FROM sources")
        ]

    def add(self, path: str, name: str = "", stem: str = "") -> SourceEntry:
        facts = {"path": path, "name": name, "stem": stem}
        row = self._db.execute("INSERT INTO sources (facts) VALUES (?)", (json.dumps(facts),))
        return SourceEntry(row.lastrowid or 0, path, name, stem)

    def put(self, entry: SourceEntry) -> None:
        facts = {name: getattr(entry, name) for name in SourceEntry.__slots__ if name != "id"}
        self._db.execute("UPDATE sources SET facts = ? WHERE id = ?", (json.dumps(facts), entry.id))

    def forget(self, entry: SourceEntry) -> None:
        self.clear_records(entry)
        self._db.execute("DELETE FROM sources WHERE id = ?", (entry.id,))

    def clear_records(self, entry: SourceEntry) -> None:
        self._db.execute("DELETE FROM records WHERE source = ?", (entry.id,))

    def add_record(self, entry: SourceEntry, record: Record) -> None:
        rows = [one[:6] for one in record.detections]
        text = json.dumps([*record[1:5], rows, record.is_truncated], separators=(",", ":"))
        self._db.execute("INSERT INTO records VALUES (?, ?)", (entry.id, text))

    def records(self, entry: SourceEntry, source: Source) -> Iterator[Record]:
        query = "SELECT record FROM records WHERE source = ? ORDER BY rowid"
        for (text,) in self._db.execute(query, (entry.id,)):
            number, seconds, width, height, rows, is_truncated = json.loads(text)
            detections = [Detection(*row) for row in rows]
            yield Record(
                source, number, seconds, width, height, detections, is_truncated, digest=entry.digest or ""
            )

    def corrections(self) -> Iterator[tuple[int, int | None, Correction]]:
        """Yield each correction with its source's id and its frame."""
        for source, frame, text in self._db.execute("SELECT * FROM corrections"):
            yield source, None if frame < 0 else frame, Correction.from_json(json.loads(text))

    def put_correction(self, entry: SourceEntry, frame: int | None, correction: Correction | None) -> None:
        key = entry.id, -1 if frame is None else frame
        if correction:
            self._db.execute("REPLACE INTO corrections VALUES (?, ?, ?)", (*key, json.dumps(correction)))
        else:
            self._db.execute("DELETE FROM corrections WHERE source = ? AND frame = ?", key)

    def decisions(self) -> list[tuple[int, int | None, str, int]]:
        """List the source's id, the frame, the digest and the time of each decision that was taken in."""
        self._db.execute(_DECISIONS)
        return self._db.execute("SELECT * FROM decisions").fetchall()

    def add_decision(self, entry: SourceEntry, frame: int | None, digest: str, time: int) -> None:
        self._db.execute("INSERT INTO decisions VALUES (?, ?, ?, ?)", (entry.id, frame, digest, time))

    def clear_corrections(self, entry: SourceEntry) -> None:
        self._db.execute("DELETE FROM corrections WHERE source = ?", (entry.id,))

    def file(self, name: str) -> File | None:
        return next(self._files("name = ?", os.fsencode(name)), None)

    def files_of(self, entry: SourceEntry | None) -> Iterator[File]:
        return self._files("source IS ?", entry and entry.id)

    def _files(self, condition: str, value: object) -> Iterator[File]:
        rows = self._db.execute(f"SELECT * FROM files WHERE {condition}", (value,))
        return (File(os.fsdecode(name), *rest) for name, *rest in rows)

    def put_file(self, file: File) -> None:
        self._db.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", (os.fsencode(file.name), *file[1:]))

    def forget_file(self, name: str) -> None:
        self._db.execute("DELETE FROM files WHERE name = ?", (os.fsencode(name),))

    def wholes(self) -> dict[str, Whole]:
        """Return every format that a run has finished here."""
        return {name: Whole(*rest) for name, *rest in self._db.execute("SELECT * FROM wholes")}

    def put_whole(self, format_name: str, whole: Whole) -> None:
        self._db.execute("REPLACE INTO wholes VALUES (?, ?, ?, ?)", (format_name, *whole))

    def outdate(self, entry: SourceEntry) -> None:
        """Note that a source's name or labels have changed, so that every format must be written again."""
        entry.formats, entry.outdated = {}, sorted({*self.wholes(), *entry.formats, *entry.outdated})
        self.put(entry)
