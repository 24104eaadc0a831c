"""Differences that an embedding and an NLI model both overlook: figures, names, grammar and word order."""

import re
from collections import Counter
from itertools import pairwise, product

from text_cache.responses.semantic import english, order
from text_cache.responses.semantic.comparison import Comparison
from text_cache.responses.semantic.spelling import shared_start
from text_cache.responses.semantic.wording import Role, Word, Wording, keys


def refusal(pair: Comparison, is_english: bool) -> str | None:
    """Return the reason why one question's answer may not serve the other, if there is one."""
    one, other = pair.one, pair.other
    if one.verbatim != other.verbatim:
        return "quoted text"
    if not one.verbatim and all(word.is_small for word in one.words):
        return "other words"  # Nothing is left to compare.
    if _figures_differ(pair):
        return "numbers"
    if _capitals_differ(one, other):
        return "names and terms"
    if pair.has_same_words:
        return None
    if _endings_differ(pair):
        return "word endings"
    if not is_english:  # Neither these rules nor the NLI model can tell which words matter.
        return "other words"
    if _lacks_a_term(pair.only_first, other) or _lacks_a_term(pair.only_second, one):
        return "names and terms"
    if _relations_differ(pair):
        return "opposites"
    if _small_words_differ(pair) or _kinds_differ(pair) or _voices_differ(one, other):
        return "grammar"
    return "word order" if order.differs(pair) else None


def _figures_differ(pair: Comparison) -> bool:
    ones, others = keys(pair.first, Role.FIGURE), keys(pair.second, Role.FIGURE)
    if pair.is_reworded and not (ones and others):
        return bool({*ones, *others} - {"1", "1st"})  # "One" and "first" are often mere words.
    return ones != others


def _capitals_differ(one: Wording, other: Wording) -> bool:
    """MB is not Mb, though either may be typed as mb."""
    ones, others = ({word.cased for word in wording.words} for wording in (one, other))
    return any(a.lower() == b.lower() != "" for a, b in product(ones - others, others - ones))


def _endings_differ(pair: Comparison) -> bool:
    """Say whether a word, in any language, has another ending that its neighbours don't explain."""
    ones, others = ({word.text for word in wording.words} for wording in (pair.one, pair.other))
    has_other_auxiliary = _auxiliaries(pair.one) != _auxiliaries(pair.other)
    for (before, word, after), (other_before, other, other_after) in product(
        _in_context(pair.one.words, ones - others), _in_context(pair.other.words, others - ones)
    ):
        if not (word.key == other.key or _share_a_root(word.text, other.text)):
            continue
        if (
            before == other_before
            and after == other_after
            and not (has_other_auxiliary and word.key == other.key)
        ):
            return True
        is_superlative = word.text.endswith("est") != other.text.endswith("est")
        if not pair.is_reworded and (is_superlative or (before == other_before and not has_other_auxiliary)):
            return True
    return False


def _auxiliaries(wording: Wording) -> set[str]:
    """Return the auxiliary verbs without their number, so that "are" doesn't explain a plural."""
    return {word.key.replace("does", "do") for word in wording.words if word.text in english.AUXILIARIES}


def _in_context(words: list[Word], wanted: set[str]) -> list[tuple[str, Word, str]]:
    texts = ["", *(word.text for word in words), ""]
    return [
        (texts[place], word, texts[place + 2])
        for place, word in enumerate(words)
        if word.text in wanted and not word.is_small and word.text not in english.RELATIONS
    ]


def _share_a_root(one: str, other: str) -> bool:
    return shared_start(one, other) >= max(3, min(len(one), len(other)) - 2)


def _lacks_a_term(words: list[Word], other: Wording) -> bool:
    """Say whether the other question lacks a name or a term, taking "Africa" for "African"."""
    texts = {word.text for word in other.words}
    return any(
        word.role is Role.EXACT
        and not (len(word.text) > 4 and {word.text + "n", word.text.removesuffix("n")} & texts)
        for word in words
    )


