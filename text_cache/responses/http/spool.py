"""The bytes of a live stream, for readers who each go at their own pace."""

import io
import tempfile
import weakref
from typing import IO

from cache_core.budget import MB
from cache_core.forks import ForkSafeLock

MAX_READ_BYTES = MB


class Cursor:
    position = 0


class Spool:
    """Keeps a stream from its start, up to a limit. Past that it keeps only what a reader has yet to get.

    A reader who falls behind by more than the limit is served from a temporary file. Making the others wait
    could deadlock, because one thread may hold several readers.
    """

    def __init__(self, max_bytes: int) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._start = 0  # The position in the stream of the first byte that is kept.
        self._kept: IO[bytes] = io.BytesIO()
        self._cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self._lock = ForkSafeLock()

    @property
    def is_over_limit(self) -> bool:
        return self.size > self._max_bytes

    def open(self) -> Cursor:
        """Return a cursor at the start, which is kept until the stream is over the limit."""
        with self._lock:
            self._cursors.add(cursor := Cursor())
        return cursor

    def release(self, cursor: Cursor) -> None:
        with self._lock:
            self._cursors.discard(cursor)

    def append(self, chunk: bytes) -> None:
        with self._lock:
            if self.size + len(chunk) > self._max_bytes:
                self._make_room(len(chunk))
            self._kept.seek(0, io.SEEK_END)
            self._kept.write(chunk)
            self.size += len(chunk)

    def read(self, cursor: Cursor) -> bytes:
        """Return the reader's next bytes, which are none if it has caught up."""
        with self._lock:
            if cursor not in self._cursors and cursor.position < self._start:
                raise ValueError("The stream was closed.")
            self._kept.seek(cursor.position - self._start)
            chunk = self._kept.read(MAX_READ_BYTES)
            cursor.position += len(chunk)
        return chunk

    def _make_room(self, needed: int) -> None:
        slowest = min((cursor.position for cursor in self._cursors), default=self.size)
        unread = self.size - slowest
        # Copying no more than is dropped keeps the time linear.
        if unread <= min(slowest - self._start, self._max_bytes):
            self._kept.seek(slowest - self._start)
            rest = self._kept.read()
            self._kept.close()
            self._kept, self._start = io.BytesIO(rest), slowest
        elif isinstance(self._kept, io.BytesIO) and self.size - self._start + needed > self._max_bytes:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            file.write(self._kept.getvalue())
            self._kept = file
