"""Which lists of class names are accepted."""

import reprlib
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from itertools import islice

from yoloe_cache.messages import quoted

MAX_CLASSES = 100_000
MAX_NAME_CHARACTERS = 10_000


def tidy(name: str) -> str:
    visible = name.replace("\u200b", "").replace("\ufeff", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def checked_names(names: Iterable[str]) -> list[str]:
    """Return the names as a list of plain strings, or raise an error that says which is wrong."""
    if isinstance(names, str):
        raise TypeError(f"Classes are a list of names. For one class, write [{reprlib.repr(names)}].")
    if isinstance(names, bytes | Set | Mapping) or not isinstance(names, Iterable):
        raise TypeError(f"Classes are a list of names in order, not {type(names).__name__}.")
    listed = list(islice(names, MAX_CLASSES + 1))
    if not listed:
        raise ValueError("The list of classes is empty. Give at least one name.")
    if len(listed) > MAX_CLASSES:
        raise ValueError(f"There are more than {MAX_CLASSES:,} classes, which is the limit.")
    for index, name in enumerate(listed):
        if not isinstance(name, str):
            raise TypeError(f"Class {index} is {reprlib.repr(name)}. A class name must be a string.")
        if not name.strip():
            raise ValueError(f"Class {index} has a blank name.")
        if len(name) > MAX_NAME_CHARACTERS:
            raise ValueError(
                f"Class {index} has {len(name):,} characters. The limit is {MAX_NAME_CHARACTERS:,}."
            )
        if "\0" in name:  # numpy would drop it from the end of a name in an NPZ.
            raise ValueError(f"Class {index}, {reprlib.repr(name)}, contains a NUL character.")
    return [str(name) for name in listed]


def check_distinct(names: list[str]) -> None:
    """Refuse repeated names: of two classes with one embedding, only the first is ever detected."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Duplicate class names: {quoted(repeated)}. List each once.")
    spellings: dict[str, str] = {}
    if alike := [
        name for name in names if spellings.setdefault(" ".join(name.lower().split()), name) != name
    ]:
        warnings.warn(
            f"{quoted(alike)} will never be detected: an earlier class differs only in case or spacing, "
            "which the text encoder ignores.",
            stacklevel=3,
        )