def _relations_differ(pair: Comparison) -> bool:
    ones, others = ({word.text for word in only} for only in (pair.only_first, pair.only_second))
    if ones & english.LIMITS and others & english.LIMITS:
        return True
    if pair.is_reworded:
        return False
    return bool((ones | others) & english.LIMITS or (ones & english.RELATIONS and others & english.RELATIONS))


def _small_words_differ(pair: Comparison) -> bool:
    """Say whether a small word has given its place to another of its kind."""
    ones, others = (Counter(w.key for w in wording.words if w.is_small) for wording in (pair.one, pair.other))
    for (before, word, after), (other_before, other, other_after) in product(
        _places(pair.one.words, ones - others), _places(pair.other.words, others - ones)
    ):
        groups = [*english.OPTIONAL_GROUPS, {"from", "to"}]
        if before == other_before and not pair.is_reworded:  # Another verb may take another preposition.
            groups += [english.PREPOSITIONS, {"is", "has"}]
        is_exchanged = any({word.key, other.key} <= group for group in groups)
        if after == other_after and (is_exchanged or {word.text, other.text} in ({"my", "a"}, {"my", "an"})):
            return True
    return False


def _places(words: list[Word], wanted: Counter[str]) -> list[tuple[str, Word, str]]:
    """Return each wanted small word, with the word before it and the next that isn't small."""
    return [
        (
            words[place - 1].key if place else "",
            word,
            next((w.key for w in words[place:] if not w.is_small), ""),
        )
        for place, word in enumerate(words)
        if word.is_small and word.key in wanted
    ]


def _kinds_differ(pair: Comparison) -> bool:
    """Say whether only one asks for a yes or no, or has a tense or a modal verb."""
    if _is_yes_or_no(pair.one) != _is_yes_or_no(pair.other):
        return True
    if pair.left_over or pair.is_reworded:  # Other words may say as much.
        return False
    return _is_past(pair.one.words) != _is_past(pair.other.words) or _modals(pair.one) != _modals(pair.other)


def _modals(wording: Wording) -> set[str]:
    """Return the modal verbs, except in "where can I" and "why won't it", where they add nothing."""
    return {
        word.key
        for word, after in pairwise(wording.words)
        if word.key in english.MODALS and (after.key not in ("i", "you", "not") or _is_yes_or_no(wording))
    }


def _is_yes_or_no(wording: Wording) -> bool:
    verb = "|".join(english.AUXILIARIES - {"be", "been", "being"})
    is_inverted = re.search(
        rf"(?:^|[.?!] )(?:{verb}) |\b(?:{verb}) (?:i|you|there)\b", wording.request.lower()
    )
    return bool(is_inverted) and english.QUESTION_WORDS.isdisjoint(word.text for word in wording.words)


def _is_past(words: list[Word]) -> bool:
    """Say whether the words are in the past tense. After "is" or "get", a past form is a passive."""
    is_passive = any(word.key in ("is", "be", "get") and not word.is_past for word in words)
    return any(word.key == "was" or (word.is_past and not is_passive) for word in words)


def _voices_differ(one: Wording, other: Wording) -> bool:
    """Say whether one subject acts in one question, and is acted on in the other: "I sued", "I was sued"."""
    (active, passive), (other_active, other_passive) = _voices(one.words), _voices(other.words)
    return bool((active - other_active) & other_passive or (other_active - active) & passive)


def _voices(words: list[Word]) -> tuple[set[tuple[str, str]], set[tuple[str, str]]]:
    """Return the active and the passive pairs of subject and verb."""
    voices: tuple[set[tuple[str, str]], set[tuple[str, str]]] = set(), set()
    subject, follows_be = "", False
    for word in words:
        if word.key == "get" or word.text in ("is", "are", "am", "was", "were", "be", "been", "being"):
            follows_be = True
        elif word.text not in english.AUXILIARIES:
            if word.role is Role.CONTENT:
                voices[follows_be and word.is_past].add((subject, word.key))
            subject, follows_be = word.key, False
    return voices
