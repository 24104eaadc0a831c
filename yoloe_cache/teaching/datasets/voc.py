"""A Pascal VOC data set: an XML file for each picture, in `Annotations` or beside it."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from cache_core.texts import read_text
from yoloe_cache.labelling.readers import Size, parse_voc, voc_objects, voc_size
from yoloe_cache.labelling.writers.base import MODEL_LABELLED
from yoloe_cache.teaching.datasets.listing import (
    Item,
    Labels,
    Listing,
    Split,
    around_rotated,
    check_size,
    label_bytes,
    split_name,
)
from yoloe_cache.teaching.datasets.paths import check_distinct, files_under, only_one, spellings, tails

NOT_PHOTOS = {"SegmentationClass", "SegmentationObject"}  # Masks, with the photos' names.


class _Index:
    """Finds files by a folder above them and the end of their path, so that equal names cost no search."""

    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self._root, self._files = root, defaultdict[tuple[tuple[str, ...], str], list[Path]](list)
        for file in files:
            parts = (*file.relative_to(root).parent.parts, file.stem)
            for depth in range(len(parts)):
                for start in range(depth, len(parts)):
                    self._files[parts[:depth], "/".join(parts[start:])].append(file)

    def nearest(self, folder: Path, name: str) -> list[Path]:
        """Return the files nearest to a folder whose paths end most like `name`, less their suffixes."""
        parts = folder.relative_to(self._root).parts
        for way in spellings(name):
            ends = tails(way) + tails(os.path.splitext(way)[0])  # noqa: PTH122 (it may have no last part)
            for depth in range(len(parts), -1, -1):
                for end in ends:
                    if found := self._files.get((parts[:depth], end)):
                        return found
        return []

    def namesakes(self, file: Path) -> list[Path]:
        return self.nearest(file.parent, file.relative_to(self._root).with_suffix("").as_posix())


def list_voc(folder: Path, files: list[Path], split: Split) -> Listing:
    root = folder.parent if folder.name.lower() == "annotations" else folder
    if not (entries := dict(_entries(root))):
        chosen = split.of_files(files, folder)
    elif split.among(set(entries.values())):
        chosen = _listed(split.of(entries), _Index(root, files))
    else:
        chosen = files
    pictures = _Index(root, (file for file in files_under(root) if NOT_PHOTOS.isdisjoint(file.parts)))
    paired = {file: _picture_of(file, pictures) for file in chosen}
    # A file whose picture is gone must not take one of the same name from another split.
    others = {
        found[0]: file for file in files if file not in paired and len(found := pictures.namesakes(file)) == 1
    }
    check_distinct([*paired.items(), *((file, picture) for picture, file in others.items())])
    items = [Item(picture, file, partial(_read, file, picture)) for file, picture in paired.items()]
    return Listing(items, (), any(f">{MODEL_LABELLED}<".encode() in label_bytes(file) for file in chosen))


def _entries(root: Path) -> Iterator[tuple[tuple[Path, str], str]]:
    """Yield each list in ImageSets/Main with each of its lines, and the split that it is for."""
    lists = [file for file in files_under(root, {".txt"}) if file.match("ImageSets/Main/*")]
    names = {file.stem for file in lists}
    for file in lists:
        if not any(file.stem.endswith(f"_{name}") for name in names):  # cat_val.txt is about one class.
            lines = filter(None, map(str.strip, read_text(file).splitlines()))
            yield from (((file, line), split_name(file.stem)) for line in lines)


def _listed(entries: list[tuple[Path, str]], index: _Index) -> list[Path]:
    def is_meant(file: Path, root: Path, line: str) -> bool:
        """Tell day1/a.xml from day2/a.xml, and this data set's from its neighbour's."""
        folder = PurePosixPath(line.replace("\\", "/")).parent
        if not file.is_relative_to(root):
            return False
        within = file.relative_to(root).parts[1:-1]  # Below Annotations.
        return all(ours == theirs for ours, theirs in zip(within[::-1], folder.parts[::-1], strict=False))

    found = {
        (listing, line): [
            file for file in index.nearest(listing.parent, line) if is_meant(file, listing.parents[2], line)
        ]
        for listing, line in entries
    }
    if missing := [f"{file} lists {line!r}" for (file, line), files in found.items() if not files]:
        warnings.warn(f"{missing[0]}, which has no XML file. {len(missing):,} are left out.", stacklevel=2)
    return sorted({only_one(files, f"{line!r} in {file}") for (file, line), files in found.items() if files})


def _picture_of(file: Path, index: _Index) -> Path:
    """Find the nearest picture of the file's own name. `<filename>` comes second, as it is often stale."""
    try:
        stated = parse_voc(label_bytes(file)).findtext("filename", "").strip().replace("\\", "/")
    except ValueError as error:
        raise ValueError(f"{file} can't be read. {error}") from None
    if not (pictures := index.namesakes(file) or index.nearest(file.parent, stated)):
        raise ValueError(f"{file} has no picture called {file.stem}, in JPEGImages or anywhere near it.")
    pictures = [picture for picture in pictures if picture.name == PurePosixPath(stated).name] or pictures
    pictures = [picture for picture in pictures if "JPEGImages" in picture.parts] or pictures
    return only_one(pictures, file, or_copies=True)


def _read(file: Path, picture: Path, size: Size) -> Labels:
    root, labels = parse_voc(label_bytes(file)), Labels([], [], [])
    for element, label in voc_objects(root, size, None):
        degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        kind = labels.difficult if is_difficult else labels.objects
        kind.append(label._replace(box=around_rotated(label.box, degrees)))
    check_size(picture, voc_size(root), size, labels.objects + labels.difficult)
    return labels
