"""A Pascal VOC data set: an XML file for each picture, in `Annotations` or beside it."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from cache_core.texts import read_text
from yoloe_cache.labelling.readers import Size, read_voc
from yoloe_cache.labelling.writers.base import MODEL_LABELLED
from yoloe_cache.teaching.datasets.listing import Item, Labels, Listing, Split, files_under, label_bytes

NOT_PHOTOS = {"SegmentationClass", "SegmentationObject"}  # Masks, with the photos' names.
FOLDER_SPLITS = {"train": "train", "val": "val", "valid": "val", "test": "test"}


def list_voc(folder: Path, split: Split) -> Listing:
    files = files_under(folder, {".xml"})
    parts = _parts(folder, files)
    files = [file for name in split.among(parts) for file in parts[name]] or files
    root = folder.parent if folder.name.lower() == "annotations" else folder
    by_stem = defaultdict[str, list[Path]](list)
    for picture in files_under(root) if files else ():
        if NOT_PHOTOS.isdisjoint(picture.parts):
            by_stem[picture.stem].append(picture)
    items = [Item(_picture_of(file, by_stem), file, partial(_read, file)) for file in files]
    return Listing(items, (), any(f">{MODEL_LABELLED}<".encode() in label_bytes(file) for file in files))


def _parts(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Return the files of each split, which is a list in ImageSets/Main or a folder of that name."""
    parts = defaultdict[str, list[Path]](list)
    for listing in folder.glob("**/ImageSets/Main/*.txt"):
        if "_" not in listing.stem:  # The others are about one class each.
            stems, root = {line.strip() for line in read_text(listing).splitlines()}, listing.parents[2]
            parts[listing.stem] += [f for f in files if f.stem in stems and f.is_relative_to(root)]
    for file in () if parts else files:
        for name in FOLDER_SPLITS.keys() & file.relative_to(folder).parts:
            parts[FOLDER_SPLITS[name]].append(file)
    return {name: members for name, members in parts.items() if members}


def _picture_of(file: Path, by_stem: dict[str, list[Path]]) -> Path:
    """Find the nearest picture of the file's own name. `<filename>` comes second, as it is often stale."""
    named = re.search(rb"<filename>([^<]+)<", label_bytes(file))
    stated = PureWindowsPath(named[1].decode(errors="replace").strip() if named else "")
    stems = file.stem, Path(file.stem).stem, stated.stem
    if not (pictures := next((by_stem[stem] for stem in stems if stem in by_stem), None)):
        raise ValueError(f"{file} has no picture called {file.stem}, in JPEGImages or anywhere near it.")

    def likeness(picture: Path) -> tuple[int, bool, bool]:
        shared = len(set(picture.parent.parts) & set(file.parent.parts))
        return shared, picture.name == stated.name, "JPEGImages" in picture.parts

    best, *rivals = sorted(pictures, key=likeness, reverse=True)
    if rivals and likeness(rivals[0]) == likeness(best):
        raise ValueError(f"{file} could be about {best} or {rivals[0]}. Move one of them away.")
    return best


def _read(file: Path, size: Size) -> Labels:
    """Read the objects. As in VOC's own evaluation, a difficult one is neither required nor wrong."""
    content = label_bytes(file)
    if not (objects := read_voc(content, size, None)):
        return [], []
    root = ElementTree.fromstring(content.removeprefix(b"\xef\xbb\xbf").lstrip())
    marks = {one: one.findtext("{*}difficult", "").strip().lower() for one in root.findall("{*}object")}
    if not (difficult := [one for one, mark in marks.items() if mark in ("1", "true")]):
        return objects, []
    for element in difficult:
        root.remove(element)
    plain = read_voc(ElementTree.tostring(root), size, None)
    kept = {(one.name, *one.box) for one in plain}
    return plain, [one for one in objects if (one.name, *one.box) not in kept]
