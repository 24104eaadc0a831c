"""A YOLO data set: `data.yaml`, and a text file of labels for each picture."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cache_core.texts import load_yaml, read_text
from yoloe_cache.labelling.readers import Size, read_yolo
from yoloe_cache.labelling.writers.base import MODEL_LABELLED
from yoloe_cache.teaching.datasets.listing import (
    Item,
    Labels,
    Listing,
    Split,
    files_under,
    first_existing,
    label_bytes,
)
from yoloe_cache.vocabulary.class_files import read_classes

SPLITS = ("train", "val", "test")
YAML_NULLS = ("", "null", "Null", "NULL", "~")


def list_yolo(file: Path, split: Split) -> Listing:
    text = read_text(file)
    data = load_yaml(text, file)
    data = data if isinstance(data, dict) else {}
    data.setdefault("val", data.get("validation") or data.get("valid"))
    parts = {name: places for name in SPLITS if (places := _places(data.get(name)))}
    if not parts or "names" not in data:
        raise ValueError(f"{file} is no YOLO data set: it needs `names`, and pictures in `train` or `val`.")
    names = _names(file, data["names"])
    roots = _roots(file, next(iter(_places(data.get("path"))), "."))
    places = [place for name in split.among(parts) or parts for place in parts[name]]
    pictures = dict.fromkeys(picture for place in places for picture in _pictures(file, roots, place))
    labels = {picture: _label_file(picture) for picture in pictures}
    if labels and not any(label.exists() for label in labels.values()):
        raise ValueError(f"No picture of {file} has a label file, such as {next(iter(labels.values()))}.")
    items = [Item(picture, label, partial(_read, label, names)) for picture, label in labels.items()]
    return Listing(items, list(names.values()), f"# description: {MODEL_LABELLED}" in text)


def _names(file: Path, listed: Any) -> dict[int, str]:
    if isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        return {number: name.strip() for number, name in enumerate(listed)}
    if isinstance(listed, dict) and all(n.isdecimal() and isinstance(v, str) for n, v in listed.items()):
        return {int(number): name.strip() for number, name in listed.items()}
    classes = read_classes(file)  # It knows the rarer forms, and what to say of wrong ones.
    return dict(zip(classes.ids, classes.prompts, strict=True))


def _places(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [
        one.strip().replace("\\", "/") for one in values if isinstance(one, str) and one not in YAML_NULLS
    ]


def _roots(file: Path, stated: str) -> list[Path]:
    """List where the data may lie. `path` is often that of the machine on which the data set was made."""
    root = Path(os.path.expanduser(stated))  # noqa: PTH111 (pathlib's raises for an unknown user)
    return [file.parent / root, file.parent, root, file.parent / root.name, "datasets" / root]


def _pictures(file: Path, roots: list[Path], place: str) -> list[Path]:
    # Roboflow writes ../train/images for a folder that is beside the file.
    found = first_existing(root / way for root in roots for way in (place, place.removeprefix("../")))
    if found is None:
        raise ValueError(f"{file} names {place!r}, but there is no {roots[0] / place}.")
    found = Path(os.path.abspath(found))  # noqa: PTH100 (resolving would follow links out of images/)
    if found.is_dir():
        return files_under(found)
    lines = filter(None, (line.strip().replace("\\", "/") for line in read_text(found).splitlines()))
    return [
        (first_existing(root / line for root in (found.parent, *roots)) or found.parent / line).absolute()
        for line in lines
    ]


def _label_file(picture: Path) -> Path:
    """Swap the path's last `images` for `labels`, as Ultralytics does, or else look beside the picture."""
    beside = picture.with_suffix(".txt")
    usual = Path("/labels/".join(beside.as_posix().rsplit("/images/", 1)))
    return first_existing([usual, beside]) or usual


def _read(file: Path, names: Mapping[int, str], size: Size) -> Labels:
    return read_yolo(label_bytes(file), size, names) if file.exists() else [], []
