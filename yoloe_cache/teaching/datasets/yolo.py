"""A YOLO data set: a text file of labels for each picture, with `data.yaml` or a list of the classes."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from cache_core.texts import load_yaml, read_text
from yoloe_cache.labelling.readers import Size, read_yolo
from yoloe_cache.labelling.writers.base import MODEL_LABELLED
from yoloe_cache.media.kinds import IMAGE_SUFFIXES
from yoloe_cache.media.walk import absolute
from yoloe_cache.teaching.datasets.listing import (
    EVERY_SPLIT,
    Item,
    Labels,
    Listing,
    Split,
    label_bytes,
    split_name,
    usual_split,
)
from yoloe_cache.teaching.datasets.paths import (
    check_distinct,
    existing,
    files_under,
    only_one,
    spellings,
    tails,
)
from yoloe_cache.vocabulary.class_files import read_classes

CLASS_LISTS = ("classes.txt", "obj.names", "_darknet.labels")  # labelImg and Label Studio, CVAT, Roboflow.
YAML_NULLS = ("", "null", "Null", "NULL", "~")


def list_yolo(file: Path, split: Split) -> Listing:
    text = read_text(file)
    data = load_yaml(text, file)
    data = data if isinstance(data, dict) else {}
    # CVAT has a key for each subset, whatever people called it. Ultralytics' own keys come last, and win.
    keys = [key for key in data if usual_split(key) or (data[key] == f"{key}.txt" and key != "names")]
    keys.sort(key=lambda key: key == usual_split(key))
    parts = {split_name(key): entries for key in keys if (entries := _path_list(data[key]))}
    if not parts or "names" not in data:
        raise ValueError(f"{file} is no YOLO data set: it needs `names`, and pictures in `train` or `val`.")
    entries = [entry for part in parts.values() for entry in part]
    root = _root(file, next(iter(_path_list(data.get("path"))), ""), entries)
    found = _locations(root, entries)
    pictures = _pictures(file, root, parts[split.name], found) if split.among(parts) else []
    if not pictures and split.asked in (None, EVERY_SPLIT):
        pictures = _pictures(file, root, found or entries, found)
        for entry in sorted(entries - found.keys()):  # Roboflow names all three splits, whichever it wrote.
            warnings.warn(f"{file} names {entry!r}, which isn't there and is left out.", stacklevel=2)
    listing = _listing(file, pictures, _names(file, data["names"]), _keypoint_numbers(file, data))
    return listing._replace(is_model_labelled=f"# description: {MODEL_LABELLED}" in text)


def list_yolo_folder(folder: Path, class_lists: list[Path], split: Split) -> Listing:
    """List a data set that has no YAML file. A class's id is the number of its line, from 0."""
    file = only_one(class_lists, f"The list of classes in {folder}", or_copies=True)
    names = dict(enumerate(map(str.strip, read_text(file).rstrip().splitlines())))
    if (notes := file.with_name("notes.json")).is_file():  # Label Studio's ids may have gaps.
        noted = _names(notes, None)
        if [name for name in names.values() if name in noted.values()] != list(noted.values()):
            raise ValueError(f"{file} and {notes} list different classes. Move the wrong one away.")
        names = {number: name for number, name in names.items() if name not in noted.values()} | noted
    root = folder.parent if folder.name == "labels" else folder
    return _listing(folder, split.of_files(files_under(root), root), names)


def _names(file: Path, listed: Any) -> dict[int, str]:
    if isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        return {number: name.strip() for number, name in enumerate(listed)}
    if isinstance(listed, dict) and all(n.isdecimal() and isinstance(v, str) for n, v in listed.items()):
        return {int(number): name.strip() for number, name in listed.items()}
    classes = read_classes(file)  # It knows the rarer forms, and what to say of wrong ones.
    return dict(zip(classes.ids, classes.prompts, strict=True))


def _keypoint_numbers(file: Path, data: dict[str, Any]) -> int:
    shape = _path_list(data.get("kpt_shape")) or ["0", "0"]
    if len(shape) != 2 or not all(map(str.isdecimal, shape)):
        raise ValueError(f"{file}: `kpt_shape` takes two whole numbers, such as [17, 3].")
    return math.prod(map(int, shape))


