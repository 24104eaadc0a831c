"""Decides whether one question's answer may serve another, by the guards and then the NLI model."""

import warnings

from text_cache.responses.semantic import english, guards, wording
from text_cache.responses.semantic.comparison import Comparison
from text_cache.responses.semantic.embedder import Embedder
from text_cache.responses.semantic.entailment import NLI_MODEL, Agreement, EntailmentModel
from text_cache.responses.semantic.spelling import Speller

MODELS_REFUSALS = ("contradiction", "no entailment")
MIN_SHARE_OF_ENGLISH_WORDS = 0.6
MAX_CONTRADICTION = 0.1
MIN_ENTAILMENT, MIN_ENTAILMENT_OF_EQUAL_WORDS = 0.8, 0.3
MAX_CONTRADICTION_OF_WORDS = 0.9
MIN_SCORE_OF_A_SYNONYM = 0.85


class Judge:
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
        one, other = wording.read(asked), wording.read(matched)
        if one.verbatim or other.verbatim:
            return asked, matched
        return Speller(self._embedder.knows, self._is_word).agreed(
            asked, matched, self._is_english(one, other)
        )

    def refusal(self, asked: str, matched: str, score: float) -> str | None:
        pair = Comparison(wording.read(asked), wording.read(matched))
        if reason := guards.refusal(pair, self._is_english(pair.one, pair.other)):
            return reason
        is_arithmetic = all(
            word.is_small or word.role is wording.Role.FIGURE for word in pair.first + pair.second
        )
        if pair.has_same_words or is_arithmetic:
            return None
        agreement = self._agreement(pair.one.request, pair.other.request)
        negations = {wording.keys(words).count("not") for words in (pair.first, pair.second)}
        has_other_words = bool(pair.left_over) or len(negations) > 1
        if not agreement:
            return "other words" if has_other_words else None
        if agreement.contradiction > MAX_CONTRADICTION:
            return "contradiction"
        if not has_other_words and "how" in wording.keys(pair.first):
            return None  # The model wants "my" on both sides, but a way to do a thing is anybody's.
        min_entailment = MIN_ENTAILMENT if has_other_words else MIN_ENTAILMENT_OF_EQUAL_WORDS
        if agreement.entailment < min_entailment or self._is_substitution(pair, score):
            return "no entailment"
        return None

    def _is_substitution(self, pair: Comparison, score: float) -> bool:
        """The model is most easily fooled by one word in another's place, so it sees those two alone too."""
        words = [word.text for word in pair.left_over if word.text not in english.RELATIONS]
        if pair.is_reworded or not len(pair.only_first) == len(pair.only_second) == len(words) - 1 == 1:
            return False
        alone = self._agreement(*words) if score >= MIN_SCORE_OF_A_SYNONYM else None
        return not alone or alone.contradiction > MAX_CONTRADICTION_OF_WORDS

    def _agreement(self, one: str, other: str) -> Agreement | None:
        return self._model.agreement(one, other) if self._model else None

    def _is_word(self, word: str) -> bool:
        return self._embedder.knows(word) or bool(self._model and self._model.knows(word))

    def _is_english(self, one: wording.Wording, other: wording.Wording) -> bool:
        words = [w.text for w in one.words + other.words if w.is_small or w.role is not wording.Role.EXACT]
        known = sum(map(self._embedder.knows, words))
        return known >= len(words) * (1 if english.COMMON.isdisjoint(words) else MIN_SHARE_OF_ENGLISH_WORDS)
