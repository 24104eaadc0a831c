"""Lists of sources, a path a line, in a file or on standard input."""

import codecs
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from cache_core.budget import MB
from cache_core.files import user_path

STDIN = "-"
LIST_SUFFIXES = (".txt", ".lst", ".list")
MAX_LIST_BYTES = 500 * MB
_ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)

OnSkip = Callable[[str, str], None]  # Gets a path, and why it is passed over.


def expand_lists(given: Iterable[str], on_skip: OnSkip) -> Iterator[str]:
    for text in given:
        refuse_address(text)
        path = user_path(text)
        if text == STDIN:
            yield from _paths(sys.stdin.buffer.read(MAX_LIST_BYTES + 1), "standard input", Path(), on_skip)
        elif path.suffix.lower() in LIST_SUFFIXES and path.is_file():
            with path.open("rb") as file:
                yield from _paths(file.read(MAX_LIST_BYTES + 1), text, path.parent, on_skip)
        else:
            yield text


def as_list(paths: list[str]) -> bytes:
    """Return absolute paths as a list that reads back the same. It has NULs if a name holds a line break."""
    end = b"\0" if any("\n" in path or "\r" in path for path in paths) else b"\n"
    return b"".join(os.fsencode(path) + end for path in paths)


def refuse_address(text: str, where: str = "A source") -> None:
    """Refuse a URL in place of a path, without quoting it: a camera's often holds a password."""
    if (address := _ADDRESS.match(text)) and not _may_exist(Path(text)):
        remedy = "Give its path" if address[1].lower() == "file" else "Download or record it first"
        raise ValueError(f"{where} is an address ({address[0]}…), but only files are read. {remedy}.")


def _paths(content: bytes, title: str, folder: Path, on_skip: OnSkip) -> list[str]:
    if len(content) > MAX_LIST_BYTES:
        raise ValueError(f"The list in {title} is over the limit of {MAX_LIST_BYTES // MB} MB.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"The list in {title} is UTF-16. Save it as UTF-8.")
    text = os.fsdecode(content)  # As files' names are, which need not be UTF-8.
    paths, missing = [], []
    for number, line in enumerate(re.split("\0" if "\0" in text else r"\r\n|[\r\n]", text), 1):
        typed = line.replace("\ufeff", "").strip()
        if not typed:
            continue
        if path := _locate(line, typed, folder, f"{title}, line {number}"):
            paths.append(path)
        elif not typed.startswith("#"):
            refuse_address(typed.strip("\"'"), f"Line {number} of {title}")
            missing.append((typed, f"it does not exist ({title}, line {number})"))
    if not paths:
        example = f", such as {missing[0][0][:200]!r}," if missing else ""
        raise ValueError(f"No line of {title}{example} is a file or a folder. A list has one path a line.")
    for typed, cause in missing:
        on_skip(typed, cause)
    return paths


def _locate(line: str, typed: str, folder: Path, where: str) -> str | None:
    """Find a listed path from the current folder or, as in Ultralytics' lists, from the list's own."""
    unquoted = typed[1:-1] if typed[0] == typed[-1] and typed[0] in "\"'" else typed
    for spelling in filter(
        None, dict.fromkeys([line, line.replace("\ufeff", ""), typed, unquoted, unquoted.replace("\\", "/")])
    ):
        path = user_path(spelling)
        found = [candidate for candidate in dict.fromkeys([path, folder / path]) if _may_exist(candidate)]
        if len(found) > 1 and found[0].resolve() != found[1].resolve():
            raise ValueError(f"{where} may mean {found[0]} or {found[1]}. Run from the list's folder.")
        if found:
            return str(found[0].absolute() if str(found[0]).startswith("~") else found[0])
    return None


def _may_exist(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, PermissionError)  # Reading it will say so.
    return True
