"""Differences that an embedding and an NLI model both overlook: figures, names, grammar and word order."""

import re
from collections import Counter
from difflib import SequenceMatcher
from functools import cached_property
from itertools import combinations, pairwise, product

from text_cache.responses.semantic import english
from text_cache.responses.semantic.spelling import shared_start
from text_cache.responses.semantic.wording import Role, Word, Wording, keys

# What makes two texts rewordings. The size counts both texts, less the stop words.
MIN_SIZE = 12
MIN_SHARE_CHANGED = 0.1
MIN_EDITS, MIN_EDITS_IN_ONE_FRAME = 2, 4

Bigram = tuple[str, str]  # Two neighbouring words.


class Comparison:
    """How the words of two questions differ."""

    def __init__(self, asked: Wording, stored: Wording) -> None:
        self.asked, self.stored = asked, stored
        self.only_asked, self.only_stored = _lacking(asked, stored), _lacking(stored, asked)
        self.unmatched = self.only_asked + self.only_stored
        self.has_same_words = asked.texts == stored.texts

    @cached_property
    def is_reworded(self) -> bool:
        """Say whether a long sentence has itself changed. Other words in one frame ask something else."""
        asked, stored = self.asked.compared, self.stored.compared
        opcodes = SequenceMatcher(None, keys(asked), keys(stored), False).get_opcodes()
        edits = [(asked[a:b], stored[c:d]) for tag, a, b, c, d in opcodes if tag != "equal"]
        asked_keys, stored_keys = ({word.key for edit in edits for word in edit[side]} for side in (0, 1))
        has_moved = bool(asked_keys & stored_keys)
        has_other_grammar = any(gone and come and keys(gone + come, Role.OPTIONAL) for gone, come in edits)
        min_edits = MIN_EDITS if has_moved or has_other_grammar else MIN_EDITS_IN_ONE_FRAME
        counts, other_counts = Counter(self.asked.texts), Counter(self.stored.texts)
        changed = (counts - other_counts + (other_counts - counts)).total() / (counts + other_counts).total()
        size = sum(not word.is_stop_word for word in asked + stored)
        return size >= MIN_SIZE and len(edits) >= min_edits and changed >= MIN_SHARE_CHANGED


def _lacking(wording: Wording, other: Wording) -> list[Word]:
    present = set(keys(other.words))
    return [word for word in wording.words if word.key not in present and not word.is_stop_word]


def refusal(pair: Comparison, is_english: bool) -> str | None:
    """Return the reason why one question's answer may not serve the other, if there is one."""
    asked, stored = pair.asked, pair.stored
    if asked.verbatim != stored.verbatim:
        return "quoted text"
    if not asked.verbatim and all(word.is_stop_word for word in asked.words):
        return "other words"  # Nothing is left to compare.
    if _figures_differ(pair):
        return "numbers"
    if _capitals_differ(pair):
        return "names and terms"
    if pair.has_same_words:
        return None
    if _endings_differ(pair):
        return "word endings"
    if not is_english:  # Neither these rules nor the NLI model can tell which words matter.
        return "other words"
    if _lacks_a_term(pair.only_asked, stored) or _lacks_a_term(pair.only_stored, asked):
        return "names and terms"
    if _relations_differ(pair):
        return "opposites"
    if _stop_words_differ(pair) or _kinds_differ(pair) or _voices_differ(asked, stored):
        return "grammar"
    return "word order" if _order_differs(pair) else None


def _figures_differ(pair: Comparison) -> bool:
    asked, stored = keys(pair.asked.words, Role.FIGURE), keys(pair.stored.words, Role.FIGURE)
    if pair.is_reworded and not (asked and stored):
        return bool({*asked, *stored} - {"1", "1st"})  # "One" and "first" are often mere words.
    return asked != stored


def _capitals_differ(pair: Comparison) -> bool:
    """MB is not Mb, though either may be typed as mb."""
    asked, stored = ({word.cased for word in wording.words} for wording in (pair.asked, pair.stored))
    return any(a.lower() == b.lower() != "" for a, b in product(asked - stored, stored - asked))


def _endings_differ(pair: Comparison) -> bool:
    """Say whether a word, in any language, has another ending that its neighbours don't explain."""
    asked, stored = set(pair.asked.texts), set(pair.stored.texts)
    has_other_auxiliary = _auxiliaries(pair.asked) != _auxiliaries(pair.stored)
    for (before, word, after), (other_before, other, other_after) in product(
        _in_context(pair.asked.words, asked - stored), _in_context(pair.stored.words, stored - asked)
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
        if word.text in wanted and not word.is_stop_word and word.text not in english.RELATIONS
    ]


def _share_a_root(word: str, other_word: str) -> bool:
    return shared_start(word, other_word) >= max(3, min(len(word), len(other_word)) - 2)


