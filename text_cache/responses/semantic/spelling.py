"""Telling a typo from another word. The models' vocabularies stand in for a dictionary."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product, takewhile

from text_cache.responses.semantic import english
from text_cache.responses.semantic.wording import QUOTED

MAX_TYPOS = 2
# A quotation, or a word that is no part of code or of an address.
_WORD = re.compile(rf"{QUOTED}|(?<![\w/@\\$-])(?<!\w\.)[^\W\d_]{{2,}}(?![\w/@(]|\.\w)")
_KEYS = {
    key: (row, column + row / 2)
    for row, keys in enumerate(["qwertyuiop", "asdfghjkl", "zxcvbnm"])
    for column, key in enumerate(keys)
}


@dataclass(frozen=True)
class Speller:
    is_common: Callable[[str], bool]
    is_word: Callable[[str], bool]  # A larger vocabulary, which has some frequent typos too.

    def corrected(self, asked: str, stored: str, is_english: bool) -> tuple[str, str]:
        """Return both texts, with each one's typos spelled as the other has them."""
        asked_words, stored_words = (
            set(filter(str.isalpha, _WORD.findall(text.lower()))) for text in (asked, stored)
        )
        fixes: dict[str, str] = {}
        for pair in product(sorted(asked_words - stored_words), sorted(stored_words - asked_words)):
            for typed, meant in (pair, pair[::-1]):
                if meant not in fixes and self._is_typo(typed, meant, is_english):
                    fixes[typed] = meant
        if not 0 < len(fixes) <= MAX_TYPOS:
            return asked, stored
        asked, stored = (_WORD.sub(lambda w: fixes.get(w[0].lower(), w[0]), text) for text in (asked, stored))
        return asked, stored

    def _is_typo(self, typed: str, meant: str, is_english: bool) -> bool:
        slip, place = _slip(typed, meant)
        if slip is None or self.is_common(typed):
            return False
        if not (is_english and self.is_word(meant)):
            # With no dictionary, only a slip that is unlikely to be grammar: inside a long word's root.
            is_inside = len(meant) >= 8 and 2 <= place <= len(meant) // 2
            return is_inside and slip in ("swapped", "dropped", "doubled") and not self.is_word(typed)
        if self.is_word(typed):
            return slip in ("swapped", "doubled") and (len(meant) >= 7 or meant in english.COMMON)
        if slip in ("swapped", "doubled"):
            return True
        if place == 0 or len(meant) < 4 or (place == len(typed) - 1 and slip != "dropped"):
            return False  # A prefix or an ending.
        # Siblings among rare words differ in one letter too: alkane, alkene.
        return slip != "replaced" or len(meant) >= 10 or _are_neighbours(typed[place], meant[place])


def shared_start(word: str, other_word: str) -> int:
    """Count the first letters that two words share."""
    return sum(1 for _ in takewhile(bool, map(str.__eq__, word, other_word)))


def _slip(typed: str, meant: str) -> tuple[str | None, int]:
    """Return the one slip that turns `meant` into `typed`, if there is one, and its place."""
    place = shared_start(typed, meant)
    got, wanted = typed[place:], meant[place:]
    if got[1:] == wanted or got == wanted[1:]:
        is_added = len(got) > len(wanted)
        if place and max(got, wanted, key=len)[0] == typed[place - 1]:
            return "doubled", place  # Or a double letter typed once.
        return "added" if is_added else "dropped", place
    if got[1:] == wanted[1:]:
        return "replaced", place
    return "swapped" if got == wanted[1::-1] + wanted[2:] else None, place


def _are_neighbours(typed: str, meant: str) -> bool:
    if typed not in _KEYS or meant not in _KEYS:
        return False
    return all(abs(here - there) <= 1 for here, there in zip(_KEYS[typed], _KEYS[meant], strict=True))
