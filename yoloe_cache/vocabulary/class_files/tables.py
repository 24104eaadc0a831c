"""Classes in columns, as spreadsheets save them and as people type them."""

import csv
import io
import re
from collections.abc import Iterable
from decimal import Decimal

from cache_core.texts import MAX_VALUES, Text
from yoloe_cache.vocabulary.class_files.entries import (
    ClassEntry,
    ClassFileError,
    Doubt,
    is_whole_number,
    shown,
    starts_counting,
)
from yoloe_cache.vocabulary.names import tidy

HEADINGS = {
    "id": r"((class|label|category)[ _-]?)?(id|idx|index)|#",
    "name": r"((class|label|category|display)[ _-]?)?names?|class(es)?|labels?|category",
    "prompts": r"(prompt|synonym|text)s?[ _-]?\d*",
    "conf": r"(conf|confidence)([ _-]?threshold)?|threshold",
}
ADD_HEADINGS = "Name the columns in a row above the classes: id, name, prompt or conf."
DELIMITERS = "\t,;|"
SPREADSHEET_SUFFIXES = (".csv", ".tsv")
MAX_TITLE_ROWS = 20
TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum")
RULE = re.compile(r"|[-=:+]{3,}|```\w*")  # Such as Markdown's.
Row = list[Text]
Fields = list[str | None]


def find_delimiter(lines: list[Text], suffix: str) -> str | None:
    """Names may hold commas and semicolons, so in plain text those part columns only under headings."""
    top = lines[: MAX_TITLE_ROWS + 1]
    for line in top:
        for delimiter in DELIMITERS:
            if _are_headings(map(_heading, line.split(delimiter, 100))):
                return delimiter
        words = [_heading(word) for word in line.split(maxsplit=100)]
        if all(words) and _are_headings(words) and not _heading(line) and {"id", "conf"} & set(words):
            raise ClassFileError(line, "these look like headings. Put tabs or commas between the columns.")
    if suffix == ".csv":
        unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines[: 2 * MAX_TITLE_ROWS]]
        # The rarer wins a tie.
        counts = {separator: sum(separator in line for line in unquoted) for separator in "\t;|,"}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else ","
    if suffix == ".tsv" or any("\t" in line for line in lines):
        return "\t"
    for delimiter in ",;":  # Such as "name,colour", which `table_entries` asks about.
        for start, line in enumerate(top[:-1]):
            is_parted = all(delimiter in row for row in lines[start : start + 3])
            if is_parted and "name" in map(_heading, line.split(delimiter, 100)):
                return delimiter
    return None


def table_entries(text: str, delimiter: str, suffix: str, doubts: list[Doubt]) -> list[ClassEntry]:
    rows = _rows(text, delimiter)
    if (start := _find_headings(rows, suffix)) is None:
        return _unheaded_entries(rows) if rows else []
    headings, fields = rows[start], _fields(rows[start])
    if repeated := [field for field in ("id", "name", "conf") if fields.count(field) > 1]:
        raise ClassFileError(headings, f"several columns may be the {repeated[0]}. Keep one.")
    for row in rows[:start]:
        cells = dict(zip(fields, row, strict=False))
        if is_whole_number(cells.get("id")) and cells.get("name"):
            raise ClassFileError(row, "this class is above the headings. Move it below them.")
    if start and not {"id", "conf"} & set(fields) and (_width(headings) == 1 or not _says_name(headings)):
        doubts.append((headings, "this is read as headings, and what is above it as a title."))
    # Headings come again where tables were joined.
    body = [row for row in rows[start + 1 :] if row != headings or _width(row) == 1]
    entries = [_headed_entry(row, fields) for row in body]
    if entries and _width(headings) > 1 and TOTAL.fullmatch(label := entries[-1].label):
        doubts.append((label, f"{shown(label)} is read as a class. If it is a row of sums, remove it."))
    return entries


def check_no_comments(lines: list[Text]) -> None:
    for line in lines:
        if line.startswith("#"):
            raise ClassFileError(line, "this may be a comment or a name. Remove it, or use a YAML file.")


