"""Refusing YAML that would give a module another text than the one its author sees."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

_COMMENT = re.compile(r"[ \t]+#")
_NEXT_LINE_COMMENT = re.compile(r"(?:[ \t]*\n)*([ \t]*)#")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_USUAL_ESCAPES = 'ntuUx"\\/ \n'
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\[^\\]")


def check_verbatim(source: str, file: Path) -> None:
    """Refuse a text that YAML would alter. The source must have passed `load_yaml`."""
    events = list(yaml.parse(source.encode(), yaml.CBaseLoader))
    aliases = {event.anchor for event in events if isinstance(event, yaml.AliasEvent)}
    for keys, value in _values(events):
        is_setting = len(keys) > 1 and keys[-2].value != "one_of" and keys[-1].value == "file"
        is_setting |= len(keys) > 2 and keys[-2].value == "slots"
        if not is_setting and (problem := _problem(source, keys[-1], value, aliases)):
            name = keys[-2] if len(keys) > 1 and keys[-1].value == "text" else keys[-1]
            raise ValueError(f"{file}, line {name.start_mark.line + 1}: {name.value!r} {problem}.")


def _values(events: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    """Yield each scalar value with the keys that lead to it. A valid schema has no lists."""
    keys: list[Any] = []  # For each open mapping, the key that awaits its value, or None.
    for event in events:
        if isinstance(event, yaml.MappingStartEvent):
            keys.append(None)
        elif isinstance(event, yaml.MappingEndEvent):
            keys.pop()
            keys[-1:] = [None] if keys else []
        elif isinstance(event, yaml.NodeEvent) and keys[-1] is None:
            keys[-1] = event
        elif isinstance(event, yaml.NodeEvent):
            if all(isinstance(node, yaml.ScalarEvent) for node in (*keys, event)):
                yield keys, event
            keys[-1] = None


def _problem(source: str, key: Any, value: Any, aliases: set[str | None]) -> str | None:
    start, end = value.start_mark.index, value.end_mark.index
    if value.style == '"':
        typed = source[start:end]
        if _WINDOWS_PATH.search(typed) or any(
            escape not in _USUAL_ESCAPES for escape in _ESCAPE.findall(typed)
        ):
            return "has a backslash that YAML reads as an escape. Double it, or write the text under `|`"
    if value.style in ("'", '"'):
        if source[end : end + 1] == "#":
            return "ends at a # just after a quote. Write the text under `|`"
        return None
    below = _NEXT_LINE_COMMENT.match(source, end)
    if (not value.style and _COMMENT.match(source, end)) or (below and len(below[1]) > key.start_mark.column):
        return "ends at a #. Put the text in quotes or evenly under `|`, or the comment on a line above"
    if value.style:
        return None
    if "#" in source[key.end_mark.index : start].partition("\n")[0]:
        return "starts with a #, which YAML drops. Put the text in quotes, or the comment on a line above"
    if value.tag not in (None, "tag:yaml.org,2002:str") or (value.anchor and value.anchor not in aliases):
        return f"starts with {source[start]}, so YAML drops its first word. Put the text in quotes"
    return None
