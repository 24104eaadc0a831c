"""Finding the best frames of many segments, with a segment for each core."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.runtimes.threads import thread_count
from yoloe_cache.search.scan import Query
from yoloe_cache.search.segments import DamagedSegmentError, ReadBuffer, Segment
from yoloe_cache.search.tables import Table

_FRAME = np.dtype([("score", np.float32), ("segment", np.uint32), ("place", np.uint32)])


class Leaders:
    """Scans the segments for the best `depth` frames and any that tie with them, or for all that match."""

    def __init__(self, query: Query, segments: Sequence[Segment], depth: int | None) -> None:
        self.damage: dict[int, str] = {}  # The cause, by the segment's number.
        self.unconverted: set[int] = set()  # The segments in an earlier layout.
        self._query, self._depth = query, depth
        self._waiting, self._lock = deque(enumerate(segments)), threading.Lock()
        self._parts: dict[int, NDArray[np.void]] = {}
        self._best, self._least = np.empty(0, np.float32), 0.0
        self._failures: list[Exception] = []
        self._work_with(helpers=min(thread_count(), len(segments)) - 1)

    @property
    def has_all(self) -> bool:
        """Tell whether no frame that matches can have been left out."""
        return not self._least

    def frames(self) -> NDArray[np.void]:
        """Return each one's score, segment and place, best first and otherwise in the order of storing."""
        found = np.concatenate([np.empty(0, _FRAME), *(self._parts[n] for n in sorted(self._parts))])
        found = found[found["score"] >= self._least]
        return found[np.argsort(-found["score"], kind="stable")]

    def _work_with(self, helpers: int) -> None:
        """A pool of threads would refuse all work once the main thread has ended."""
        started = []
        try:
            with suppress(RuntimeError):  # From Python 3.12 so does a thread, and this one scans alone.
                for _ in range(helpers):
                    (thread := threading.Thread(target=self._work)).start()
                    started.append(thread)
            self._work()
        finally:
            self._waiting.clear()  # After Ctrl-C, the helpers only finish the segments that they have.
            for thread in started:
                thread.join()
        if self._failures:
            raise self._failures[0]

    def _work(self) -> None:
        buffer = ReadBuffer()
        while not self._failures:
            try:
                number, segment = self._waiting.popleft()
            except IndexError:
                return
            try:
                self._scan(number, segment.table(buffer))
            except DamagedSegmentError as error:
                self.damage[number] = str(error)
            except Exception as error:
                self._failures.append(error)

    def _scan(self, number: int, table: Table) -> None:
        if not table.is_in_blocks:
            self.unconverted.add(number)
        # The least score only rises, so a thread that sees it late merely does more work.
        scores = self._query.best_scores(table, self._least)
        if not len(places := scores.nonzero()[0]):
            return
        self._parts[number] = part = np.empty(len(places), _FRAME)
        part["score"], part["segment"], part["place"] = scores[places], number, places
        if self._depth:
            with self._lock:
                self._best = np.sort(np.append(self._best, part["score"]), kind="stable")[-self._depth :]
                if len(self._best) == self._depth:
                    self._least = float(self._best[0])
