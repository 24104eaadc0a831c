"""Finds a stored question that means the same: the index proposes, and the judge and the user refuse."""

import logging
from collections.abc import Callable, Iterator
from typing import Self

from cache_core import BytesCodec, Cache, Namespace, make_key
from cache_core.budget import MB
from text_cache.responses.entries import Question, ResponseEntry
from text_cache.responses.requests import KeyedRequest, Unmatchable
from text_cache.responses.semantic import wording
from text_cache.responses.semantic.embedder import Embedder
from text_cache.responses.semantic.index import QuestionIndex
from text_cache.responses.semantic.judge import MODELS_REFUSALS, Judge

logger = logging.getLogger(__name__)

REPORTS = Namespace("reports", default_hot_bytes=4 * MB, default_disk_bytes=16 * MB)
MAX_CHARACTERS = 10_000
MAX_SLOW_REFUSALS = 3  # A miss waits for each run of the NLI model.


class Matcher:
    def __init__(
        self,
        cache: Cache[ResponseEntry],
        location: str,
        model: str,
        threshold: float,
        verifier: Callable[[str, str], bool] | None,
    ) -> None:
        self._threshold, self._verifier = threshold, verifier
        self._embedder = Embedder(model)
        self._judge = Judge(self._embedder)
        self._index = QuestionIndex(cache, location, self._embedder.dimensions)
        self._reports = Cache(REPORTS, BytesCodec(), location)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # As its cache is. Without a store, only this index knows the cache's questions.

    def question(self, identity: KeyedRequest) -> Question:
        """Embed the request's last user text, or raise `Unmatchable` if only an exact hit is safe."""
        scope, text = identity.split()
        if len(text) > MAX_CHARACTERS:
            raise Unmatchable("too long")
        if reason := self._embedder.why_unreadable(wording.without_courtesies(text)):
            raise Unmatchable(reason)
        vector = self._embedder.embed(wording.read(text).text)
        return Question(make_key(scope, self._embedder.fingerprint), text, vector)

    def add(self, key: str, question: Question) -> None:
        self._index.add(key, question)

    def candidates(self, asked: Question) -> Iterator[tuple[str, ResponseEntry, float, str | None]]:
        """Yield the key, entry, score and any refusal of each entry over the threshold, best first."""
        scored = [
            (*self._scored(asked, entry.question), key, entry, entry.question.text)
            for key, entry in self._index.nearest(asked).items()
            if entry.question and entry.question.scope == asked.scope
        ]
        slow_refusals = 0
        for score, mended, key, entry, text in sorted(scored, reverse=True):
            if score < self._threshold or slow_refusals == MAX_SLOW_REFUSALS:
                return
            refusal = self._judge.refusal(*mended, score) or self._objection(asked.text, text, mended)
            slow_refusals += refusal in MODELS_REFUSALS
            yield key, entry, score, refusal

    def report(self, asked: str, matched: str) -> None:
        pair_keys = _pair_keys((asked, matched), self._judge.without_typos(asked, matched))
        self._reports.put_many(dict.fromkeys(pair_keys, b"\1"))

    def _scored(self, asked: Question, stored: Question) -> tuple[float, tuple[str, str]]:
        """Return the similarity and the texts with typos mended, since a typo can move a vector far."""
        texts = self._judge.without_typos(asked.text, stored.text)
        one, other = (
            question.vector if text == question.text else self._embedder.embed(wording.read(text).text)
            for question, text in zip((asked, stored), texts, strict=True)
        )
        return min(float(one @ other), 1.0), texts

    def _objection(self, asked: str, matched: str, mended: tuple[str, str]) -> str | None:
        if self._reports.peek_many(_pair_keys((asked, matched), mended))[0]:
            return "reported"
        try:
            return "verifier" if self._verifier and not self._verifier(asked, matched) else None
        except Exception:  # A miss is always right.
            logger.warning("The verifier failed, so a match is refused.", exc_info=True)
            return "verifier"


def _pair_keys(texts: tuple[str, str], mended: tuple[str, str]) -> list[str]:
    """Key a report by its texts, which outlast a change of rules, and by their words, for rewordings."""

    def essence(read: wording.Wording) -> str:
        return make_key(read.verbatim, *(word.key.casefold() for word in read.words if not word.is_small))

    return [make_key(*sorted(pair)) for pair in (texts, [essence(wording.read(text)) for text in mended])]