def _path_list(value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    return [
        text.strip().replace("\\", "/") for text in texts if isinstance(text, str) and text not in YAML_NULLS
    ]


def _root(file: Path, stated: str, entries: list[str]) -> Path:
    """Find the one folder that all splits start from. Ultralytics takes `path` from the current folder."""
    path = Path(os.path.expanduser(stated))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if roots := existing([file.parent / path, path, "datasets" / path] if stated else [file.parent]):
        # CVAT writes `path: .` for the file's own folder, so that comes first.
        roots = [root for root in roots if any(_locate(root, entry) for entry in entries)] or roots[:1]
        return only_one(roots, f"`path` in {file}") if path.name else roots[0]
    # It is that of the computer on which the data set was made.
    root = existing([*(file.parent / tail for tail in tails(stated)), file.parent])[0]
    if root.name != path.name:
        warnings.warn(f"{file} has the path {stated!r}, which isn't there, so {root} is read.", stacklevel=2)
    return root


def _locate(root: Path, entry: str) -> Path | None:
    """Find the longest end of a path that is there. One that has lost its split's name is another folder."""
    name = usual_split(*PurePosixPath(entry).parts[:-4:-1])
    ends = [end for end in tails(entry) if not name or name in map(usual_split, end.split("/"))]
    return next(iter(existing(root / end for end in ends)), None)


def _locations(root: Path, entries: list[str]) -> dict[str, Path]:
    """Locate the splits. One that is missing must not be shortened to a folder with another in it."""
    found = {entry: path for entry in entries if (path := _locate(root, entry))}
    return {
        entry: Path(absolute(path))
        for entry, path in found.items()
        if path == root / entry or sum(other.is_relative_to(path) for other in found.values()) == 1
    }


def _pictures(file: Path, root: Path, entries: Iterable[str], found: Mapping[str, Path]) -> list[Path]:
    pictures = []
    for entry in entries:
        if not (path := found.get(entry)):
            raise ValueError(f"{file} names {entry!r}, but there is no {root / entry}. Give another split.")
        pictures += files_under(path) if path.is_dir() else _listed(path, root)
    return pictures


def _listed(file: Path, root: Path) -> list[Path]:
    pictures = {}
    for line in _path_list(
        [line.strip() for line in read_text(file).splitlines() if not line.startswith("#")]
    ):
        found = existing([file.parent / line, root / line])[:1]
        if not found:  # CVAT puts data/ before each path, and Ultralytics starts from the current folder.
            found = list(filter(None, [_locate(file.parent, line) or _locate(root, line)]))
            found += [] if line.startswith("./") else existing([Path(line)])
        if not found:
            raise ValueError(f"{file} lists {line!r}, which is not in {absolute(root)}.")
        pictures[PurePosixPath(line)] = Path(absolute(only_one(found, f"{line!r} in {file}")))
    check_distinct(pictures.items())
    return list(pictures.values())


def _listing(origin: Path, pictures: Iterable[Path], names: dict[int, str], keypoints: int = 0) -> Listing:
    labels = {picture: _label_file(picture) for picture in pictures}
    labels |= _misnamed({picture: file for picture, file in labels.items() if not file.exists()})
    if labels and not any(file.exists() for file in labels.values()):
        raise ValueError(f"No picture of {origin} has a label file, such as {next(iter(labels.values()))}.")
    items = [Item(picture, file, partial(_read, file, names, keypoints)) for picture, file in labels.items()]
    return Listing(items, list(names.values()))


def _label_file(picture: Path) -> Path:
    """Swap the path's last `images` for `labels`, as Ultralytics does, or else look beside the picture."""
    beside = picture.with_suffix(".txt")
    usual, through_links = (
        Path("/labels/".join(path.as_posix().rsplit("/images/", 1)))
        for path in (beside, beside.parent.resolve() / beside.name)
    )
    return next(iter(existing([usual, through_links, beside])), usual)


def _misnamed(expected: Mapping[Path, Path]) -> dict[Path, Path]:
    """Give pictures without labels the files that spell their names in another way, and warn of the rest."""
    waiting = {
        (file.parent, name): picture
        for picture, file in expected.items()
        for name in (picture.stem, picture.name)
    }
    found, unmatched = [], []
    for pictures, labels in dict.fromkeys(
        (picture.parent, file.parent) for picture, file in expected.items()
    ):
        stems = {file.stem for file in pictures.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES}
        for file in sorted(labels.glob("[!.]*.[tT][xX][tT]")):
            keys = ((labels, way.rpartition("/")[2]) for way in spellings(file.stem))
            if file.name in CLASS_LISTS or (file.stem in stems and file.suffix == ".txt"):
                continue
            if picture := next(filter(None, map(waiting.get, keys)), None):
                found.append((file, picture))
            elif labels != pictures:
                unmatched.append(file)
    check_distinct(found)
    if unmatched and len(found) < len(expected):
        warnings.warn(
            f"No picture has the name of {unmatched[0]} ({len(unmatched):,} such files), while some pictures "
            "have no label file and count as empty.",
            stacklevel=2,
        )
    return {picture: file for file, picture in found}


def _read(file: Path, names: Mapping[int, str], keypoints: int, size: Size) -> Labels:
    rows = read_yolo(label_bytes(file), size, names, keypoints) if file.exists() else []
    return Labels(list({(row.id, *row.outline): row for row in rows}.values()), [], [])  # Less repeated rows.
