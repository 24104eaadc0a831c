"""A COCO data set: one JSON file, with its pictures in one of the usual places near it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec

from yoloe_cache.labelling.readers import Size
from yoloe_cache.labelling.records import Detection
from yoloe_cache.labelling.writers.base import MODEL_LABELLED
from yoloe_cache.teaching.datasets.listing import Item, Labels, Listing, Split

MAX_COCO_BYTES = 2**31  # COCO's own largest has 470 MB.


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct):
    id: int | str
    name: str


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = False


class _Coco(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]
    info: Any = None


def list_coco(file: Path, split: Split) -> Listing:
    split.among(())
    coco = _decode(file)
    names = {str(category.id): category.name for category in coco.categories}
    # In the order of their ids, which is how pycocotools settles equal scores.
    images = {str(one.id): one for one in sorted(coco.images, key=lambda i: (isinstance(i.id, str), i.id))}
    if len(images) < len(coco.images) or len(names) < len(coco.categories):
        raise ValueError(f"{file} gives one id to several images or categories.")
    labels = defaultdict[str, Labels](lambda: ([], []))
    for number, one in enumerate(coco.annotations):
        left, top, width, height = one.bbox
        if str(one.image_id) not in images or str(one.category_id) not in names:
            raise ValueError(
                f"{file}: annotations[{number}] has an image_id or category_id that isn't listed."
            )
        if min(width, height) < 0 or not math.isfinite(sum(one.bbox)):
            raise ValueError(f"{file}: annotations[{number}] has the bbox {list(one.bbox)}, which is no box.")
        found = Detection(names[str(one.category_id)], 0, 1.0, [left, top, left + width, top + height])
        labels[str(one.image_id)][bool(one.iscrowd)].append(found)
    folders = [folder for folder in _picture_folders(file) if folder.is_dir()]
    items = [
        Item(_picture_of(file, image.file_name, folders), file, partial(_checked, image, labels[key]))
        for key, image in images.items()
    ]
    description = coco.info.get("description") if isinstance(coco.info, dict) else ""
    return Listing(items, list(names.values()), str(description).startswith(MODEL_LABELLED))


def _decode(file: Path) -> _Coco:
    if file.stat().st_size > MAX_COCO_BYTES:
        raise ValueError(f"{file} is over the limit of {MAX_COCO_BYTES >> 30} GiB for a COCO file.")
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=_Coco, strict=False)
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{file} is no COCO file with boxes: {error}.") from None


def _picture_folders(file: Path) -> Iterator[Path]:
    """Yield the places that COCO itself, CVAT, Roboflow, Label Studio and FiftyOne use."""
    part = file.stem.rpartition("_")[2]  # The val2017 of instances_val2017.json.
    for root in (file.parent, file.parent.parent):
        yield from (root / part, root / "images" / part, root, root / "images", root / "data")
        yield root / "JPEGImages"


def _picture_of(file: Path, name: str, folders: list[Path]) -> Path:
    for way in (name.replace("\\", "/"), PureWindowsPath(name).name):
        for folder in folders:
            if (folder / way).is_file():
                return folder / way
    raise ValueError(f"{file} lists {name!r}, which is not beside it, nor in a folder `images` near it.")


def _checked(image: _Image, labels: Labels, size: Size) -> Labels:
    if image.width and image.height and (image.width, image.height) != size:
        raise ValueError(
            f"It gives {image.file_name} {image.width:g} x {image.height:g} pixels, but that picture, "
            f"upright, has {size[0]} x {size[1]}."
        )
    boxes = [one.box for one in labels[0]]
    if boxes and all(max(box) <= 1 for box in boxes) and any(side % 1 for box in boxes for side in box):
        raise ValueError(f"Its boxes for {image.file_name} are shares of the picture's sides. Give pixels.")
    if any(left > size[0] or top > size[1] for left, top, *_ in boxes):
        raise ValueError(f"One of its boxes lies outside {image.file_name}.")
    return labels
