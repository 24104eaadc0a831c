"""Parsing JSON, which may be a few names or a data set with all its annotations."""

import json
from collections import Counter
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from cache_core.budget import MB
from cache_core.texts import MAX_TEXT_BYTES, Text
from yoloe_cache.vocabulary.class_files.entries import ClassFileError, check_count, shown
from yoloe_cache.vocabulary.names import MAX_CLASSES

MAX_ANNOTATED_BYTES = 500 * MB
MAX_CATEGORIES_BYTES = 50 * MB


class Number(str):
    """A number as it was typed, without quotes."""

    __slots__ = ()


class _Coco(msgspec.Struct):
    categories: msgspec.Raw


def load_json(text: str, file: Path) -> Any:
    """Parse JSON, and keep only the categories of a large file."""
    try:
        wanted = _categories_only(text, file) if len(text) > MAX_TEXT_BYTES else _counted(text)
        return json.loads(wanted, parse_int=Number, parse_float=Number, object_pairs_hook=_mapping)
    except json.JSONDecodeError as error:
        raise ValueError(f"{file}, line {error.lineno}: this is not JSON: {error.msg}.") from error
    except RecursionError as error:
        raise ValueError(f"{file} is nested too deeply.") from error


def _counted(text: str) -> str:
    """Refuse too many classes in a fraction of the time that json takes to build them."""
    if text.count(",") >= MAX_CLASSES:
        with suppress(msgspec.DecodeError):  # json will say what is wrong.
            top: Sized = msgspec.json.decode(text, type=list[msgspec.Raw] | dict[str, msgspec.Raw])
            check_count(top, Text("", 1))
    return text


def _categories_only(text: str, file: Path) -> str:
    """msgspec skips the annotations without building them, which would take gigabytes."""
    try:
        categories = msgspec.json.decode(text, type=_Coco).categories
        if len(categories) > MAX_CATEGORIES_BYTES:
            raise ValueError(f"{file} has categories over the limit of {MAX_CATEGORIES_BYTES // MB} MB.")
        check_count(msgspec.json.decode(categories, type=list[msgspec.Raw]), "categories")
    except msgspec.ValidationError as error:
        limit = f"{MAX_TEXT_BYTES // MB} MB"
        raise ValueError(
            f"{file} is over the limit of {limit} for a file without COCO's categories."
        ) from error
    except msgspec.DecodeError:
        return text  # json names the line, and allows the NaN that Python programs write.
    return '{"categories": ' + bytes(categories).decode() + "}"


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):  # JSON would silently keep the last.
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ClassFileError(key, f"{shown(key)} is listed twice.")
    return mapping
