"""Greetings and thanks around a question."""

import re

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
# After a small word, it is what the question is about: "a note of thanks".
_CLOSING = re.compile(
    rf"(?:(?<=[,.?!])\s*|(?<!\b(?:of|to|is|or|my))(?<!\b(?:for|and|the))(?<!\ba)(?<!\s)\s+){_THANKS}{_FILL}*\Z",
    re.IGNORECASE,
)
_SMILE = re.compile(
    r"(?<=[\w?!.])\s*(?:[\U0001f64f\U0001f642\U0001f60a\U0001f44d\u2764][\ufe0f\U0001f3fb-\U0001f3ff]?|:-?\))+\Z"
)
_POINTS_AT_IT = re.compile(r"\b(this|these|emoji|emoticon|symbol|of|is|for)\W*\Z|mean|emoji", re.IGNORECASE)


def without_greeting(text: str) -> str:
    while (match := _OPENING.match(text)) and match.end() < len(text):
        text = text[match.end() :]
    return text


def without_thanks(text: str) -> str:
    if (smile := _SMILE.search(text)) and not _POINTS_AT_IT.search(text[: smile.start()]):
        text = text[: smile.start()]
    while match := _CLOSING.search(text, max(len(text) - MAX_CLOSING_CHARACTERS, 0)):
        text = text[: match.start()]
    return text
