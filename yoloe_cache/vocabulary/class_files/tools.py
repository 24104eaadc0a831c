"""What is particular to one labelling tool's files: Roboflow, CVAT, Label Studio and TensorFlow."""

import codecs
import re
from typing import Any
from xml.parsers import expat

from cache_core.texts import MAX_DEPTH, MAX_TEXT_BYTES, MAX_VALUES, Text
from yoloe_cache.vocabulary.class_files.entries import (
    ClassEntry,
    ClassFileError,
    check_count,
    is_whole_number,
)
from yoloe_cache.vocabulary.names import MAX_CLASSES

VOC_LINE = re.compile(r"([^:]+):(?:\d+, ?\d+, ?\d+)?:[^:]*:[^:]*")  # name:colour:parts:actions
CAMVID_LINE = re.compile(r"\d{1,3} \d{1,3} \d{1,3}\s+(.+)")  # red green blue name
PBTXT_TOKEN = re.compile(
    r"""[\s,;]+|\#.*|(?P<open>\w+)\s*(?::\s*)?\{|(?P<close>\})
    |(?P<field>\w+)\s*:\s*(?P<value>"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[-\w.]+)|(?P<other>.)""",
    re.VERBOSE,
)


def without_roboflow_parent(document: Any, text: str) -> Any:
    """Roboflow's category 0 is named after the project.

    It is the parent of the others, and has no objects.
    """
    categories = document.get("categories") if isinstance(document, dict) else None
    if not (isinstance(categories, list) and len(categories) > 1):
        return document
    parent, *others = categories
    is_parent = (
        all(isinstance(category, dict) for category in categories)
        and (parent.get("id"), parent.get("supercategory")) == ("0", "none")
        and all(other.get("supercategory") == parent.get("name") for other in others)
        and not re.search(r'"category_id"\s*:\s*0\b', text)  # A large file's annotations are not parsed.
    )
    return document | {"categories": others} if is_parent else document


def without_database_ids(items: list[Any]) -> list[Any]:
    """CVAT's labels have keys of its database, or none yet. They serve as ids only if all of them can."""
    if not all(isinstance(item, dict) and "attributes" in item for item in items):
        return items
    if all(is_whole_number(item.get("id")) and int(item["id"]) <= MAX_CLASSES for item in items):
        return items
    return [{field: value for field, value in item.items() if field != "id"} for item in items]


def colour_map_entries(lines: list[Text]) -> list[ClassEntry]:
    """Read CVAT's labelmap.txt or label_colors.txt. Any other text gives no classes."""
    rows = [line for line in lines if not line.startswith("#")]
    for pattern in (VOC_LINE, CAMVID_LINE):
        if all(map(pattern.fullmatch, rows)):
            return [ClassEntry(Text(pattern.sub(r"\1", row, 1), row.line)) for row in rows]
    return []


def is_pbtxt(text: str) -> bool:
    return bool(re.search(r"(?m)^[ \t]*item\s*(:\s*)?\{", text[:2000]))


def pbtxt_entries(text: str) -> list[ClassEntry]:
    """Read TensorFlow's label map, whose `name` may be a code such as /m/01g317 beside a `display_name`."""
    entries: list[ClassEntry] = []
    fields: dict[str, Text] = {}
    depth, line = 0, 1
    if text.count("{") > MAX_CLASSES or text.count("\n") + text.count(":") > 2 * MAX_VALUES:
        raise ClassFileError(Text("", 1), f"there are more than {MAX_CLASSES:,} items, which is the limit.")
    for token in PBTXT_TOKEN.finditer(text):
        depth += bool(token["open"]) - bool(token["close"])
        if token["other"] or not 0 <= depth <= MAX_DEPTH:
            raise ClassFileError(Text("", line), "expected item { id: 1 name: 'cat' }.")
        if token["field"] and depth == 1:
            fields[token["field"]] = _unquoted(Text(token["value"], line))
        elif token["close"] and not depth:
            blank = Text("", line)
            entries.append(
                ClassEntry(fields.get("display_name") or fields.get("name", blank), fields.get("id", blank))
            )
            fields = {}
        line += token[0].count("\n")
    if depth:
        raise ClassFileError(Text("", line), "the last item has no closing brace.")
    return entries


def _unquoted(value: Text) -> Text:
    if value[0] not in "\"'":
        return value
    try:  # Protocol buffers escape the bytes of UTF-8.
        return Text(
            codecs.decode(value[1:-1].encode(), "unicode_escape").encode("latin-1").decode(), value.line
        )
    except UnicodeError as error:
        raise ClassFileError(value, "this name has an escape that is not UTF-8.") from error


def xml_entries(text: str) -> list[ClassEntry]:
    """Read Label Studio's labelling config, or the labels at the top of CVAT's annotations.xml."""
    return _XmlLabels().read(text)


class _XmlLabels:
    def __init__(self) -> None:
        self._entries: list[ClassEntry] = []
        self._path: list[str] = []
        self._characters: list[str] = []
        self._elements = 0
        self._parser = expat.ParserCreate()
        self._parser.StartElementHandler, self._parser.EndElementHandler = self._start, self._end
        self._parser.CharacterDataHandler = self._characters.append
        self._parser.EntityDeclHandler = self._refuse_entity

    def read(self, text: str) -> list[ClassEntry]:
        labels, end_of_meta, _ = text[:MAX_TEXT_BYTES].partition("</meta>")  # CVAT's annotations follow.
        if not end_of_meta and len(text) > MAX_TEXT_BYTES:
            raise ClassFileError(
                self._here(), "this is over the limit of size for labels without annotations."
            )
        try:
            self._parser.Parse(labels, not end_of_meta)
        except expat.ExpatError as error:
            cause = f"this is not XML: {expat.ErrorString(error.code)}."
            raise ClassFileError(Text("", error.lineno), cause) from error
        # One label may be offered by several tools, such as boxes and polygons.
        return list(dict.fromkeys(self._entries))

    def _here(self, value: str = "") -> Text:
        return Text(value, self._parser.CurrentLineNumber)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._path.append(tag)
        self._characters.clear()
        self._elements += 1
        if len(self._path) > MAX_DEPTH or self._elements > MAX_VALUES:
            cause = f"this is over the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} elements."
            raise ClassFileError(self._here(), cause)
        if tag == "Label" and "value" in attributes:
            self._add(ClassEntry(self._here(attributes["value"]), attributes.get("category")))

    def _end(self, tag: str) -> None:
        if self._path[-3:] == ["labels", "label", "name"]:
            self._add(ClassEntry(self._here("".join(self._characters))))
        elif self._path[-3:] == ["labels", "label", "parent"] and "".join(self._characters).strip():
            del self._entries[-1:]  # A point of a skeleton.
        self._path.pop()

    def _add(self, entry: ClassEntry) -> None:
        self._entries.append(entry)
        check_count(self._entries, entry.label)

    def _refuse_entity(self, *_: object) -> None:
        raise ClassFileError(self._here(), "entities are not read, because they can expand without limit.")
