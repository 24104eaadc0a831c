"""Reading the files in which people keep their classes. Needs no torch.

Each format's module turns text into `ClassEntry` values, and `entries.py` checks those and makes `Classes`.
"""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from cache_core.files import user_path
from cache_core.texts import MAX_TEXT_BYTES, Text, load_yaml, read_text
from yoloe_cache.vocabulary.class_files.documents import document_entries
from yoloe_cache.vocabulary.class_files.entries import ClassEntry, ClassFileError, Doubt, to_classes
from yoloe_cache.vocabulary.class_files.json_text import MAX_ANNOTATED_BYTES, load_json
from yoloe_cache.vocabulary.class_files.lines import line_entries
from yoloe_cache.vocabulary.class_files.tools import (
    is_pbtxt,
    pbtxt_entries,
    without_roboflow_parent,
    xml_entries,
)
from yoloe_cache.vocabulary.prompts import Classes

SUFFIXES = (".txt", ".names", ".labels", ".csv", ".tsv", "", ".yaml", ".yml", ".json", ".xml", ".pbtxt")


def read_classes(file: str | os.PathLike[str]) -> Classes:
    """Read the labels, prompts, ids and thresholds in a class file, for any argument that takes classes.

    Raises a ValueError with the file, the line and the cause.
    """
    file = user_path(file)
    if (suffix := file.suffix.lower()) not in SUFFIXES:
        kinds = ".txt, .csv, .yaml, .json, .xml or .pbtxt"
        raise ValueError(f"{file}: classes come in a {kinds} file, not {suffix}.")
    limit = MAX_ANNOTATED_BYTES if suffix in (".json", ".xml") else MAX_TEXT_BYTES
    text = read_text(file, limit).replace("\u00a0", " ")  # Pasted, it may even be an indent.
    doubts: list[Doubt] = []
    try:
        classes = to_classes(_entries(text, file, doubts), file.parent, doubts)
    except ClassFileError as error:
        raise ValueError(f"{file}, line {_line(error.where, text)}: {error}") from error
    if not classes:
        raise ValueError(f"{file} has no classes. Placeholders such as _background_ don't count.")
    for where, doubt in doubts[:3]:
        warnings.warn(f"{file}, line {_line(where, text)}: {doubt}", stacklevel=2)
    return classes


def _entries(text: str, file: Path, doubts: list[Doubt]) -> list[ClassEntry]:
    match file.suffix.lower():
        case ".yaml" | ".yml":
            return document_entries(load_yaml(text, file), doubts)
        case ".json":
            document = without_roboflow_parent(load_json(text, file), text)
            return document_entries(document, doubts)
        case ".xml":
            return xml_entries(text)
        case suffix if suffix == ".pbtxt" or is_pbtxt(text):
            return pbtxt_entries(text)
        case suffix:
            return line_entries(text, suffix, doubts)


def _line(where: Any, text: str) -> int:
    while isinstance(where, dict | list) and where:
        where = next(iter(where))
    if isinstance(where, Text):
        return where.line
    # The JSON parser keeps no positions.
    start = max(
        text.rfind(spelling) for spelling in {json.dumps(where, ensure_ascii=a) for a in (True, False)}
    )
    return text.count("\n", 0, max(start, 0)) + 1
