"""The shapes that classes take in YAML and JSON: lists, maps, and either of them among other settings."""

import re
from typing import Any

from cache_core.texts import Text
from yoloe_cache.vocabulary.class_files.entries import (
    ClassEntry,
    ClassFileError,
    Doubt,
    check_count,
    check_uncut,
    is_whole_number,
    shown,
    starts_counting,
)
from yoloe_cache.vocabulary.class_files.json_text import Number
from yoloe_cache.vocabulary.class_files.tools import without_database_ids

YAML_NULLS = ("null", "Null", "NULL", "~")  # What programs write for a label that has no prompt of its own.
LABEL_FIELDS = {"prompts", "conf", "id", "image", "boxes"}
DATASET_KEYS = {"path", "train", "val", "test", "nc"}
PREFERRED_KEYS = ("categories", "names", "id2label")
# Keys that hold the classes. A plain word may also be a label, as in `labels: [sticker, price tag]`.
PLAIN_KEY = re.compile(r"(?i)categories|names|classes|labels")
COMPOUND_KEY = re.compile(
    r"(?i)(class|label|category)(es|s)?[_-]?(names?|list|map|mapping|texts|ids|labels)|(thing|object)_classes"
    r"|(id|idx|index)(2|_to_)(label|class|name)|(label|class|name)(2|_to_)(id|idx|index)"
)
SETTING_KEY = re.compile(
    r"(?i)type|name|model|version|task|description|path|val|nc|project|dataset|device|weights|source|format"
    r"|(\w+_)(type|name|path|dir|file|size|threshold)|num_\w+"
)
SETTING_VALUE = re.compile(r"(?i)true|false|\S+\.(pt|pth|onnx|engine|ya?ml|json|txt)|\.{0,2}/\S+")


def document_entries(document: Any, doubts: list[Doubt]) -> list[ClassEntry]:
    if isinstance(document, list):
        return _list_entries(document)
    if not isinstance(document, dict):
        if document:
            raise ClassFileError(document, "expected a list of names, or labels with their prompts.")
        return []
    check_count(document, document)
    if (entries := _among_settings(document, doubts)) is not None:
        return entries
    if {"train", "val"} <= document.keys() or {"model_type", "architectures"} <= document.keys():
        raise ClassFileError(document, "these settings have no names of classes.")
    return _map_entries(document, doubts)


def _among_settings(settings: dict[str, Any], doubts: list[Doubt], depth: int = 0) -> list[ClassEntry] | None:
    """Find the classes under a key such as `names`, here or in a section, unless the keys are labels."""
    if (key := _key_of_classes(settings, doubts, is_section=depth > 0)) is None:
        sections = [
            section
            for section in settings.values()
            if isinstance(section, dict) and not _describes_label(section)
        ]
        found = (_among_settings(section, doubts, depth + 1) for section in sections if depth < 3)
        lists = [entries for entries in found if entries is not None]
        if any(entries != lists[0] for entries in lists):
            raise ClassFileError(settings, "several sections list classes. Keep one.")
        return lists[0] if lists else None
    if isinstance(value := settings[key], list):
        entries = _list_entries(value)
    else:
        check_count(value, key)
        is_nested = _has_only_sections(value) and depth < 3
        nested = _among_settings(value, doubts, depth + 1) if is_nested else None
        entries = nested or _map_entries(value, doubts, key)
    if (count := settings.get("nc")) and count != str(len(entries)):
        stated = count if is_whole_number(count) else shown(count)
        raise ClassFileError(count, f"nc is {stated}, but there are {len(entries)} names.")
    return entries


def _key_of_classes(settings: dict[str, Any], doubts: list[Doubt], is_section: bool) -> str | None:
    keys = [
        key
        for key, value in settings.items()
        if (PLAIN_KEY.fullmatch(key) or COMPOUND_KEY.fullmatch(key)) and _may_be_classes(value)
    ]
    if not keys:
        if "names" in settings and not is_section and not _describes_label(settings["names"]):
            key = next(key for key in settings if key == "names")
            raise ClassFileError(key, "names must be a list, or a name for each id.")
        return None
    key = next((key for preferred in PREFERRED_KEYS for key in keys if key == preferred), keys[0])
    others = {other: value for other, value in settings.items() if other != key}
    value = settings[key]
    may_be_label = PLAIN_KEY.fullmatch(key) and isinstance(value, list) and all(map(_may_be_prompt, value))
    is_dataset = key == "names" and others.keys() & DATASET_KEYS
    if may_be_label and others and not (is_section or is_dataset or any(map(_is_setting, others.items()))):
        remedy = f"Keep it alone for the classes, or write {key}: {{prompts: [...]}} for a label."
        if key in PREFERRED_KEYS:
            raise ClassFileError(key, f"{key} may be the classes or a label. {remedy}")
        doubts.append((key, f"{key} is read as one label among the others. {remedy}"))
        return None
    rivals = [
        other for other in keys if type(settings[other]) is type(value) is list and settings[other] != value
    ]
    if rivals and key not in PREFERRED_KEYS:
        raise ClassFileError(rivals[0], f"both {key} and {rivals[0]} may be the classes. Keep one.")
    return key


