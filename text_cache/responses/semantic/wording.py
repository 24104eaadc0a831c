"""A question reduced to the words that carry its meaning."""

import re
import unicodedata
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import NamedTuple

import snowballstemmer
from text_to_num import alpha2digit

from text_cache.responses.semantic import english

_NUMBER = r"(-?\d+(?:\.\d+)?)"
QUOTED = r'"[^"]+"|`[^`]+`|(?<!\w)\'[^\']+\'(?!\w)'
# What follows a colon or a line break is usually something to work on, where any detail may count.
_MATERIAL = r"(:\s|\n)"
_TOKEN = re.compile(
    rf"{QUOTED}"
    r"|[^\W\d]\w*(?:[./:@]+\w+)+|[^\W\d]\w*[+#]+(?!\w)"  # Paths, dotted names, C++.
    r"|\.?\d+(?:[.,:]\d+)*(?:st|nd|rd|th)?"
    r"|\w+"
    r"|(?<= )[.?]+(?= )"  # Punctuation that stands alone is code.
    r"|(?<=\d)!|!(?=\S)|(?<![^\W\d])-|-(?![^\W\d])|[^\w\s.,;?!\u00bf\u00a1-]"
)
_FORMS = {form: word for word, forms in english.FORMS.items() for form in forms.split()}
_PRESENT = {
    past: verb.split("/")[0] for verb in english.IRREGULAR_VERBS.split() for past in verb.split("/")[1:]
}
_OPTIONAL = frozenset().union(*english.OPTIONAL_GROUPS, english.PREPOSITIONS, ["has"])

# Greetings and thanks around a question.
MAX_CLOSING_CHARACTERS = 100
_EMOJI = "\u2600-\u27bf\ufe0f\U0001f300-\U0001faff"
_FILL = rf"(?:[\s,.!;{_EMOJI}]|[:;]-?[)D])"
_GREETING = (
    r"hi+|hello+|hey+|hiya|howdy|yo|greetings|good (?:morning|afternoon|evening|day)"
    r"|dear(?= (?:team|support))|excuse me|sorry to bother you|(?:just a |a )?quick question"
    r"|i have a (?:quick )?question|hope you(?:'re| are) (?:doing )?well"
    r"|\u00a1?hola|buenos d\u00edas|buenas(?: tardes)?|bonjour|salut|hallo|guten (?:tag|morgen)|ciao|ol\u00e1"
    r"|\u043f\u0440\u0438\u0432\u0435\u0442"
)
_ADDRESSEE = r"(?: (?:there|all|everyone|guys|folks|team|support|again))*"
_THANKS = (
    r"(?:many |big )?(?:thanks?(?: you| u)?|thx|thanx|ty|tia|cheers|much appreciated|(?:best|kind) regards"
    r"|(?:i )?appreciate (?:it|(?:the|your|any) help)|any help (?:is |would be )?appreciated"
    r"|(?:muchas )?gracias|por favor|merci(?: beaucoup)?|danke(?: sch\u00f6n)?|vielen dank|grazie|obrigad[oa]"
    r"|\u0441\u043f\u0430\u0441\u0438\u0431\u043e)"
    r"(?: (?:a lot|a bunch|(?:so|very) much|in advance|again|for (?:the|your|any) (?:help|time)))*"
)
# Without a comma, the next word must start a question: "Hello Kitty" is no greeting.
_START = r"(?:wh\w+|how|can|could|would|do|does|is|are|i|im|my|please|pls|quick)\b"
_OPENING = re.compile(
    rf"{_FILL}*(?:{_GREETING}|{_THANKS}){_ADDRESSEE}"
    rf"(?: ?[-:,.!\n{_EMOJI}]\)?{_FILL}*(?<=[\s,!])| (?={_START}))",
    re.IGNORECASE,
)
# After a stop word, it is what the question is about: "a note of thanks".
_CLOSING = re.compile(
    rf"(?:(?<=[,.?!])\s*|(?<!\b(?:of|to|is|or|my))(?<!\b(?:for|and|the))(?<!\ba)(?<!\s)\s+){_THANKS}{_FILL}*\Z",
    re.IGNORECASE,
)
_SMILE = re.compile(
    r"(?<=[\w?!.])\s*(?:[\U0001f64f\U0001f642\U0001f60a\U0001f44d\u2764][\ufe0f\U0001f3fb-\U0001f3ff]?|:-?\))+\Z"
)
_POINTS_AT_IT = re.compile(r"\b(this|these|emoji|emoticon|symbol|of|is|for)\W*\Z|mean|emoji", re.IGNORECASE)


class Role(Enum):
    FIGURE = auto()  # A number or a symbol. Their order matters.
    EXACT = auto()  # A name, a quotation, code, or a unit.
    CONTENT = auto()
    OPTIONAL = auto()
    EMPTY = auto()


