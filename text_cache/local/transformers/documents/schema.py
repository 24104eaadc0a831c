"""`Schema`: the modules that prompts may be built from, in their order."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from cache_core.budget import MB
from cache_core.files import user_path
from cache_core.texts import MAX_TEXT_BYTES, Text, load_yaml, read_text
from text_cache.local.transformers.documents.verbatim import check_verbatim

MAX_MODULES = 10_000


class Slot(NamedTuple):
    name: str
    tokens: int


@dataclass(frozen=True)
class Module:
    name: str
    parts: tuple[str | Slot, ...]
    place: str  # The alternatives of a union share its name here. Any other module has its own.

    @property
    def slots(self) -> list[Slot]:
        return [part for part in self.parts if isinstance(part, Slot)]


class Schema:
    """Named modules, in the order in which a prompt has them.

    A module is its text, or a mapping with `text` or `file` and perhaps `slots`: for each `{name}` in the
    text, the most tokens that its value may have. A union is `{"one_of": {name: module, ...}}`.
    """

    def __init__(self, modules: Mapping[str, Any], *, _file: Path | None = None) -> None:
        if _file is None and isinstance(modules, str | os.PathLike):
            raise TypeError("Schema takes a mapping. To read a file, use Schema.load(path).")
        self._modules = _Reader(_file).read(modules)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a schema from a YAML file. A module's `file` is relative to it."""
        file = user_path(path)
        source = read_text(file)
        schema = cls(load_yaml(source, file), _file=file)
        check_verbatim(source, file)
        return schema

    @property
    def names(self) -> list[str]:
        """The names that a prompt may use."""
        return list(self._modules)


def modules_of(schema: Schema) -> list[Module]:
    return list(schema._modules.values())


def select(schema: Schema, use: Iterable[str], slots: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Check a prompt's modules and slot values, and return them with the modules in the schema's order."""
    if isinstance(use, str):
        raise TypeError(f"`use` is a list of names, such as [{use!r}].")
    if not isinstance(slots, Mapping):
        raise TypeError(f"`slots` maps names to values, and is not a {type(slots).__name__}.")
    chosen: dict[str, Module] = {}
    for name in map(_normal, use):
        if (module := schema._modules.get(name)) is None:
            if alternatives := [module.name for module in modules_of(schema) if module.place == name]:
                raise ValueError(f"{name!r} is a union. Use one of: {_listed(alternatives)}.")
            raise ValueError(f"The schema has no module {name!r}. It has: {_listed(schema.names)}.")
        if (rival := chosen.setdefault(module.place, module)) is not module:
            raise ValueError(f"{rival.name!r} and {name!r} are alternatives in {module.place!r}. Use one.")
    owners = {slot.name: module.name for module in chosen.values() for slot in module.slots}
    values = {_normal(name): value for name, value in slots.items()}
    for name in values:
        if name not in owners:
            raise ValueError(f"No module in use has a slot {name!r}. They have: {_listed(list(owners))}.")
    for name, owner in owners.items():
        if name not in values:
            raise ValueError(f"The slot {name!r} of {owner!r} needs a value, even if an empty one.")
    used = {module.name for module in chosen.values()}
    return [name for name in schema.names if name in used], values


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", str(name)).strip()


def _listed(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "") or "none"


class _Reader:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._modules: dict[str, Module] = {}
        self._names: set[str] = set()
        self._characters = 0

    def read(self, entries: Any) -> dict[str, Module]:
        if not isinstance(entries, Mapping) or not entries:
            raise ValueError(f"{self._file or 'A schema'} must map each module's name to its text.")
        for key, entry in entries.items():
            place = self._claim(key)
            if not (isinstance(entry, Mapping) and "one_of" in entry):
                self._add(key, entry, place)
            elif len(entry) > 1 or not isinstance(entry["one_of"], Mapping) or not entry["one_of"]:
                raise self._error(key, "is a union, so it has only one_of, which maps names to modules")
            else:
                for alternative, module in entry["one_of"].items():
                    self._claim(alternative)
                    self._add(alternative, module, place)
        return self._modules

    def _claim(self, key: Any) -> str:
        if not isinstance(key, str) or not _normal(key) or "," in key:
            raise self._error(key, "can't be a name. A name is text without a comma")
        if (name := _normal(key)) in self._names:
            raise self._error(key, "is listed twice")
        if len(self._names) >= MAX_MODULES:
            raise self._error(key, f"is past the limit of {MAX_MODULES:,} modules")
        self._names.add(name)
        return name

    def _add(self, key: str, entry: Any, place: str) -> None:
        fields = entry if isinstance(entry, Mapping) else {"text": entry}
        if fields.keys() - {"slots"} not in ({"text"}, {"file"}):
            given = _listed(list(map(str, fields)))
            raise self._error(key, f"needs text or file, and may have slots. It has: {given}")
        text = fields["text"] if "text" in fields else self._text_in(key, fields["file"])
        if isinstance(text, list):
            raise self._error(key, "is a list. If the brackets are text, put it in quotes")
        if not isinstance(text, str) or not text.strip():
            raise self._error(key, "has no text")
        self._characters += len(text)
        if self._characters > MAX_TEXT_BYTES:
            raise self._error(key, f"takes the schema past its limit of {MAX_TEXT_BYTES // MB} MB")
        self._modules[_normal(key)] = Module(_normal(key), self._parts(key, text.strip(), fields), place)

    def _text_in(self, key: str, name: Any) -> str:
        if not isinstance(name, str | os.PathLike):
            raise self._error(key, "needs one path as its file")
        file = (self._file.parent if self._file else Path()) / user_path(name)
        if not file.is_file():
            raise self._error(key, f"names {file}, which is not a file")
        return read_text(file)

    def _parts(self, key: str, text: str, fields: Mapping[str, Any]) -> tuple[str | Slot, ...]:
        lengths = fields.get("slots", {})
        if not isinstance(lengths, Mapping):
            raise self._error(key, "needs slots that map a name to a number of tokens")
        slots = {}
        for name, tokens in lengths.items():
            if not re.fullmatch(r"[1-9][0-9]{0,8}", str(tokens)):
                raise self._error(key, f"needs a number of tokens from 1 up for the slot {name!r}")
            slots[_normal(name)] = Slot(_normal(name), int(tokens))
        # Any other braces are text, as in JSON and code.
        pieces = re.split(r"(\{[^{}]*\})", text)
        parts = [slots.get(_normal(p[1:-1]), p) if index % 2 else p for index, p in enumerate(pieces)]
        for slot in slots.values():
            if slot not in parts:
                raise self._error(key, f"has a slot {slot.name!r}, but no {{{slot.name}}} in its text")
        return _joined(parts)

    def _error(self, key: object, problem: str) -> ValueError:
        where = f"{self._file}, line {key.line}: " if isinstance(key, Text) else ""
        return ValueError(f"{where}{key!r} {problem}.")


def _joined(parts: list[str | Slot]) -> tuple[str | Slot, ...]:
    """Merge neighbouring texts, so that texts and slots alternate and a text is at both ends."""
    joined: list[str | Slot] = []
    texts: list[str] = []
    for part in parts:
        if isinstance(part, Slot):
            joined += ["".join(texts), part]
            texts = []
        else:
            texts.append(part)
    return (*joined, "".join(texts))
