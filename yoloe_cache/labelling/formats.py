"""The output formats. A new one is a `Writer` in writers/, and a row here."""

from collections.abc import Iterable
from typing import NamedTuple


class Format(NamedTuple):
    places: tuple[str, ...]  # The files and folders that it takes under the output folder.
    writer: str  # Module and class, imported on demand.
    uses_masks: bool = False
    needs_masks: bool = False
    is_data_set: bool = True  # Whether some of its files are about all sources.


FORMATS = {
    "images": Format(("images",), "pictures:PictureWriter", uses_masks=True, is_data_set=False),
    "yolo": Format(("yolo",), "yolo:YoloWriter"),
    "yolo-seg": Format(("yolo-seg",), "yolo:YoloPolygonWriter", uses_masks=True, needs_masks=True),
    "yolo-flat": Format(("yolo-flat",), "yolo:FlatYoloWriter"),
    "yolo-seg-flat": Format(
        ("yolo-seg-flat",), "yolo:FlatYoloPolygonWriter", uses_masks=True, needs_masks=True
    ),
    "coco": Format(("coco.json", "coco_train.json", "coco_val.json"), "coco:CocoWriter", uses_masks=True),
    "cvat": Format(("cvat",), "coco:CvatWriter", uses_masks=True),
    "voc": Format(("voc",), "voc:VocWriter"),
    "csv": Format(("detections.csv",), "table:TableWriter"),
    "html": Format(("index.html", "review"), "page:PageWriter"),
}


def checked_formats(names: Iterable[str]) -> tuple[str, ...]:
    """Return each name once, or "images" if there is none."""
    chosen = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
    if unknown := [name for name in chosen if name not in FORMATS]:
        raise ValueError(f"There is no format {unknown[0]!r}. Choose from {', '.join(FORMATS)}.")
    return chosen or ("images",)
