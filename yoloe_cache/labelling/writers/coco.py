"""COCO files, with a score on each annotation: about the sources, or with images as CVAT imports them."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, TextIO

import cv2
import numpy as np

from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.splits import warn_if_one_sided
from yoloe_cache.labelling.writers.base import Dataset, Writer
from yoloe_cache.labelling.writers.file_names import fitted
from yoloe_cache.labelling.writers.image_files import common_suffix, flat_stem, nested_stem, write_image
from yoloe_cache.media.sources import Source

CVAT_UNSPLIT = "default"  # CVAT's own name for it.


class CocoWriter(Writer):
    """Writes coco.json, which has every source, and a file for each side of a split."""

    format, id_shift = "coco", 0

    def __init__(self, folder: OutputFolder, dataset: Dataset) -> None:
        self.whole_files = tuple(map(self._file, self._parts(dataset)))
        super().__init__(folder, dataset)

    def finish(self, records: Iterable[Record]) -> None:
        dataset = self.dataset
        has_masks = any(detection.polygon for record in records for detection in record.detections)
        for subset in self._parts(dataset):
            chosen = partial(dataset.only, subset, records) if subset else partial(iter, records)
            with self.folder.writing(self._file(subset)) as draft, draft.open("w") as file:
                self._dump(file, chosen, has_masks)
        warn_if_one_sided(dataset.filled_subsets(records), dataset.split)

    def _parts(self, dataset: Dataset) -> Iterable[str]:
        return dict.fromkeys(("", *dataset.subsets))

    def _file(self, subset: str) -> str:
        return f"coco_{subset}.json" if subset else "coco.json"

    def _dump(self, file: TextIO, records: Callable[[], Iterable[Record]], has_masks: bool) -> None:
        """Write the file an item at a time, because all of them may not fit in memory."""
        names = self.dataset.names.items()
        file.write(f'{{"info": {json.dumps(self.dataset.info(records()))}')
        _write_list(file, "categories", ({"id": n + self.id_shift, "name": name} for n, name in names))
        _write_list(file, "images", _numbered(map(self._image, records())))
        _write_list(file, "annotations", _numbered(self._annotations(records(), has_masks)))
        file.write("}\n")

    def _image(self, record: Record) -> dict[str, Any]:
        image = {"file_name": image_name(self.format, record), "width": record.width, "height": record.height}
        frame = {} if record.number is None else {"frame": record.number}
        return {**image, **frame, **_mark(record.is_corrected)}

    def _annotations(self, records: Iterable[Record], has_masks: bool) -> Iterator[dict[str, Any]]:
        """Give annotations CVAT's attributes, without which it takes every label for a person's."""
        highest = 0
        for _, frames in groupby(enumerate(records, 1), lambda pair: pair[1].source):
            shift = highest  # CVAT would join two videos' tracks that have the same id.
            for image_id, record in frames:
                for detection in record.detections:
                    is_persons = record.is_persons(detection)
                    attributes: dict[str, Any] = {"source": "manual" if is_persons else "auto"}
                    if detection.track is not None:  # Without "keyframe", CVAT makes separate shapes.
                        attributes |= {"track_id": shift + detection.track, "keyframe": True}
                        highest = max(highest, shift + detection.track)
                    annotation = self._annotation(detection, has_masks)
                    yield {"image_id": image_id, **annotation, **_mark(is_persons), "attributes": attributes}

    def _annotation(self, detection: Detection, has_masks: bool) -> dict[str, Any]:
        left, top, right, bottom = detection.box
        return {
            "category_id": detection.id + self.id_shift,
            "bbox": [round(n, 2) for n in (left, top, right - left, bottom - top)],
            "area": round(cv2.contourArea(np.array(detection.outline, np.float32).reshape(-1, 2)), 2),
            "iscrowd": 0,
            "score": round(detection.confidence, 5),
            # Loaders want a polygon on all or none, so an object without one gets its box.
            **({"segmentation": [[round(n, 2) for n in detection.outline]]} if has_masks else {}),
            **({} if detection.track is None else {"track_id": detection.track}),
        }


class CvatWriter(CocoWriter):
    format = "cvat"

    def __init__(self, folder: OutputFolder, dataset: Dataset) -> None:
        super().__init__(folder, dataset)
        self.id_shift = int(0 in dataset.names)  # To CVAT, 0 means no class.

    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        images = f"cvat/images/{self.dataset.subset_of(source) or CVAT_UNSPLIT}"
        yield lambda labelled: write_image(
            self.folder, f"{images}/{image_name(self.format, labelled.record)}", labelled
        )

    def _parts(self, dataset: Dataset) -> Iterable[str]:
        return dataset.subsets

    def _file(self, subset: str) -> str:
        return f"cvat/annotations/instances_{subset or CVAT_UNSPLIT}.json"

    def _annotation(self, detection: Detection, has_masks: bool) -> dict[str, Any]:
        return {"segmentation": [], **super()._annotation(detection, has_masks)}  # Datumaro expects the key.


def image_name(form: str, record: Record) -> str:
    """CVAT matches images by name, so a source keeps its own if loaders can take it."""
    name = record.source.name
    if form == "coco":
        return name
    is_plain = name.isprintable() and "\\" not in name
    stem, suffix = (nested_stem if is_plain else flat_stem)(record), common_suffix(record)
    return fitted(stem, suffix) + suffix


def _mark(is_persons: bool) -> dict[str, bool]:
    return {"corrected": True} if is_persons else {}


def _numbered(items: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    return ({"id": number, **item} for number, item in enumerate(items, 1))


def _write_list(file: TextIO, key: str, items: Iterable[dict[str, Any]]) -> None:
    file.write(f', "{key}": [')
    file.writelines((",\n" if number else "\n") + json.dumps(item) for number, item in enumerate(items))
    file.write("\n]")
