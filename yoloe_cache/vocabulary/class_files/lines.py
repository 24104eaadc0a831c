"""Classes in plain text: a name a line, unless the text is a table."""

import re
from collections.abc import Iterator
from itertools import islice

from cache_core.texts import Text
from yoloe_cache.vocabulary.class_files.entries import ClassEntry, ClassFileError, Doubt, check_count
from yoloe_cache.vocabulary.class_files.tables import (
    ADD_HEADINGS,
    MAX_TITLE_ROWS,
    check_no_comments,
    find_delimiter,
    table_entries,
)
from yoloe_cache.vocabulary.class_files.tools import colour_map_entries
from yoloe_cache.vocabulary.names import MAX_CLASSES

# An id before a name, or an id or a threshold after it.
ROW_WITH_NUMBER = re.compile(
    r'[,;|" ]*\d{1,6}"? *[:,;=|] *[^\d\s].*|.*[^\d\s] *[,;|][ "]*\d[\d.,]{0,9}[,;|" ]{0,99}'
)


def line_entries(text: str, suffix: str, doubts: list[Doubt]) -> list[ClassEntry]:
    lines = list(islice(_lines(text), MAX_CLASSES + MAX_TITLE_ROWS + 2))
    check_count(lines[MAX_TITLE_ROWS + 1 :], lines[-1:])
    if not lines:
        return []
    if re.match(r"""[\[{]\s*($|["'\[{]|\d+:)|(names|classes|labels):\s*($|\[)|<(\?xml|View)""", lines[0]):
        raise ClassFileError(lines[0], "this looks like YAML, JSON or XML. Give the file that suffix.")
    if entries := colour_map_entries(lines):
        return entries
    if delimiter := find_delimiter(lines, suffix):
        return table_entries(text, delimiter, suffix, doubts)
    if len(lines) == 1 and re.search("[,;]", lines[0]):
        raise ClassFileError(lines[0], "this may be one name or several. Put each name on a line of its own.")
    if _look_numbered(lines):
        cause = (
            "the lines look numbered. Drop the numbers, put a tab between id and name, or use a YAML file."
        )
        raise ClassFileError(lines[0], cause)
    _check_no_rows(lines)
    check_no_comments(lines)
    return [ClassEntry(line) for line in lines]


def _lines(text: str) -> Iterator[Text]:
    number, counted = 1, 0
    for match in re.finditer(r"[^\s\u200b\ufeff].*", text):
        number, counted = number + text.count("\n", counted, match.start()), match.start()
        yield Text(match[0].rstrip(), number)


def _check_no_rows(lines: list[Text]) -> None:
    """Refuse a table whose headings are missing or unknown, even under a title."""
    for start in range(min(len(lines) - 1, MAX_TITLE_ROWS)):
        if all(ROW_WITH_NUMBER.fullmatch(line[:1000]) for line in lines[start : start + 3]):
            raise ClassFileError(lines[start], f"this looks like a row of a table. {ADD_HEADINGS}")


def _look_numbered(lines: list[Text]) -> bool:
    if len(lines) < 2:
        return False
    counts = [0, 1, 2][: len(lines)], [1, 2, 3][: len(lines)]
    before = [re.match(r"(\d{1,6})[:.,;)=\s]\s*\S", line) for line in lines[:3]]
    after = [re.search(r"[:,;=\s](\d{1,6})$", line) for line in lines[:3]]
    stems = {line.rstrip("0123456789") for line in lines[:3]}  # Gate 1 and gate 2 are names.
    return (
        [match and int(match[1]) for match in before] in counts
        or ([match and int(match[1]) for match in after] in counts and len(stems) == len(after))
        or all(re.match(r"\d{1,6}[:,;=]\s*[^\d\s]", line) for line in lines)
    )
