"""Reading the files in which people keep their classes. Needs no torch."""

import json
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from cache_core.budget import MB
from cache_core.files import user_path
from cache_core.texts import MAX_TEXT_BYTES, Text, load_yaml, read_text
from yoloe_cache.vocabulary.names import MAX_CLASSES, checked_names
from yoloe_cache.vocabulary.prompts import Classes, read_prompts

MAX_JSON_BYTES = 500 * MB  # A COCO file has its annotations too.
DATASET_KEYS = {"path", "train", "val", "test", "nc"}
YAML_NULLS = ("null", "Null", "NULL", "~")  # What programs write for a label that has no prompt of its own.


def read_classes(file: str | os.PathLike[str]) -> Classes:
    """The labels, prompts and ids in a .txt, .yaml or .json file, for any argument that takes classes.

    Raises a ValueError with the file, the line and the cause.
    """
    file = user_path(file)
    reader = _Reader(file)
    suffix = file.suffix.lower()
    if suffix in (".yaml", ".yml"):
        reader.add_document(load_yaml(reader.text, file))
    elif suffix == ".json":
        reader.add_json()
    elif suffix in (".txt", ".names", ".labels", ""):
        reader.add_lines()
    else:
        raise ValueError(f"{file}: classes come in a .txt, .yaml or .json file, not {suffix}.")
    return reader.classes()


