"""The output formats. A new one is a `Writer` in writers/, and a row here."""

from collections.abc import Iterable
from typing import NamedTuple


class Format(NamedTuple):
    output_roots: tuple[str, ...]  # The files and folders that it takes under the output folder.
    writer: str  # Module and class, imported on demand.
    uses_masks: bool = False
    needs_masks: bool = False
    has_source_files: bool = True  # Or all its files are about all sources.
    lists_objects: bool = False  # Whether its files about all sources hold their labels.
    is_for_looking: bool = False  # Or it is a data set.


_COCO_FILES = "coco.json", "coco_train.json", "coco_val.json"
FORMATS = {
    "images": Format(("images",), "pictures:PictureWriter", uses_masks=True, is_for_looking=True),
    "yolo": Format(("yolo",), "yolo:YoloWriter"),
    "yolo-seg": Format(("yolo-seg",), "yolo:YoloPolygonWriter", uses_masks=True, needs_masks=True),
    "yolo-flat": Format(("yolo-flat",), "yolo:FlatYoloWriter"),
    "yolo-seg-flat": Format(
        ("yolo-seg-flat",), "yolo:FlatYoloPolygonWriter", uses_masks=True, needs_masks=True
    ),
    "coco": Format(
        _COCO_FILES, "coco:CocoWriter", uses_masks=True, has_source_files=False, lists_objects=True
    ),
    "cvat": Format(("cvat",), "coco:CvatWriter", uses_masks=True, lists_objects=True),
    "voc": Format(("voc",), "voc:VocWriter"),
    "csv": Format(("detections.csv",), "table:TableWriter", has_source_files=False, lists_objects=True),
    "html": Format(("index.html", "review"), "page:PageWriter", lists_objects=True, is_for_looking=True),
}
_BY_ROOT = {root: name for name, form in FORMATS.items() for root in form.output_roots}


def format_of(file: str) -> str:
    """Return the format of a file, by its name in the output folder."""
    return _BY_ROOT.get(file.partition("/")[0], "")


def checked_formats(names: Iterable[str]) -> tuple[str, ...]:
    """Return each name once, or "images" if there is none."""
    chosen = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
    if unknown := [name for name in chosen if name not in FORMATS]:
        raise ValueError(f"There is no format {unknown[0]!r}. Choose from {', '.join(FORMATS)}.")
    return chosen or ("images",)
