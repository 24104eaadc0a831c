"""A caller's mistakes, refused before they reach a store, which could take them for damage."""

import operator
import re
import reprlib
from collections.abc import Iterable, Mapping

MAX_KEY_CHARACTERS = 2**24
MAX_COUNT = 2**53

_SURROGATE = re.compile("[\ud800-\udfff]")
_CURSOR = re.compile("[0-9]{1,18}")


def checked_keys(keys: Iterable[str]) -> list[str]:
    if not isinstance(keys, Iterable):
        raise TypeError(f"Give a list of keys, not {type(keys).__name__}.")
    return [_checked_text(key, "A key") for key in keys]


def checked_counts(counts: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(counts, Mapping):
        raise TypeError(f"Give a mapping of names to counts, not {type(counts).__name__}.")
    return {_checked_text(name, "A counter's name"): checked_count(n) for name, n in counts.items()}


def checked_count(count: int) -> int:
    try:
        count = operator.index(count)  # SQLite would store a numpy integer as bytes.
    except TypeError:
        raise TypeError(f"A count is a whole number, not {type(count).__name__}.") from None
    if abs(count) > MAX_COUNT:
        raise ValueError(f"A count is at most {MAX_COUNT:,}.")
    return count


def check_cursor(cursor: str | None) -> None:
    if cursor not in (None, "") and not (isinstance(cursor, str) and _CURSOR.fullmatch(cursor)):
        raise ValueError(f"A cursor is None or what `added` returned, not {reprlib.repr(cursor)}.")


def _checked_text(text: str, what: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} is a string, not {type(text).__name__}.")
    if len(text) > MAX_KEY_CHARACTERS:
        raise ValueError(
            f"{what} has at most {MAX_KEY_CHARACTERS:,} characters, not {len(text):,}. Hash it with make_key."
        )
    if not text.isascii() and _SURROGATE.search(text):
        raise ValueError(
            f"{what} must be valid Unicode, and {reprlib.repr(text)} has a lone surrogate. "
            "Hash it with make_key."
        )
    return text