class Word(NamedTuple):
    text: str  # In lower case, unless it is code or a quotation.
    key: str  # Equal keys are forms of one word.
    role: Role
    cased: str = ""  # As it was typed, where capitals could make it another word: MB, Mb.

    @property
    def is_stop_word(self) -> bool:
        return self.role in (Role.OPTIONAL, Role.EMPTY)

    @property
    def is_past(self) -> bool:
        return self.text in _PRESENT or (self.text.endswith("ed") and not self.key.endswith("ed"))


@dataclass(frozen=True)
class Wording:
    request: str  # Normalised.
    material: str  # What the request is about.
    words: list[Word]  # Of the request.
    verbatim: str  # What must be equal to the letter.

    @property
    def text(self) -> str:
        return self.request + self.material

    @cached_property
    def texts(self) -> list[str]:
        return [word.text for word in self.words]

    @cached_property
    def compared(self) -> list[Word]:
        """All words but those that carry no meaning."""
        return [word for word in self.words if word.role is not Role.EMPTY]


def keys(words: list[Word], role: Role | None = None) -> list[str]:
    return [word.key for word in words if role in (None, word.role)]


@lru_cache(65_536)
def stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word))  # A stemmer is not safe to share.


def without_courtesies(question: str) -> str:
    text = unicodedata.normalize("NFC", question).strip()
    text = _without_greeting(text.translate({0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"'}))
    shorter = _without_thanks(text)
    return text if re.search(_MATERIAL, shorter) or _is_about_wording(shorter) else shorter


@lru_cache(1024)
def read(question: str) -> Wording:
    text = without_courtesies(question)
    request, *rest = re.split(_MATERIAL, text, maxsplit=1)
    parts, material = re.split(f"({QUOTED})", request), "".join(rest)
    prose = " ".join(parts[::2])
    is_sentence = len(re.findall(r"[^\W\d]+", prose)) > 2
    if is_sentence and prose.isupper():
        parts[::2] = map(str.lower, parts[::2])
    request = "".join(part if index % 2 else _normalised(part) for index, part in enumerate(parts)).strip()
    has_names = not (is_sentence and prose.istitle())  # Where all words have capitals, none marks a name.
    words = [word for match in _TOKEN.finditer(request) if (word := _word(match, has_names))]
    is_verbatim = len(parts) == 1 and not material and _is_about_wording(request)
    return Wording(request, material, words, text.rstrip("?.! ") if is_verbatim else material)


def _is_about_wording(text: str) -> bool:
    return not english.ABOUT_WORDING.isdisjoint(re.findall(r"\w+", text.lower()))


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


def _word(match: re.Match[str], has_names: bool) -> Word | None:
    typed, before = match[0], match.string[: match.start()]
    text = typed.casefold()
    if not typed.isalpha():
        if typed in "()" and not re.search(r"[+*/^=<>&|]| - ", match.string):
            return None  # Mere punctuation, in a text with no formula.
        if len(typed) == 1 or typed[0].isdigit() or typed[0] == ".":
            return Word(typed, typed, Role.FIGURE)
        if re.fullmatch(r"[a-z]+(\d+[a-z]?|\+\+|#|\.js)", text):  # MP3, C++.
            return Word(text, text, Role.EXACT)
        # A shell reads '$HOME' and "$HOME" differently.
        return Word(typed, typed if "$" in typed else typed.strip("\"'`"), Role.EXACT)
    is_flag = len(typed) <= 3 and re.search(r"(?:(?<!\w)-|(?<!\d)%|\\)$", before)
    # The units whose capitals are a prefix: m and M, mb and Mb.
    is_unit = before.rstrip()[-1:].isdigit() and re.fullmatch(r"[mMbBgG]|[MG][a-z]", typed)
    if is_flag or is_unit:
        return Word(typed, typed, Role.EXACT)
    starts_sentence = before.rstrip()[-1:] in ".?!\u00bf\u00a1"
    tail = typed[1:] if starts_sentence else typed
    form = _FORMS.get(text, text)
    is_stop_word = text in english.EMPTY or form in _OPTIONAL
    # US is not us, but a long word in capitals is only stressed.
    if has_names and typed != "I" and tail != tail.lower() and not (is_stop_word and len(text) > 2):
        return Word(text, stem(form), Role.EXACT, typed if len(typed) <= 3 else "")
    if is_stop_word:
        return Word(text, form, Role.EMPTY if text in english.EMPTY else Role.OPTIONAL)
    if before.rstrip()[-1:].isdigit() and len(typed) <= 2:
        return Word(text, stem(text), Role.EXACT)
    return Word(text, stem(_PRESENT.get(form, form)), Role.CONTENT)


def _without_greeting(text: str) -> str:
    while (match := _OPENING.match(text)) and match.end() < len(text):
        text = text[match.end() :]
    return text


def _without_thanks(text: str) -> str:
    if (smile := _SMILE.search(text)) and not _POINTS_AT_IT.search(text[: smile.start()]):
        text = text[: smile.start()]
    while match := _CLOSING.search(text, max(len(text) - MAX_CLOSING_CHARACTERS, 0)):
        text = text[: match.start()]
    return text
