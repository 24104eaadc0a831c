"""Reading the text files that people write, with errors that name the line."""

import re
from pathlib import Path
from typing import Any, Self

import yaml

from cache_core.budget import MB

MAX_TEXT_BYTES = 16 * MB
_HASH_AND_WORD = re.compile(r"[ \t]+#[^\s#]")


class Text(str):
    """A string that knows its line."""

    line: int
    is_cut_by_hash = False  # As in `Order #5`, where YAML sees a comment.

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


class _Loader(yaml.BaseLoader):
    def construct_scalar(self, node: Any) -> Text:
        if node.tag.startswith("!"):  # It would be dropped silently, as in `!include notes.txt`.
            problem = f"the tag {node.tag} has no meaning here. If it is text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        text, end = Text(super().construct_scalar(node), node.start_mark.line + 1), node.end_mark
        text.is_cut_by_hash = not node.style and bool(_HASH_AND_WORD.match(end.buffer, end.pointer))
        return text

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:  # YAML would silently keep the last.
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is listed twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return mapping


def load_yaml(text: str, file: Path) -> Any:
    """Every scalar is a `Text` as it was typed, so `no` and `10` don't become a boolean and a number."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{file}, line {line}: this YAML can't be read: {error.problem}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{file}, line {line}: YAML allows no control character.") from error
    except (OverflowError, ValueError) as error:
        raise ValueError(f"{file} has a \\U escape that is no character.") from error
    except RecursionError as error:
        raise ValueError(f"{file} is nested too deeply.") from error