def _describes_label(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and value.keys() <= LABEL_FIELDS


def _may_be_prompt(value: Any) -> bool:
    return isinstance(value, str) or _describes_label(value)


def _may_be_classes(value: Any) -> bool:
    if isinstance(value, list):
        return not any(isinstance(item, dict) and "boxes" in item for item in value)
    return isinstance(value, dict) and not _describes_label(value)


def _has_only_sections(mapping: dict[str, Any]) -> bool:
    return all(isinstance(value, dict) for value in mapping.values())


def _is_setting(item: tuple[str, Any]) -> bool:
    """Tell whether a value can hardly be a label with its prompts."""
    key, value = item
    if isinstance(value, dict):
        return not _describes_label(value)
    if isinstance(value, list):
        return not all(map(_may_be_prompt, value))
    if isinstance(value, bool):
        return True
    if not value or value in YAML_NULLS or value == key:
        return False
    is_number = _is_bare(value) and re.fullmatch(r"[\d.]+", value)
    return bool(is_number or SETTING_KEY.fullmatch(key) or SETTING_VALUE.fullmatch(value))


def _is_bare(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, Text) and not value.is_quoted)


def _list_entries(items: list[Any]) -> list[ClassEntry]:
    check_count(items, items)
    if items and all(isinstance(item, list) and len(item) == 2 for item in items):
        for id_column in (0, 1):
            ids = [item[id_column] for item in items]
            if all(map(is_whole_number, ids)) and starts_counting(ids):
                return [ClassEntry(item[1 - id_column], item[id_column]) for item in items]
    return [_item_entry(item) for item in without_database_ids(items)]


def _item_entry(item: Any, id_: Any = None) -> ClassEntry:
    if isinstance(item, list) and item:  # YOLO-World's texts of one class, where a blank one is padding.
        return ClassEntry(item[0], id_, item, is_placeholder=item in ([""], [" "]))
    if isinstance(item, dict) and "name" in item:  # Other tools' fields, such as a colour, don't matter.
        return ClassEntry(item["name"], item.get("id", id_), _prompts(item.get("prompts")), item.get("conf"))
    if isinstance(item, dict) and len(item) == 1 and _describes_label(*item.values()):
        entry = _label_entry(*next(iter(item.items())))
        return entry if id_ is None else entry._replace(id=id_)
    return ClassEntry(item, id_)


def _map_entries(mapping: dict[str, Any], doubts: list[Doubt], key: str | None = None) -> list[ClassEntry]:
    """`key` is the one that holds the map, if any does."""
    keys, values = list(mapping), list(mapping.values())
    are_values_numbers = all(map(is_whole_number, values))
    if key and are_values_numbers and re.search(r"(?i)(2|_to_)(id|idx|index)$", key):
        return [ClassEntry(name, id_) for name, id_ in mapping.items()]
    if keys and all(map(is_whole_number, keys)):
        if key or starts_counting(keys):
            if any(isinstance(value, list) for value in values):
                raise ClassFileError(keys, "these numbers may be ids or labels. Give each id one name.")
            return [_item_entry(name, id_) for id_, name in mapping.items()]
        if all(isinstance(value, str) and value not in ("", name) for name, value in mapping.items()):
            doubts.append((keys, "these numbers are read as labels. For ids, put them under names."))
    elif keys and are_values_numbers:
        if key or starts_counting(values) or all(isinstance(value, Number) for value in values):
            return [ClassEntry(name, id_) for name, id_ in mapping.items()]
        if all(map(_is_bare, values)):
            cause = "these numbers may be ids or prompts. Put ids under names, or prompts in quotes."
            raise ClassFileError(keys, cause)
    elif key in ("names", "id2label") and any(map(is_whole_number, keys)):  # One id is mistyped.
        return [ClassEntry(name, id_) for id_, name in mapping.items()]
    for value in values:
        if value == "":
            check_uncut(value, doubts)
    return [_label_entry(label, value) for label, value in mapping.items()]


def _label_entry(label: str, value: Any) -> ClassEntry:
    if _is_bare(value) and value != label and re.fullmatch(r"0?[.,]\d+", value):
        cause = f"{shown(value)} may be a threshold or a prompt. Write {{conf: 0.5}}, or put it in quotes."
        raise ClassFileError(label, cause)
    if not isinstance(value, dict):
        return ClassEntry(label, None, _prompts(value))
    if unknown := [field for field in value if field not in LABEL_FIELDS]:
        cause = f"a label may have prompts, conf, id, or an image and boxes, but no {shown(unknown[0])}."
        raise ClassFileError(unknown[0], cause)
    prompts = _prompts(value.get("prompts"))
    if example := {field: content for field, content in value.items() if field in ("image", "boxes")}:
        prompts = [*(prompts or []), example]
    return ClassEntry(label, value.get("id"), prompts, value.get("conf"))


def _prompts(value: Any) -> list[Any] | None:
    if isinstance(value, list):
        return value
    return None if not value or value in YAML_NULLS else [value]
