"""A caller's mistakes, stopped before they reach a store, which could take them for damage."""

import math
import operator
import re
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

MAX_NAME_CHARACTERS = 2**24
MAX_COUNT = 2**53

_SURROGATE = re.compile("[\ud800-\udfff]")
_CURSOR = re.compile("[0-9]{1,18}")


def checked_keys(keys: Iterable[str]) -> list[str]:
    """Memory takes any key that a dict does. A store is stricter: see `stored_name`."""
    keys = list(keys)
    try:
        has_none = None in set(keys)
    except TypeError as error:
        raise TypeError(f"A key is a string, not an {error}.") from None
    if has_none:
        raise TypeError("A key is a string, not None.")
    return keys


def stored_name(key: Any, takes_bytes: bool) -> Any:
    """What a store calls a key. Raises if there is no name that is sure to be this key's."""
    if isinstance(key, str):
        return _checked_text(key, "A key")
    if takes_bytes and isinstance(key, bytes) and len(key) <= MAX_NAME_CHARACTERS:
        return key
    if isinstance(key, Integral | float):
        return str(key)
    raise TypeError(f"A key is a string, not {type(key).__name__}.")


def checked_counts(counts: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(counts, Mapping):
        raise TypeError(f"Give a mapping of names to counts, not {type(counts).__name__}.")
    return {_counter_name(name): checked_count(count) for name, count in counts.items()}


def checked_count(count: Any) -> Any:
    """As a plain int or float, because SQLite would store a numpy number as bytes."""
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
    if ttl is not None and not (isinstance(ttl, Real) and 0 < float(ttl) < math.inf):
        raise ValueError(f"ttl is a positive number of seconds, or None for no limit, not {ttl!r}.")
    return None if ttl is None else float(ttl)


def check_cursor(cursor: str | None) -> None:
    if cursor and not _CURSOR.fullmatch(str(cursor)):
        raise ValueError(f"A cursor is None or what `added` returned, not {reprlib.repr(cursor)}.")


def _counter_name(name: Any) -> Any:
    """A number, such as an HTTP status, is a name too."""
    if isinstance(name, str):
        return _checked_text(name, "A counter's name")
    if isinstance(name, Integral):
        return int(checked_count(name))
    raise TypeError(f"A counter's name is a string, not {type(name).__name__}.")


def _checked_text(text: str, what: str) -> str:
    if len(text) > MAX_NAME_CHARACTERS:
        raise ValueError(f"{what} has at most {MAX_NAME_CHARACTERS:,} characters.")
    if not text.isascii() and _SURROGATE.search(text):
        raise ValueError(f"{what} must be valid Unicode, with no lone surrogate.")
    return text
