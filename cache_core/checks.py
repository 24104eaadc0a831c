"""A caller's mistakes, stopped before they reach a store, which could take them for damage."""

import math
import operator
import re
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

MAX_NAME_CHARACTERS = 2**24
MAX_COUNT = 2**53

_SURROGATE = re.compile("[\ud800-\udfff]")
_CURSOR = re.compile("[0-9]{1,18}")


def checked_keys(keys: Iterable[str]) -> list[str]:
    return [_checked_name(key, "A key") for key in keys]


def checked_counts(counts: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(counts, Mapping):
        raise TypeError(f"Give a mapping of names to counts, not {type(counts).__name__}.")
    return {_checked_name(name, "A counter's name"): checked_count(count) for name, count in counts.items()}


def checked_count(count: Any) -> Any:
    """Return a plain int or float, because SQLite would store a numpy number as bytes."""
    try:
        count = operator.index(count)
    except TypeError:
        if not isinstance(count, Real):
            raise TypeError(f"A count is a number, not {type(count).__name__}.") from None
        count = float(count)
    if not abs(count) <= MAX_COUNT:
        raise ValueError(f"A count is a number of at most {MAX_COUNT:,}.")
    return count


def checked_ttl(ttl: Any) -> float | None:
    """Return seconds, where 0 is no limit. None stays None, since a call then takes its cache's `ttl`."""
    if ttl is not None and (ttl is False or not (isinstance(ttl, Real) and 0 <= float(ttl) < math.inf)):
        raise ValueError(f"ttl is a number of seconds, or 0 for no limit, not {ttl!r}.")
    return None if ttl is None else float(ttl)


def check_cursor(cursor: str | None) -> None:
    if cursor and not _CURSOR.fullmatch(str(cursor)):
        raise ValueError(f"A cursor is None or what `added` returned, not {reprlib.repr(cursor)}.")


def _checked_name(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} is a string, not {type(text).__name__}.")
    if len(text) > MAX_NAME_CHARACTERS:
        raise ValueError(f"{what} has at most {MAX_NAME_CHARACTERS:,} characters.")
    if not text.isascii() and _SURROGATE.search(text):
        raise ValueError(f"{what} must be valid Unicode, with no lone surrogate.")
    return text
