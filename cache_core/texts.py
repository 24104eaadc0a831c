"""Reading the text files that people write, with errors that name the line."""

import re
import reprlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from cache_core.budget import MB

MAX_TEXT_BYTES = 16 * MB
MAX_ITEMS = 100_000  # In one list or mapping.
MAX_VALUES = 600_000  # In one file.
MAX_DEPTH = 50
_PLAINER = {"found invalid Unicode character escape code": "it has an escape that is no character"}
_HASH_AND_WORD = re.compile(r"[ \t]+#[^\s#]\S{0,40}")


class Text(str):
    """A string that knows its line."""

    line: int
    is_quoted = False
    cut_off = ""  # The " #5" of `Order #5`, where YAML sees a comment.

    def __new__(cls, value: str, line: int) -> Self:
        text = super().__new__(cls, value)
        text.line = line
        return text


def read_text(file: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    if file.stat().st_size > max_bytes:
        raise ValueError(f"{file} is over the limit of {max_bytes // MB} MB.")
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ValueError(f"{file}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def load_yaml(text: str, file: Path) -> Any:
    """Every scalar is a `Text` as it was typed, so `no` and `10` don't become a boolean and a number.

    The limits count an alias as all that it stands for, so the result is always safe to walk or to print.
    """
    data = text.encode()
    try:
        return _Builder(text, yaml.CBaseLoader(data)).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = _PLAINER.get(str(error.problem), error.problem)
        raise ValueError(f"{file}, line {line}: this YAML can't be read: {problem}.") from error
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ValueError(f"{file}, line {line}: YAML allows no control character.") from error


class _Anchored(NamedTuple):
    value: Any
    values: int
    characters: int
    height: int


class _Builder:
    """Builds from the parser's events, because PyYAML's loaders parse a whole file before one can object."""

    def __init__(self, text: str, parser: Any) -> None:
        self._text, self._next = text, parser.get_event
        self._anchors: dict[str, _Anchored] = {}
        self._values = self._characters = 0

    def document(self) -> Any:
        self._next()  # The stream's start.
        if isinstance(self._next(), yaml.StreamEndEvent):
            return None
        value, _ = self._value(self._next(), 0)
        self._next()  # The document's end.
        if not isinstance(event := self._next(), yaml.StreamEndEvent):
            raise _problem(event, "a second document starts here")
        return value

    def _value(self, event: Any, depth: int) -> tuple[Any, int]:
        """Return a node's value, and the number of levels in it."""
        values, characters = self._values, self._characters
        if isinstance(event, yaml.ScalarEvent):
            value, height = self._scalar(event), 0
        elif isinstance(event, yaml.AliasEvent):
            value, height = self._alias(event)
        else:
            value, height = self._collection(event, depth) if depth < MAX_DEPTH else (None, 1)
        if depth + height > MAX_DEPTH:
            raise _problem(event, f"it is nested too deeply. The limit is {MAX_DEPTH} levels")
        if self._values > MAX_VALUES:
            raise _problem(event, f"it has more than {MAX_VALUES:,} values, counting what aliases repeat")
        if self._characters > MAX_TEXT_BYTES:
            raise _problem(event, f"aliases take it past its limit of {MAX_TEXT_BYTES // MB} MB")
        if event.anchor:
            sizes = self._values - values, self._characters - characters
            self._anchors[event.anchor] = _Anchored(value, *sizes, height)
        return value, height

    def _scalar(self, event: Any) -> Any:
        if event.tag and event.tag.startswith("!") and event.tag != "!":  # As in `!include notes.txt`.
            raise _problem(event, f"the tag {event.tag} has no meaning here. If it is text, put it in quotes")
        text = Text(event.value, event.start_mark.line + 1)
        if event.style:
            text.is_quoted = True
        elif comment := _HASH_AND_WORD.match(self._text, event.end_mark.index):
            text.cut_off = comment[0]
        self._values += 1
        self._characters += len(text)
        return text

    def _alias(self, event: Any) -> tuple[Any, int]:
        if (anchored := self._anchors.get(event.anchor)) is None:
            raise _problem(event, "this alias names nothing above it. If it is text, put it in quotes")
        self._values += anchored.values
        self._characters += anchored.characters
        return anchored.value, anchored.height

    def _collection(self, start: Any, depth: int) -> tuple[Any, int]:
        self._values += 1
        items: Any = {} if isinstance(start, yaml.MappingStartEvent) else []
        tallest = 0
        while not isinstance(event := self._next(), yaml.CollectionEndEvent):
            if len(items) == MAX_ITEMS:
                raise _problem(event, f"there are more than {MAX_ITEMS:,} items, which is the limit")
            item, height = self._value(event, depth + 1)
            if isinstance(items, list):
                items.append(item)
            elif not isinstance(item, str):
                raise _problem(event, "a key must be text. If this is text, put it in quotes")
            elif item in items:  # YAML would silently keep the last.
                raise _problem(event, f"{reprlib.repr(str(item))} is listed twice")
            else:
                items[item], height = self._value(self._next(), depth + 1)
            tallest = max(tallest, height)
        return items, tallest + 1


def _problem(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
