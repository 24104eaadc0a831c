"""Finds a stored question that means the same: the index proposes, and the judge and the user refuse."""

import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Self

from cache_core import BytesCodec, Cache, Namespace, make_key
from cache_core.budget import MB
from text_cache.responses.request import KeyedRequest, Unmatchable
from text_cache.responses.semantic import english, guards, wording
from text_cache.responses.semantic.guards import Comparison
from text_cache.responses.semantic.index import QuestionIndex
from text_cache.responses.semantic.models import NLI_MODEL, Agreement, Embedder, EntailmentModel
from text_cache.responses.semantic.spelling import Speller
from text_cache.responses.store import Question, ResponseEntry

logger = logging.getLogger(__name__)

REPORTS = Namespace("reports", default_hot_bytes=4 * MB, default_disk_bytes=16 * MB)
MAX_CHARACTERS = 10_000
MAX_SLOW_REFUSALS = 3  # A miss waits for each run of the NLI model.

MODELS_REFUSALS = ("contradiction", "no entailment")
MIN_SHARE_OF_ENGLISH_WORDS = 0.6
MAX_CONTRADICTION = 0.1
MIN_ENTAILMENT, MIN_ENTAILMENT_OF_EQUAL_WORDS = 0.8, 0.3
MAX_CONTRADICTION_OF_WORDS = 0.9
MIN_SCORE_OF_A_SYNONYM = 0.85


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

    def question(self, request: KeyedRequest) -> Question:
        """Embed the request's last user text, or raise `Unmatchable` if only an exact hit is safe."""
        scope, text = request.split()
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
        for score, fixed, key, entry, text in sorted(scored, reverse=True):
            if score < self._threshold or slow_refusals == MAX_SLOW_REFUSALS:
                return
            refusal = self._judge.refusal(*fixed, score) or self._user_refusal(asked.text, text, fixed)
            slow_refusals += refusal in MODELS_REFUSALS
            yield key, entry, score, refusal

    def report(self, asked: str, matched: str) -> None:
        pair_keys = _pair_keys((asked, matched), self._judge.without_typos(asked, matched))
        self._reports.put_many(dict.fromkeys(pair_keys, b"\1"))

    def _scored(self, asked: Question, stored: Question) -> tuple[float, tuple[str, str]]:
        """Return the similarity and the texts with typos corrected, since a typo can move a vector far."""
        texts = self._judge.without_typos(asked.text, stored.text)
        asked_vector, stored_vector = (
            question.vector if text == question.text else self._embedder.embed(wording.read(text).text)
            for question, text in zip((asked, stored), texts, strict=True)
        )
        return min(float(asked_vector @ stored_vector), 1.0), texts

    def _user_refusal(self, asked: str, matched: str, fixed: tuple[str, str]) -> str | None:
        if self._reports.peek_many(_pair_keys((asked, matched), fixed))[0]:
            return "reported"
        try:
            return "verifier" if self._verifier and not self._verifier(asked, matched) else None
        except Exception:  # A miss is always right.
            logger.warning("The verifier failed, so a match is refused.", exc_info=True)
            return "verifier"


def _pair_keys(texts: tuple[str, str], fixed: tuple[str, str]) -> list[str]:
    """Key a report by its texts, which outlast a change of rules, and by their words, for rewordings."""

    def words_key(read: wording.Wording) -> str:
        return make_key(read.verbatim, *(word.key.casefold() for word in read.words if not word.is_stop_word))

    return [make_key(*sorted(pair)) for pair in (texts, [words_key(wording.read(text)) for text in fixed])]


class Judge:
    """Decides whether one question's answer may serve another, by the guards and then the NLI model."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._model: EntailmentModel | None = None
        try:
            self._model = EntailmentModel(NLI_MODEL)
        except Exception as error:  # A download, a damaged file and a missing tokenizer each raise their own.
            warnings.warn(
                f"Can't load {NLI_MODEL}, so questions are matched by rules alone, which know no synonyms: "
                f"{str(error).partition(chr(10))[0]}",
                stacklevel=4,
            )

    def without_typos(self, asked: str, matched: str) -> tuple[str, str]:
        asked_wording, stored_wording = wording.read(asked), wording.read(matched)
        if asked_wording.verbatim or stored_wording.verbatim:
            return asked, matched
        return Speller(self._embedder.knows, self._is_word).corrected(
            asked, matched, self._is_english(asked_wording, stored_wording)
        )

    def refusal(self, asked: str, matched: str, score: float) -> str | None:
        pair = Comparison(wording.read(asked), wording.read(matched))
        if reason := guards.refusal(pair, self._is_english(pair.asked, pair.stored)):
            return reason
        is_arithmetic = all(
            word.is_stop_word or word.role is wording.Role.FIGURE
            for word in pair.asked.words + pair.stored.words
        )
        if pair.has_same_words or is_arithmetic:
            return None
        agreement = self._agreement(pair.asked.request, pair.stored.request)
        negations = {wording.keys(side.compared).count("not") for side in (pair.asked, pair.stored)}
        has_other_words = bool(pair.unmatched) or len(negations) > 1
        if not agreement:
            return "other words" if has_other_words else None
        if agreement.contradiction > MAX_CONTRADICTION:
            return "contradiction"
        if not has_other_words and "how" in wording.keys(pair.asked.compared):
            return None  # The model wants "my" on both sides, but a way to do a thing is anybody's.
        min_entailment = MIN_ENTAILMENT if has_other_words else MIN_ENTAILMENT_OF_EQUAL_WORDS
        if agreement.entailment < min_entailment or self._is_substitution(pair, score):
            return "no entailment"
        return None

    def _is_substitution(self, pair: Comparison, score: float) -> bool:
        """The model is most easily fooled by one word in another's place, so it sees those two alone too."""
        words = [word.text for word in pair.unmatched if word.text not in english.RELATIONS]
        if pair.is_reworded or not len(pair.only_asked) == len(pair.only_stored) == len(words) - 1 == 1:
            return False
        alone = self._agreement(*words) if score >= MIN_SCORE_OF_A_SYNONYM else None
        return not alone or alone.contradiction > MAX_CONTRADICTION_OF_WORDS

    def _agreement(self, asked: str, stored: str) -> Agreement | None:
        return self._model.agreement(asked, stored) if self._model else None

    def _is_word(self, word: str) -> bool:
        return self._embedder.knows(word) or bool(self._model and self._model.knows(word))

    def _is_english(self, asked: wording.Wording, stored: wording.Wording) -> bool:
        words = [
            w.text for w in asked.words + stored.words if w.is_stop_word or w.role is not wording.Role.EXACT
        ]
        known = sum(map(self._embedder.knows, words))
        return known >= len(words) * (1 if english.COMMON.isdisjoint(words) else MIN_SHARE_OF_ENGLISH_WORDS)