def _rows(text: str, delimiter: str) -> list[Row]:
    """Return the rows that hold something other than a rule."""
    if text.count(delimiter) > MAX_VALUES:
        raise ClassFileError(Text("", 1), f"there are more than {MAX_VALUES:,} cells, which is the limit.")
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=delimiter, skipinitialspace=True)
    rows, line, last = [], 1, text.count("\n") + 1
    try:
        for cells in reader:
            # A cell may hold a line break, but one that holds whole rows comes of a stray quote.
            if any(delimiter in cell.partition("\n")[2] for cell in cells) or reader.line_num > max(
                line, last
            ):
                raise ClassFileError(Text("", line), "a quote here is not closed on its line.")
            if not all(RULE.fullmatch(tidy(cell)) for cell in cells):
                rows.append([Text(tidy(cell), line) for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise ClassFileError(Text("", line), f"this row can't be read: {error}.") from error
    return rows


def _heading(cell: str) -> str | None:
    words = tidy(cell[:100]).strip(' "*:')
    return next(
        (field for field, known in HEADINGS.items() if re.fullmatch(known, words, re.IGNORECASE)), None
    )


def _fields(row: Row) -> Fields:
    return [_heading(cell) for cell in row]


def _are_headings(fields: Iterable[str | None]) -> bool:
    known = set(fields) - {None}
    return "name" in known and len(known) > 1


def _find_headings(rows: list[Row], suffix: str) -> int | None:
    top = [_fields(row) for row in rows[: MAX_TITLE_ROWS + 1]]
    for start, fields in enumerate(top):
        if _are_headings(fields):
            return start
    # One known word may also be a class, as "label" is. It is a heading if it opens the table.
    for start, (row, fields) in enumerate(zip(rows, top, strict=False)):
        if "name" in fields:
            is_set_apart = start == 0 or _width(row) > 1 or row[0].line > rows[start - 1][0].line + 1
            if is_set_apart and suffix in SPREADSHEET_SUFFIXES:
                return start
            if is_set_apart or _says_name(row) or (start, suffix) == (1, ".csv"):
                raise ClassFileError(row, f"this may be headings or a class. {ADD_HEADINGS}")
        if _width(row) > 1:
            break
    return None


def _says_name(headings: Row) -> bool:
    """Unlike "label" and "text", such a row is hardly a class and its prompt."""
    return any("name" in cell.lower() for cell in headings if _heading(cell))


def _width(row: Row) -> int:
    return sum(map(bool, row))


def _unheaded_entries(rows: list[Row]) -> list[ClassEntry]:
    rows = [[cell for cell in row if cell] for row in rows]
    check_no_comments([row[0] for row in rows])
    first, second = ([_plain_id(row[n]) if n < len(row) else "" for row in rows] for n in (0, 1))
    if all(map(is_whole_number, first)) and all(second) and not all(map(is_whole_number, second)):
        return [_entry(row[1], _plain_id(row[0]), row[2:]) for row in rows]
    if all(map(is_whole_number, second)) and starts_counting(second) and not all(map(is_whole_number, first)):
        return [_entry(row[0], _plain_id(row[1]), row[2:]) for row in rows]
    if len(rows) == 1 and len(rows[0]) > 1:
        raise ClassFileError(rows[0], "this may be one class or several. Put each on a line of its own.")
    for row in rows:
        if re.fullmatch(r"-?\d[\d.,]*([eE][-+]\d+)?", row[0]) and len(row) > 1:
            raise ClassFileError(row, f"this starts with an id, but not all lines are alike. {ADD_HEADINGS}")
    if not all(second) and max(map(len, rows)) == 2:
        row = next(row for row in rows if len(row) == 2)
        raise ClassFileError(
            row, f"this may be a space or comma in a name, or a label and a prompt. {ADD_HEADINGS}"
        )
    return [_entry(row[0], None, row[1:]) for row in rows]


def _entry(label: Text, id_: Text | None, prompts: Row) -> ClassEntry:
    for cell in prompts:
        if re.fullmatch(r"[-\d.,% ()\[\]]+|#[0-9a-fA-F]{3,8}", cell):
            raise ClassFileError(cell, f"{shown(cell)} may be an id, a threshold or a prompt. {ADD_HEADINGS}")
    return ClassEntry(label, id_, list(prompts) or None)


def _headed_entry(row: Row, fields: Fields) -> ClassEntry:
    """Columns with other headings are left out. Prompts may run on past the last heading."""
    if fields[-1] == "prompts":
        fields = fields + fields[-1:] * (len(row) - len(fields))
    elif extra := [cell for cell in row[len(fields) :] if cell]:
        cause = f"{shown(extra[0])} has no heading. Give it one, or put quotes around a value with a comma."
        raise ClassFileError(row, cause)
    cells = [(field, cell) for field, cell in zip(fields, row, strict=False) if cell]
    named, blank = dict(cells), Text("", row[0].line)
    prompts = [cell for field, cell in cells if field == "prompts"]
    id_ = _plain_id(named.get("id", blank)) if "id" in fields else None
    conf = _plain_fraction(named["conf"]) if "conf" in named else None
    return ClassEntry(named.get("name", blank), id_, prompts or None, conf)


def _plain_id(cell: Text) -> Text:
    """Spreadsheets and pandas may write 7 as 7.0."""
    match = re.fullmatch(r"(\d+)[.,]00?", cell)
    return Text(match[1], cell.line) if match else cell


def _plain_fraction(cell: str) -> str:
    """A threshold is at most 1, so its comma can only be a decimal one."""
    if match := re.fullmatch(r"(\d{0,3}[.,]?\d{1,20}) ?(%?)", cell):
        return str(Decimal(match[1].replace(",", ".")) / (100 if match[2] else 1))
    return cell
