"""Classes in plain text: a name a line, or columns between tabs."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from cache_core.texts import MAX_VALUES, Text
from yoloe_cache.vocabulary.class_files.entries import (
    ClassFileError,
    Entry,
    check_count,
    is_whole_number,
    shown,
    starts_counting,
    tidy,
)
from yoloe_cache.vocabulary.class_files.tools import colour_map_entries
from yoloe_cache.vocabulary.names import MAX_CLASSES

HEADINGS = {
    "id": r"((class|label|category)[ _]?)?(id|idx|index)|#",
    "name": r"((class|label|category|display)[ _]?)?names?|class(es)?|labels?|category",
    "prompts": r"(prompt|synonym|text)s?[ _]?\d*",
    "conf": r"conf|confidence|threshold",
}
ADD_HEADINGS = "Name the columns on the first line: id, name, prompt or conf."
Row = list[Text]


def line_entries(text: str, is_table: bool) -> list[Entry]:
    lines = list(islice(_lines(text), MAX_CLASSES + 2))
    check_count(lines[1:], lines[-1:])  # The first may be headings.
    if not lines:
        return []
    if re.match(r"""[\[{]\s*($|["'\[{]|\d+:)|(names|classes|labels):\s*($|\[)|<(\?xml|View)""", lines[0]):
        raise ClassFileError(lines[0], "this looks like YAML, JSON or XML. Give the file that suffix.")
    if entries := colour_map_entries(lines):
        return entries
    if delimiter := _delimiter(lines, is_table):
        if text.count(delimiter) > MAX_VALUES:
            raise ClassFileError(lines[0], f"there are more than {MAX_VALUES:,} cells, which is the limit.")
        return _table_entries([_cells(line, delimiter) for line in lines])
    if len(lines) == 1 and re.search("[,;]", lines[0]):
        raise ClassFileError(lines[0], "this may be one name or several. Put each name on a line of its own.")
    if _look_numbered(lines):
        cause = (
            "the lines look numbered. Drop the numbers, put a tab between id and name, or use a YAML file."
        )
        raise ClassFileError(lines[0], cause)
    _check_no_comments(lines)
    return [Entry(line) for line in lines]


def _lines(text: str) -> Iterator[Text]:
    number, counted = 1, 0
    for match in re.finditer(r"[^\s\u200b\ufeff].*", text):
        number, counted = number + text.count("\n", counted, match.start()), match.start()
        yield Text(match[0].rstrip(), number)


def _check_no_comments(lines: list[Text]) -> None:
    for line in lines:
        if line.startswith("#"):
            raise ClassFileError(line, "this may be a comment or a name. Remove it, or use a YAML file.")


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


def _delimiter(lines: list[Text], is_table: bool) -> str | None:
    """Names may hold commas and semicolons, so those part columns only under headings."""
    if any("\t" in line for line in lines) or (is_table and _heading(lines[0]) == "name"):
        return "\t"
    for delimiter in ",;":
        fields = {_heading(cell.strip(' "')) for cell in lines[0].split(delimiter, 100)}
        if "name" in fields and len(fields - {None}) > 1:
            return delimiter
    return None


def _cells(line: Text, delimiter: str) -> Row:
    try:
        return [Text(tidy(cell), line.line) for cell in next(csv.reader([line], delimiter=delimiter))]
    except csv.Error as error:
        raise ClassFileError(line, f"this row can't be read: {error}.") from error


def _heading(cell: str) -> str | None:
    return next(
        (field for field, words in HEADINGS.items() if re.fullmatch(words, cell, re.IGNORECASE)), None
    )


def _table_entries(rows: list[Row]) -> list[Entry]:
    fields = [_heading(cell) for cell in rows[0]]
    if "name" in fields and (len(fields) == 1 or len(set(fields) - {None}) > 1):
        if repeated := [field for field in ("id", "name", "conf") if fields.count(field) > 1]:
            raise ClassFileError(rows[0], f"several columns may be the {repeated[0]}. Keep one.")
        return [_headed_entry(row, fields) for row in rows[1:]]
    if "name" in fields[:1] and len(rows) > 1:
        raise ClassFileError(rows[0], f"this may be headings or a class. {ADD_HEADINGS}")
    rows = [[cell for cell in row if cell] or row[:1] for row in rows]
    _check_no_comments([row[0] for row in rows])
    first, second = ([row[n] if n < len(row) else "" for row in rows] for n in (0, 1))
    if all(map(is_whole_number, first)) and all(second) and not all(map(is_whole_number, second)):
        return [_entry(row[1], row[0], row[2:]) for row in rows]
    if all(map(is_whole_number, second)) and starts_counting(second) and not all(map(is_whole_number, first)):
        return [_entry(row[0], row[1], row[2:]) for row in rows]
    if len(rows) == 1:
        raise ClassFileError(rows[0], "this may be one class or several. Put each on a line of its own.")
    for row in rows:
        if is_whole_number(row[0]) and len(row) > 1:
            raise ClassFileError(row, f"this starts with an id, but not all lines are alike. {ADD_HEADINGS}")
    if not all(second) and max(map(len, rows)) == 2:
        row = next(row for row in rows if len(row) == 2)
        raise ClassFileError(row, f"this tab may be a space, or come before a prompt. {ADD_HEADINGS}")
    return [_entry(row[0], None, row[1:]) for row in rows]


def _entry(label: Text, id_: Text | None, prompts: Row) -> Entry:
    for cell in prompts:
        if re.fullmatch(r"[-\d.,% ()\[\]]+|#[0-9a-fA-F]{3,8}", cell):
            raise ClassFileError(cell, f"{shown(cell)} may be an id, a threshold or a prompt. {ADD_HEADINGS}")
    return Entry(label, id_, list(prompts) or None)


def _headed_entry(row: Row, fields: list[str | None]) -> Entry:
    """Columns with other headings are left out. Prompts may run on past the last heading."""
    fields = fields + [fields[-1] if fields[-1] == "prompts" else None] * (len(row) - len(fields))
    cells = [(field, cell) for field, cell in zip(fields, row, strict=False) if cell]
    named, blank = dict(cells), Text("", row[0].line)
    prompts = [cell for field, cell in cells if field == "prompts"]
    id_ = named.get("id", blank) if "id" in fields else None
    return Entry(named.get("name", blank), id_, prompts or None, named.get("conf"))
