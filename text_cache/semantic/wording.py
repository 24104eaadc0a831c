"""A question reduced to the words that carry its meaning."""

import re
import unicodedata
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import snowballstemmer
from text_to_num import alpha2digit

from text_cache.semantic import english

_NUMBER = r"(-?\d+(?:\.\d+)?)"
_QUOTED = r'"[^"]+"|`[^`]+`|(?<!\w)\'[^\']+\'(?!\w)'
_TOKEN = re.compile(
    rf"{_QUOTED}"
    r"|[^\W\d]\w*(?:[./:@]+\w+)+|[^\W\d]\w*[+#]+(?!\w)"  # Paths, dotted names, C++.
    r"|\.?\d+(?:[.,:]\d+)*(?:st|nd|rd|th)?"
    r"|\w+"
    r"|(?<= )[.?]+(?= )"  # Punctuation that stands alone is code.
    r"|(?<=\d)!|!(?=\S)|(?<![^\W\d])-|-(?![^\W\d])|[^\w\s.,;?!-]"
)
_FORMS = {form: word for word, forms in english.FORMS.items() for form in forms.split()}
_OPTIONAL = frozenset().union(*english.OPTIONAL_GROUPS, english.PREPOSITIONS)


class Role(Enum):
    FIGURE = auto()  # A number or a symbol. Their order matters.
    EXACT = auto()  # A name, a quotation, code, a unit, or a word that has no synonym.
    RELATION = auto()
    CONTENT = auto()
    OPTIONAL = auto()


class Word(NamedTuple):
    text: str
    key: str  # Equal keys are the same word.
    role: Role


@dataclass(frozen=True)
class Wording:
    text: str  # What is embedded.
    words: list[Word]
    verbatim: str  # Material that the question is about.


@lru_cache(65_536)
def stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word))  # A stemmer is not safe to share.


@lru_cache(1024)
def read(question: str) -> Wording:
    text = unicodedata.normalize("NFC", question).strip()
    text = text.translate({0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"'})
    # What follows a colon or a line break is usually something to work on, where any detail may count.
    request, *material = re.split(r"(:\s|\n)", text, maxsplit=1)
    parts = re.split(f"({_QUOTED})", request)
    request = "".join(part if index % 2 else _normalised(part) for index, part in enumerate(parts)).strip()
    words = [word for match in _TOKEN.finditer(request) if (word := _word(match))]
    if len(parts) == 1 and not material and any(word.text in english.ABOUT_WORDING for word in words):
        return Wording(request, words, text.rstrip("?.! "))
    return Wording(request + "".join(material), words, "".join(material))


def _normalised(text: str) -> str:
    text = re.sub(r"\b\d{1,3}(,\d{3})+\b", lambda number: number[0].replace(",", ""), text)
    for pattern, replacement in english.REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    parts = re.split(f"({english.ONE_AS_A_PRONOUN})", text, flags=re.IGNORECASE)
    text = "".join(
        part if index % 2 else alpha2digit(part, "en", threshold=0) for index, part in enumerate(parts)
    )
    for pattern, symbol in english.ARITHMETIC:
        # Only if it is all the arithmetic, because within a longer expression it would need brackets.
        if match := re.fullmatch(rf"(\D*?)(?:{pattern.replace('N', _NUMBER)})(\D*)", text, re.IGNORECASE):
            start, first, second, end = (group for group in match.groups() if group is not None)
            text = f"{start}{first} {symbol} {second}{end}"
    for symbol, names in english.OPERATORS.items():
        pattern = rf"(?<=\d) *(?:{names}|{re.escape(symbol)}) *(?=-?\d)"
        text = re.sub(pattern, f" {symbol} ", text, flags=re.IGNORECASE)
    text = re.sub(r"(?<=\d) *per ?cent\b", "%", text, flags=re.IGNORECASE)
    return re.sub(r"\s+", " ", text)


def _word(match: re.Match[str]) -> Word | None:
    typed = match[0]
    if not typed.isalpha():
        if typed in "()" and not re.search(r"[+*/^=<>&|]| - ", match.string):
            return None  # Mere punctuation, in a text with no formula.
        is_figure = len(typed) == 1 or typed[0].isdigit() or typed[0] == "."
        return Word(typed, typed.strip("\"'`") or typed, Role.FIGURE if is_figure else Role.EXACT)
    before = match.string[: match.start()].rstrip()
    tail = typed[1:] if not before or before[-1] in ".?!" else typed  # Any sentence starts with a capital.
    is_name = typed != "I" and tail != tail.lower()
    text = typed.lower()
    if (is_name and len(typed) <= 3) or (before[-1:].isdigit() and len(typed) <= 2 and text not in _COMMON):
        return Word(text, typed, Role.EXACT)  # MB is not Mb, and US is not us.
    if not is_name:
        if text in english.EMPTY:
            return None
        if (form := _FORMS.get(text, text)) in _OPTIONAL:
            return Word(text, form, Role.OPTIONAL)
    key = stem(_FORMS.get(text, text))
    if not is_name and _FORMS.get(text, text) in english.RELATIONS:
        return Word(text, key, Role.RELATION if before else Role.EXACT)
    return Word(text, key, Role.EXACT if is_name or key in _EXACT else Role.CONTENT)


_COMMON = english.EMPTY | _OPTIONAL | _FORMS.keys()
_EXACT = frozenset(map(stem, english.EXACT))
