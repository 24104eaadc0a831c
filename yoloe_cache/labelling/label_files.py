"""The files that people correct: which they are, whether one was edited, and what a COCO file holds."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec
from blake3 import blake3

from yoloe_cache.labelling.edits import NO_ID
from yoloe_cache.labelling.matching import are_close
from yoloe_cache.labelling.model import File
from yoloe_cache.labelling.readers import MAX_LABEL_BYTES, clipped, has_area, read_voc, read_yolo
from yoloe_cache.labelling.records import Detection, Record

READERS: dict[str, Callable[..., list[Detection]]] = {".txt": read_yolo, ".xml": read_voc}
COCO_FORMATS = "coco", "cvat"
CLASS_LIST = "classes.txt"  # labelImg reads and writes it beside the label files.
MAX_COCO_BYTES = 2**31


def is_label_file(name: str) -> bool:
    return name.endswith(".xml") or (name.endswith(".txt") and "/labels/" in name)


def frame_of(name: str) -> int:
    """Return the number that ends the name of a video's file."""
    stem = PurePosixPath(name).stem
    return int(stem[len(stem.rstrip("0123456789")) :] or 0)


def digest_of_labels(content: bytes) -> str:
    return blake3(content).hexdigest(16)


def content_of(folder: Path, name: str) -> bytes | None:
    """Return a file's bytes, or enough of a huge one for its reader to refuse it."""
    limit = MAX_COCO_BYTES if name.endswith(".json") else MAX_LABEL_BYTES
    with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:  # noqa: PTH123 (speed)
        return file.read(min(os.fstat(file.fileno()).st_size, limit) + 1)
    return None


def unread_edit(folder: Path, file: File) -> bytes | None:
    """Return a file's content if it was edited since a run last read or wrote it."""
    if not file.versions or (content := content_of(folder, file.name)) is None:
        return None
    ours = [version.digest for version in file.versions]
    # Line endings don't count, because Git changes them.
    is_ours = digest_of_labels(content) in ours or digest_of_labels(content.replace(b"\r\n", b"\n")) in ours
    return None if is_ours else content


class CocoAnnotation(msgspec.Struct):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    segmentation: list[list[float]] | dict[str, object] | None = None


class CocoImage(msgspec.Struct):
    id: int | str
    file_name: str
    width: int = 0
    height: int = 0
    frame: int | None = None


class _CocoCategory(msgspec.Struct):
    id: int | str
    name: str


class _Coco(msgspec.Struct):
    images: list[CocoImage]
    categories: list[_CocoCategory]
    annotations: list[CocoAnnotation]


def read_coco(content: bytes, names: Mapping[int, str]) -> list[tuple[CocoImage, list[Detection]]]:
    """Return each image with its objects. Categories count by name, because tools number them afresh."""
    try:
        coco = msgspec.convert(json.loads(content), _Coco, strict=False)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ValueError(f"It is no COCO file of up to {MAX_COCO_BYTES >> 30} GiB: {error}.") from None
    categories, known = {category.id: category.name for category in coco.categories}, set(names.values())
    objects: dict[int | str, list[Detection]] = {image.id: [] for image in coco.images}
    if len(objects) < len(coco.images):
        raise ValueError("It gives one id to several images.")
    listed = Counter((image.file_name, image.frame) for image in coco.images)
    if repeated := [name for (name, _), count in listed.items() if count > 1]:
        raise ValueError(f"It lists {repeated[0]!r} more than once.")
    for number, annotation in enumerate(coco.annotations):
        if annotation.image_id not in objects or annotation.category_id not in categories:
            raise ValueError(f"annotations[{number}] has an image_id or category_id that isn't listed.")
        if (name := categories[annotation.category_id]) not in known:
            raise ValueError(
                f"There is no class {name!r}. Add it at the end of the list, and name this format."
            )
        x, y, width, height = annotation.bbox
        parts = annotation.segmentation if isinstance(annotation.segmentation, list) else []
        polygon = max((part for part in parts if len(part) >= 6), key=len, default=[])
        if not all(abs(n) < 2**31 for n in (*annotation.bbox, *polygon)) or len(polygon) % 2:
            raise ValueError(f"annotations[{number}] has a bbox or a segmentation that is no shape.")
        found = Detection(name, NO_ID, 1.0, _bounds([x, y, x + width, y + height]), None, polygon or None)
        objects[annotation.image_id].append(found)
    return [(image, objects[image.id]) for image in coco.images]


def as_meant(objects: Sequence[Detection], shown: Record) -> list[Detection]:
    """Settle between the box and the polygon of COCO's objects, of which a tool or a person changes one."""
    ours = defaultdict[tuple[int, ...], list[Detection]](list)
    for old in shown.detections:
        ours[_place_of(old)].append(old)
    meant, size = [], (shown.width, shown.height)
    for new in objects:
        twins = [old for old in ours[_place_of(new)] if new.polygon and are_close(new.outline, old.outline)]
        if twins:  # Two classes may have found one object, with one outline and different boxes.
            old = next((twin for twin in twins if twin.name == new.name), twins[0])
            # CVAT gives a polygon's bounds as its box.
            if are_close(new.box, old.box) or are_close(new.box, _bounds(new.outline)):
                ours[_place_of(new)].remove(old)
                new = new._replace(box=old.box, polygon=old.polygon)
            else:
                new = new._replace(polygon=None)
        polygon = new.polygon and clipped(new.polygon, size)
        meant.append(new._replace(box=clipped(new.box, size), polygon=polygon))
    return list(filter(has_area, meant))


def _place_of(detection: Detection) -> tuple[int, ...]:
    return tuple(round(round(n, 2)) for n in _bounds(detection.outline))  # First as they were written.


def _bounds(points: Sequence[float]) -> list[float]:
    return [min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])]