def _lacks_a_term(words: list[Word], other: Wording) -> bool:
    """Say whether the other question lacks a name or a term, taking "Africa" for "African"."""
    texts = set(other.texts)
    return any(
        word.role is Role.EXACT
        and not (len(word.text) > 4 and {word.text + "n", word.text.removesuffix("n")} & texts)
        for word in words
    )


def _relations_differ(pair: Comparison) -> bool:
    asked, stored = ({word.text for word in only} for only in (pair.only_asked, pair.only_stored))
    if asked & english.LIMITS and stored & english.LIMITS:
        return True
    if pair.is_reworded:
        return False
    return bool(
        (asked | stored) & english.LIMITS or (asked & english.RELATIONS and stored & english.RELATIONS)
    )


def _stop_words_differ(pair: Comparison) -> bool:
    """Say whether a stop word has given its place to another of its kind."""
    for (before, word, after), (other_before, other, other_after) in product(
        _extra_stop_words(pair.asked, pair.stored), _extra_stop_words(pair.stored, pair.asked)
    ):
        groups = [*english.OPTIONAL_GROUPS, {"from", "to"}]
        if before == other_before and not pair.is_reworded:  # Another verb may take another preposition.
            groups += [english.PREPOSITIONS, {"is", "has"}]
        is_exchanged = any({word.key, other.key} <= group for group in groups)
        if after == other_after and (is_exchanged or {word.text, other.text} in ({"my", "a"}, {"my", "an"})):
            return True
    return False


def _extra_stop_words(wording: Wording, other: Wording) -> list[tuple[str, Word, str]]:
    """Return each stop word that the other has less often, with the word before and the next content word."""
    words = wording.words
    counts, other_counts = (Counter(w.key for w in side if w.is_stop_word) for side in (words, other.words))
    return [
        (
            words[place - 1].key if place else "",
            word,
            next((w.key for w in words[place:] if not w.is_stop_word), ""),
        )
        for place, word in enumerate(words)
        if word.is_stop_word and counts[word.key] > other_counts[word.key]
    ]


def _kinds_differ(pair: Comparison) -> bool:
    """Say whether only one asks for a yes or no, or has a tense or a modal verb."""
    asked, stored = pair.asked, pair.stored
    if _is_yes_or_no(asked) != _is_yes_or_no(stored):
        return True
    if pair.unmatched or pair.is_reworded:  # Other words may say as much.
        return False
    return _is_past(asked.words) != _is_past(stored.words) or _modals(asked) != _modals(stored)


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
    return bool(is_inverted) and english.QUESTION_WORDS.isdisjoint(wording.texts)


def _is_past(words: list[Word]) -> bool:
    """Say whether the words are in the past tense. After "is" or "get", a past form is a passive."""
    is_passive = any(word.key in ("is", "be", "get") and not word.is_past for word in words)
    return any(word.key == "was" or (word.is_past and not is_passive) for word in words)


def _voices_differ(asked: Wording, stored: Wording) -> bool:
    """Say whether one subject acts in one question, and is acted on in the other: "I sued", "I was sued"."""
    (active, passive), (other_active, other_passive) = _voices(asked.words), _voices(stored.words)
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


def _order_differs(pair: Comparison) -> bool:
    """Say whether words have traded places, which changes who does what to whom."""
    asked, stored = pair.asked.compared, pair.stored.compared
    bigrams, stored_bigrams = (set(pairwise(["^", *keys(words), "$"])) for words in (asked, stored))
    lost, gained = (
        {bigram for bigram in only if "and" not in bigram}
        for only in (bigrams - stored_bigrams, stored_bigrams - bigrams)
    )
    # Two words have traded places: "A beat B". In a reworded text, one such sign is mostly chance.
    trades = sum((p, b) in gained and (q, a) in gained for (p, a), (q, b) in combinations(lost, 2))
    if pair.is_reworded:
        return trades > 1
    return trades > 0 or _has_swapped_neighbours(asked, lost, gained) or _is_shuffled(asked, stored)


def _has_swapped_neighbours(asked: list[Word], lost: set[Bigram], gained: set[Bigram]) -> bool:
    """Say whether two neighbours have swapped: "milk chocolate", "chocolate milk"."""
    stop_words = set(keys(asked, Role.OPTIONAL))
    return any(bigram[::-1] in gained and not stop_words & set(bigram) for bigram in lost)


def _is_shuffled(asked: list[Word], stored: list[Word]) -> bool:
    """Say whether the order differs by more than one phrase that has moved to the front or the end."""
    asked_keys, stored_keys = (
        _numbered([w.key for w in words if not w.is_stop_word]) for words in (asked, stored)
    )
    order = [stored_keys[key] for key in asked_keys if key in stored_keys]
    steps_back = sum(after < before for before, after in pairwise(order))
    has_fixed_ends = len(order) > 5 and (order[0], order[-1]) == (min(order), max(order))
    return steps_back > (not has_fixed_ends)


def _numbered(keys: list[str]) -> dict[tuple[str, int], int]:
    """Map each key's first, second and later use to its place."""
    return {(key, keys[:place].count(key)): place for place, key in enumerate(keys)}
