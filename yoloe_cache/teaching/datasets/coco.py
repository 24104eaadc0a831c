"""A COCO data set: one JSON file, with its pictures in one of the usual places near it."""

import math
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from yoloe_cache.labelling.readers import Size
from yoloe_cache.labelling.records import Detection
from yoloe_cache.labelling.writers.base import MODEL_LABELLED
from yoloe_cache.teaching.datasets.listing import (
    EVERY_SPLIT,
    Item,
    Labels,
    Listing,
    Split,
    around_rotated,
    check_size,
    usual_split,
)
from yoloe_cache.teaching.datasets.paths import check_distinct, existing, only_one, spellings, tails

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
    bbox: list[float] | None = None
    segmentation: msgspec.Raw = msgspec.Raw()  # Decoded only where there is no bbox.
    attributes: Any = None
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
    ordered = sorted(coco.images, key=lambda image: (isinstance(image.id, str), image.id))
    images = {str(image.id): image for image in ordered}
    if len(images) < len(coco.images) or len(names) < len(coco.categories):
        raise ValueError(f"{file} gives one id to several images or categories.")
    labels = defaultdict[str, Labels](lambda: Labels([], [], []))
    for number, annotation in enumerate(coco.annotations):
        image_id, category_id = str(annotation.image_id), str(annotation.category_id)
        if image_id not in images or category_id not in names:
            raise ValueError(
                f"{file}: annotations[{number}] has an image_id or category_id that isn't listed."
            )
        if not (box := _box(annotation)):
            raise ValueError(f"{file}: annotations[{number}] has no bbox of four numbers, and no polygon.")
        kind = labels[image_id].crowds if annotation.iscrowd else labels[image_id].objects
        kind.append(Detection(names[category_id], 0, 1.0, box))
    folders = _picture_folders(file)
    pictures = {key: _picture_of(file, image.file_name, folders) for key, image in images.items()}
    check_distinct((f"image {key} ({images[key].file_name!r})", path) for key, path in pictures.items())
    info = coco.info if isinstance(coco.info, dict) else {}
    are_upright = info.get("contributor") == "Label Studio"  # Its boxes are drawn in a browser.
    items = [
        Item(picture, file, partial(_checked, picture, images[key], labels[key], are_upright))
        for key, picture in pictures.items()
    ]
    return Listing(items, list(names.values()), str(info.get("description")).startswith(MODEL_LABELLED))


def list_coco_folder(folder: Path, files: list[Path], split: Split) -> Listing:
    """Read the split's file, which Roboflow puts in valid/ and CVAT calls instances_Validation.json."""
    words = {file: (*file.relative_to(folder).parent.parts, *file.stem.split("_")) for file in files}
    chosen = split.of({file: usual_split(*words[file]) for file in files})
    return list_coco(only_one(chosen, folder), Split(EVERY_SPLIT, split.default))


def _box(annotation: _Annotation) -> list[float] | None:
    xs, ys, bbox = list[float](), list[float](), annotation.bbox or []
    if len(bbox) == 4:  # A box that was dragged backwards has negative sides.
        xs, ys = [bbox[0], bbox[0] + bbox[2]], [bbox[1], bbox[1] + bbox[3]]
    if not any(bbox):
        with suppress(msgspec.DecodeError):
            polygons = msgspec.json.decode(annotation.segmentation, type=list[list[float]])
            points = [number for polygon in polygons for number in polygon]
            xs, ys = points[::2] or xs, points[1::2] or ys
    if not ys or not math.isfinite(sum(xs + ys)):
        return None
    box = [min(xs), min(ys), max(xs), max(ys)]
    match annotation.attributes:
        case {"rotation": int(degrees) | float(degrees)} if any(bbox):
            return around_rotated(box, degrees)
    return box


def _decode(file: Path) -> _Coco:
    if file.stat().st_size > MAX_COCO_BYTES:
        raise ValueError(f"{file} is over the limit of {MAX_COCO_BYTES >> 30} GiB for a COCO file.")
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=_Coco, strict=False)
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{file} is no COCO file with boxes: {error}.") from None


def _picture_folders(file: Path) -> list[list[Path]]:
    """List the places that COCO, CVAT, Roboflow, Label Studio and FiftyOne use, in ranks of equal claim."""
    words = file.stem.split("_")
    subsets = ["_".join(words[n:]) for n in range(len(words))]  # The val2017 of instances_val2017.json.
    ranks = []
    for root in (file.parent, file.parent.parent):
        ranks.append(existing(root / folder / subset for subset in subsets for folder in ("", "images")))
        ranks.append(existing(root / folder for folder in ("", "images", "data", "JPEGImages")))
    return ranks


def _picture_of(file: Path, name: str, ranks: list[list[Path]]) -> Path:
    for tail in (tail for way in spellings(name) for tail in tails(way)):
        for folders in ranks:
            if found := [path for path in existing(folder / tail for folder in folders) if path.is_file()]:
                return only_one(found, f"{name!r} in {file}", or_copies=True)
    raise ValueError(f"{file} lists {name!r}, which is not beside it, nor in a folder `images` near it.")


def _checked(picture: Path, image: _Image, labels: Labels, are_upright: bool, size: Size) -> Labels:
    check_size(
        picture, (image.width or 0, image.height or 0), size, labels.objects + labels.crowds, are_upright
    )
    boxes = [label.box for label in labels.objects]
    if boxes and all(max(box) <= 1 for box in boxes) and any(side % 1 for box in boxes for side in box):
        raise ValueError(f"Its boxes for {image.file_name} are shares of the picture's sides. Give pixels.")
    if any(left > size[0] or top > size[1] for left, top, *_ in boxes):
        raise ValueError(f"One of its boxes lies outside {image.file_name}.")
    return labels
