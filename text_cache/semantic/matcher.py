"""The semantic fallback: candidates from the index, and then the guards, the reports and the verifier."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Self

from cache_core import BytesCodec, Cache, Namespace, make_key
from cache_core.budget import MB
from cache_core.forks import ForkAware
from text_cache.responses.entries import Entry, Question
from text_cache.responses.requests import KeyedRequest, Unmatchable
from text_cache.semantic import guards, wording
from text_cache.semantic.embedder import Embedder
from text_cache.semantic.index import SignIndex

logger = logging.getLogger(__name__)

REPORTS = Namespace("reports", default_hot_bytes=4 * MB, default_disk_bytes=16 * MB)
ENTRIES_AT_ONCE = 500


class Matcher(ForkAware):
    def __init__(
        self,
        cache: Cache[Entry],
        location: str,
        model: str,
        threshold: float,
        verifier: Callable[[str, str], bool] | None,
    ) -> None:
        self._cache, self._threshold, self._verifier = cache, threshold, verifier
        self._embedder = Embedder(model)
        self._reports = Cache(REPORTS, BytesCodec(), location)
        self._reset()
        self.watch_forks()

    def __getstate__(self) -> dict[str, Any]:
        """Without the index, which is built again from the store."""
        kept = ("_cache", "_threshold", "_verifier", "_embedder", "_reports")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()
        self.watch_forks()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # As its cache is. Without a store, only this index knows the cache's questions.

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._indexes: defaultdict[str, SignIndex] = defaultdict(SignIndex)
        self._cursor: str | None = None
        self._additions_until_sweep = ENTRIES_AT_ONCE

    def after_fork(self, in_child: bool) -> None:
        if in_child and not self._lock.acquire(blocking=False):  # A vanished thread was changing the index.
            self._reset()
        elif in_child:
            self._lock.release()

    def question(self, identity: KeyedRequest) -> Question:
        """Raises `Unmatchable`."""
        scope, text = identity.split()
        if reason := self._embedder.why_unreadable(text):
            raise Unmatchable(reason)
        vector = self._embedder.embed(wording.read(text).text)
        return Question(make_key(scope, self._embedder.fingerprint), text, vector)

    def add(self, key: str, question: Question) -> None:
        with self._lock:
            self._indexes[question.scope].add(key, question.vector)
            self._additions_until_sweep -= 1

    def candidates(self, asked: Question) -> Iterator[tuple[str, Entry, float, str | None]]:
        """Key, entry, score and any reason to refuse, for each entry over the threshold, best first."""
        scored = [
            (min(float(entry.question.vector @ asked.vector), 1.0), key, entry, entry.question.text)
            for key, entry in self._nearest(asked).items()
            if entry.question and entry.question.scope == asked.scope
        ]
        for score, key, entry, text in sorted(scored, reverse=True):
            if score >= self._threshold:
                yield key, entry, score, self._refusal(asked.text, text, score)

    def report(self, asked: str, matched: str) -> None:
        self._reports.put_many(dict.fromkeys(_pair_keys(asked, matched), b"\1"))

    def _nearest(self, asked: Question) -> dict[str, Entry]:
        with self._lock:
            self._catch_up()
            index = self._indexes.get(asked.scope)
            keys = index.nearest(asked.vector, self._threshold) if index else []
        entries = self._cache.peek_many(keys)[0]
        if len(entries) < len(keys) / 2:  # Entries that are gone may be crowding out live ones.
            with self._lock:
                self._additions_until_sweep -= ENTRIES_AT_ONCE
        return entries

    def _catch_up(self) -> None:
        keys, self._cursor = self._cache.added(self._cursor)
        for start in range(0, len(keys), ENTRIES_AT_ONCE):
            for key, entry in self._cache.peek_many(keys[start : start + ENTRIES_AT_ONCE])[0].items():
                if entry.question:
                    self.add(key, entry.question)
        if self._additions_until_sweep <= 0:
            errors, live = self._cache.stats.errors, set(self._cache.keys())
            if self._cache.stats.errors == errors:  # A failing store lists nothing.
                for index in self._indexes.values():
                    index.keep(live.__contains__)
                self._indexes = defaultdict(
                    SignIndex, {s: index for s, index in self._indexes.items() if index}
                )
            self._additions_until_sweep = max(len(live), ENTRIES_AT_ONCE)

    def _refusal(self, asked: str, matched: str, score: float) -> str | None:
        if reason := guards.refusal(wording.read(asked), wording.read(matched), score):
            return reason
        if self._reports.peek_many(_pair_keys(asked, matched))[0]:
            return "reported"
        try:
            return "verifier" if self._verifier and not self._verifier(asked, matched) else None
        except Exception:  # A miss is always right.
            logger.warning("The verifier failed, so a match is refused.", exc_info=True)
            return "verifier"


def _pair_keys(*questions: str) -> list[str]:
    """One of the texts outlasts a change of the guards, and one of their words a slight rewording."""

    def essence(read: wording.Wording) -> str:
        words = (word.key.casefold() for word in read.words if word.role is not wording.Role.OPTIONAL)
        return make_key(read.verbatim, *words)

    return [make_key(*sorted(texts)) for texts in (questions, [essence(wording.read(q)) for q in questions])]