def tidy(name: str) -> str:
    visible = name.replace("\u200b", "").replace("\ufeff", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


class _Reader:
    def __init__(self, file: Path) -> None:
        self.file = file
        limit = MAX_JSON_BYTES if file.suffix.lower() == ".json" else MAX_TEXT_BYTES
        self.text = read_text(file, limit).replace("\u00a0", " ")  # Pasted, it may even be an indent.
        self._labels: dict[int, str] = {}
        self._prompts: dict[str, list[Any]] = {}
        self._seen: set[str] = set()
        self._count = 0

    def classes(self) -> Classes:
        if not self._labels:
            raise ValueError(f"{self.file} has no classes.")
        ids = sorted(self._labels)
        return Classes({self._labels[id_]: self._prompts[self._labels[id_]] for id_ in ids}, ids)

    def add_lines(self) -> None:
        lines = [Text(line, n) for n, line in enumerate(self.text.split("\n"), 1) if tidy(line)]
        if len(lines) == 1 and re.search("[,;]", lines[0]):
            raise self._error(
                lines[0], "this may be one name or several. Put each name on a line of its own."
            )
        numbered = [re.match(r"\s*(\d{1,6})[:.,;)\s]\s*\S", line) for line in lines[:3]]
        if len(lines) > 1 and [n and int(n[1]) for n in numbered] in (
            [0, 1, 2][: len(lines)],
            [1, 2, 3][: len(lines)],
        ):
            raise self._error(
                lines[0], "the lines look numbered. Drop the numbers, or use a YAML file with names."
            )
        for line in lines:
            if line.lstrip().startswith("#"):
                raise self._error(line, "this may be a comment or a name. Remove it, or use a YAML file.")
            self._add(line)

    def add_json(self) -> None:
        try:
            document = json.loads(self.text, parse_int=str, parse_float=str, object_pairs_hook=self._mapping)
        except json.JSONDecodeError as error:
            raise ValueError(f"{self.file}, line {error.lineno}: this is not JSON: {error.msg}.") from error
        except RecursionError as error:
            raise ValueError(f"{self.file} is nested too deeply.") from error
        self.add_document(document)

    def add_document(self, document: Any) -> None:
        if isinstance(document, list):
            self._add_list(document)
        elif not isinstance(document, dict):
            if document:
                raise self._error(document, "expected a list of names, or labels with their prompts.")
        elif isinstance(document.get("categories"), list):
            if len(document) > 1 and any(isinstance(item, str) for item in document["categories"]):
                key = next(key for key in document if key == "categories")
                raise self._error(
                    key, "categories may be the classes or a label. Keep it alone, or rename it."
                )
            self._add_list(document["categories"])
        elif "names" in document:
            self._add_dataset(document)
        elif {"train", "val"} <= document.keys():
            raise self._error(document, "this dataset has no names.")
        elif all(key.isdecimal() for key in document) and document.keys() & {"0", "1"}:
            raise self._error(document, "these numbers may be ids or labels. For ids, put them under names.")
        else:
            for label, value in document.items():
                prompt = label if not value or value in YAML_NULLS else value
                self._add(label, prompts=value if isinstance(value, list) else [prompt])

    def _mapping(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):  # JSON would silently keep the last.
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise self._error(key, f"{key!r} is listed twice.")
        return mapping

    def _add_list(self, items: list[Any]) -> None:
        for item in items:
            if isinstance(item, dict) and {"id", "name"} <= item.keys():
                self._add(item["name"], item["id"])
            else:
                self._add(item)

    def _add_dataset(self, document: dict[str, Any]) -> None:
        names, key = document["names"], next(key for key in document if key == "names")
        if len(document) > 1 and not document.keys() & DATASET_KEYS:
            raise self._error(
                key, "names may be a dataset's classes or a label. Keep it alone, or rename it."
            )
        if isinstance(names, dict):
            for id_, name in names.items():
                self._add(name, id_)
        elif isinstance(names, list):
            self._add_list(names)
        else:
            raise self._error(key, "names must be a list, or a name for each id.")
        if (count := document.get("nc")) and count != str(len(names)):
            raise self._error(count, f"nc is {count}, but there are {len(names)} names.")

    def _add(self, typed: Any, id_: Any = None, prompts: list[Any] | None = None) -> None:
        label = self._name(typed)
        if label in self._prompts:
            raise self._error(typed, f"{label!r} is listed twice.")
        if id_ is not None and not (re.fullmatch(r"\d{1,9}", str(id_)) and int(id_) <= MAX_CLASSES):
            raise self._error(typed, f"an id is a whole number from 0 to {MAX_CLASSES:,}, not {id_!r}.")
        number = len(self._labels) if id_ is None else int(id_)
        if number in self._labels:
            raise self._error(typed, f"the id {number} is used twice.")
        if prompts == []:
            raise self._error(typed, f"{label!r} has no prompt.")
        self._labels[number] = label
        self._prompts[label] = [self._prompt(label, prompt) for prompt in prompts or [typed]]

    def _prompt(self, label: str, typed: Any) -> Any:
        self._count += 1
        if self._count > MAX_CLASSES:
            raise self._error(typed, f"there are more than {MAX_CLASSES:,} prompts, which is the limit.")
        if isinstance(typed, dict):
            return self._example(label, typed)
        text = self._name(typed)
        if text in self._seen:
            raise self._error(typed, f"the prompt {text!r} is listed twice.")
        self._seen.add(text)
        return text

    def _example(self, label: str, typed: dict[str, Any]) -> dict[str, Any]:
        image = user_path(str(typed.get("image")))
        example = {**typed, "image": self.file.parent / image}
        try:
            read_prompts({label: example if isinstance(typed.get("image"), str) else typed})
        except ValueError as error:
            raise self._error(typed, str(error)) from error
        if not example["image"].is_file():
            raise self._error(typed["image"], f"the image {example['image']} does not exist.")
        return example

    def _name(self, typed: Any) -> str:
        if not isinstance(typed, str):
            raise self._error(typed, "expected a name. If this is one, put it in quotes.")
        try:
            return checked_names([tidy(typed)])[0]
        except ValueError as error:
            raise self._error(typed, str(error).replace("Class 0", "this class", 1)) from error

    def _error(self, where: Any, cause: str) -> ValueError:
        while isinstance(where, dict | list) and where:
            where = next(iter(where))
        if isinstance(where, Text):
            line = where.line
        else:  # The JSON parser keeps no positions.
            start = max(self.text.rfind(json.dumps(where, ensure_ascii=only)) for only in (True, False))
            line = self.text.count("\n", 0, max(start, 0)) + 1
        return ValueError(f"{self.file}, line {line}: {cause}")
