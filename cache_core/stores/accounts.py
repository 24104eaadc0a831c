"""What each kind takes of a cache folder's disk.

SQLite knows only the size of the whole index. Each kind is charged its share of that, by the bytes of its
rows, and its own files. Triggers keep the sums, so a release that knows nothing of them keeps them too.
"""

import sqlite3

# An empty index has 200 KB, which would leave nothing of a small budget.
UNCHARGED_BYTES = 320 * 1024
ROW_BYTES = 64  # Its numbers and headers, in the table and in the table's indexes.
BLOCK_BYTES = 4096


def _in_index(row: str) -> str:
    names = f"length(CAST({row}.namespace AS BLOB)) + length(CAST({row}.key AS BLOB)) + length({row}.kind)"
    return f"({ROW_BYTES} + 2 * ({names}) + ({row}.file IS NULL) * {row}.size)"


def _in_files(row: str) -> str:
    return f"(({row}.file IS NOT NULL) * ({row}.size + {BLOCK_BYTES - 1}) / {BLOCK_BYTES} * {BLOCK_BYTES})"


def _trigger(event: str, row: str, sign: str) -> str:
    return f"""CREATE TRIGGER footprint_{event} AFTER {event} ON entries BEGIN
        INSERT INTO footprints VALUES ({row}.kind, {sign}{_in_index(row)}, {sign}{_in_files(row)})
        ON CONFLICT (kind) DO UPDATE
        SET in_index = in_index + excluded.in_index, in_files = in_files + excluded.in_files;
    END"""


_SUMS = f"coalesce(sum({_in_index('entries')}), 0), coalesce(sum({_in_files('entries')}), 0)"
_TOTALS = f"SELECT count(*), coalesce(sum(size), 0), {_SUMS} FROM entries WHERE kind = ?"
_RECORDED = (
    "SELECT entries, bytes, coalesce(in_index, 0), coalesce(in_files, 0) "
    "FROM kinds LEFT JOIN footprints USING (kind) WHERE kind = ?"
)
_ADDITIONS = (
    "CREATE TABLE footprints (kind TEXT PRIMARY KEY, in_index INTEGER, in_files INTEGER) WITHOUT ROWID",
    f"INSERT INTO footprints SELECT kind, {_SUMS} FROM entries GROUP BY kind",
    _trigger("insert", "new", "+"),
    _trigger("delete", "old", "-"),
)


def start(db: sqlite3.Connection) -> None:
    """Add the sums to an index that lacks them."""
    if not _are_kept(db):
        for statement in _ADDITIONS:
            db.execute(statement)


def overhead(db: sqlite3.Connection, kind: str) -> int:
    """Return the bytes that a kind is charged beyond those of its values."""
    if not _are_kept(db) or not (recorded := db.execute(_RECORDED, (kind,)).fetchone()):
        return 0
    _, values, in_index, in_files = recorded
    pages, free_pages, page_bytes = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    (of_all_kinds,) = db.execute("SELECT total(in_index) FROM footprints").fetchone()
    share = (pages - free_pages) * page_bytes * min(in_index / max(of_all_kinds, 1), 1)
    return max(int(share + in_files - values) - UNCHARGED_BYTES, 0)


def are_right(db: sqlite3.Connection, kind: str) -> bool:
    if not _are_kept(db):
        return False
    return db.execute(_RECORDED, (kind,)).fetchone() in (None, db.execute(_TOTALS, (kind,)).fetchone())


def recount(db: sqlite3.Connection, kind: str) -> None:
    entries, size, in_index, in_files = db.execute(_TOTALS, (kind,)).fetchone()
    db.execute("UPDATE kinds SET entries = ?, bytes = ? WHERE kind = ?", (entries, size, kind))
    db.execute("INSERT OR REPLACE INTO footprints VALUES (?, ?, ?)", (kind, in_index, in_files))


def _are_kept(db: sqlite3.Connection) -> bool:
    return db.execute("SELECT 1 FROM sqlite_master WHERE name = 'footprints'").fetchone() is not None
