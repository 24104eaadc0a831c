"""One write transaction on a cache folder's index. It is kept short, because all other writers wait."""

import sqlite3
import time

from cache_core.budget import MAX_BYTES
from cache_core.keys import Namespace
from cache_core.stores import accounts

SLICE_SECONDS = 0.25
ROWS_AT_ONCE = 500


class Edit:
    """A deletion that runs out of time sets `is_unfinished`, and the caller repeats it in another edit."""

    def __init__(self, db: sqlite3.Connection) -> None:
        accounts.start(db)
        self.db = db
        self.obsolete_files: list[str | None] = []  # To unlink once the transaction has committed.
        self.is_unfinished = False
        self._deadline = time.monotonic() + SLICE_SECONDS

    def remove(self, condition: str, *parameters: object, limit: int | None = None) -> int:
        query = f"SELECT serial, file FROM entries WHERE {condition} LIMIT {ROWS_AT_ONCE}"
        removed = 0
        while True:
            rows = self.db.execute(query, parameters).fetchall()
            removed += self._delete(rows)
            if len(rows) < ROWS_AT_ONCE or (limit and removed >= limit) or self._is_out_of_time():
                return removed

    def expire(self, limit: int | None = None) -> int:
        return self.remove("expires <= ?", time.time(), limit=limit)

    def budget_of(self, kind: str) -> int | None:
        row = self.db.execute("SELECT budget FROM kinds WHERE kind = ?", (kind,)).fetchone()
        return int(row[0]) if row else None

    def register(self, namespace: Namespace, budget: int | None) -> int:
        """Make sure that the kind has a budget, and return it."""
        kind, default = namespace.kind, int(min(namespace.default_disk_bytes, MAX_BYTES))
        self.db.execute("INSERT OR IGNORE INTO kinds (kind, budget) VALUES (?, ?)", (kind, default))
        if budget is not None:
            self.db.execute("UPDATE kinds SET budget = ? WHERE kind = ?", (budget, kind))
        return self.budget_of(kind) or 0

    def evict(self, kind: str, max_bytes: int | None = None) -> int:
        totals = "SELECT entries, bytes - min(budget, coalesce(?, budget)) FROM kinds WHERE kind = ?"
        oldest = f"SELECT serial, file, size FROM entries WHERE kind = ? ORDER BY used LIMIT {ROWS_AT_ONCE}"
        removed = 0
        while row := self.db.execute(totals, (max_bytes, kind)).fetchone():
            overhead = accounts.overhead(self.db, kind)
            entries, excess = row[0], row[1] + overhead
            if excess <= 0 or (removed and self._is_out_of_time()):
                break
            victims, rows = [], self.db.execute(oldest, (kind,))
            while excess > 0 and (row := rows.fetchone()):
                victims.append(row[:2])
                excess -= row[2] + overhead / max(entries, 1)
            rows.close()
            if not victims:  # The total is damaged, and would evict every later entry too.
                accounts.recount(self.db, kind)
                break
            removed += self._delete(victims)
        return removed

    def _delete(self, rows: list[tuple[int, str | None]]) -> int:
        if rows:
            serials = [serial for serial, _ in rows]
            query = f"DELETE FROM entries WHERE serial IN ({', '.join('?' * len(rows))})"
            if self.db.execute(query, serials).rowcount != len(rows):  # They would be found again forever.
                raise sqlite3.IntegrityError("an index lists rows that don't exist")
            self.obsolete_files += [file for _, file in rows if file]
        return len(rows)

    def _is_out_of_time(self) -> bool:
        self.is_unfinished = time.monotonic() > self._deadline
        return self.is_unfinished
