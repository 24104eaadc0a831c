"""A data set that Ultralytics trains on as it is: in the sources' tree, or flat for other loaders."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.label_files import CLASS_LIST
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.splits import SUBSETS, warn_if_one_sided
from yoloe_cache.labelling.writers.base import Dataset, Writer
from yoloe_cache.labelling.writers.file_names import fits, fitted
from yoloe_cache.labelling.writers.image_files import (
    common_suffix,
    flat_stem,
    nested_stem,
    suits_ultralytics,
    write_image,
)
from yoloe_cache.labelling.writers.pictures import writable_suffix
from yoloe_cache.media.sources import Source


class YoloWriter(Writer):
    root = "yolo"
    has_class_lists = True  # For labelImg, which knows only boxes.

    def __init__(self, folder: OutputFolder, dataset: Dataset) -> None:
        self._data_file = f"{self.root}/data.yaml"
        self.whole_files = (self._data_file,)
        super().__init__(folder, dataset)
        names = {**dataset.placeholders, **dataset.names}
        self._every_id = {number: names.get(number, f"unused {number}") for number in range(max(names) + 1)}
        self._label_folders: set[PurePosixPath] = set()

    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        yield self._write

    def finish(self, records: Iterable[Record]) -> None:
        dataset = self.dataset
        filled = dataset.filled_subsets(records)
        warn_if_one_sided(filled, dataset.split)
        # Ultralytics refuses an empty side, so the other stands in for it.
        stand_in = min(filled or dataset.subsets)
        sides = {side: PurePosixPath("images", side if side in filled else stand_in) for side in SUBSETS}
        names = "".join(f"{name}\n" for name in self._every_id.values()).encode()
        for labels in self.folder.label_folders(self.root) if self.has_class_lists else ():
            self.folder.write_class_list(f"{labels}/{CLASS_LIST}", names)
        # With no path, Ultralytics looks beside this file, so the folder can move.
        data = {**{side: str(path) for side, path in sides.items()}, "names": self._every_id}
        with self.folder.writing(self._data_file) as draft:
            # As comments, so that a loader sees only the keys that it knows.
            draft.write_text(_as_yaml(data) + textwrap.indent(_as_yaml(dataset.info(records)), "# "), "utf-8")

    def _write(self, labelled: Labelled) -> None:
        folder, record = self.folder, labelled.record
        if not self._label_folders:  # It comes back last, so that nobody trains on the labels of two runs.
            folder.remove(self._data_file)
        images = PurePosixPath(self.root, "images", self.dataset.subset_of(record.source))
        stem = self._write_image(str(images), labelled)
        # Ultralytics swaps the last "images" of a path, which may be a folder of the user's.
        labels = "/labels/".join(stem.rsplit("/images/", 1)) + ".txt"
        with folder.writing(labels) as draft:
            draft.write_text("".join(self._line(detection, labelled.size) for detection in record.detections))
        if (parent := PurePosixPath(labels).parent) not in self._label_folders:
            self._label_folders.add(parent)
            # Ultralytics' own cache of the labels notices only a change of size.
            if fits(cache := str(parent.with_suffix(".cache"))):
                folder.remove(cache)

    def _write_image(self, images: str, labelled: Labelled) -> str:
        """Write a frame's image, and return the file's name without its suffix."""
        suffix = writable_suffix(labelled)
        stem = fitted(f"{images}/{nested_stem(labelled.record)}", suffix)
        write_image(self.folder, stem + suffix, labelled, suits_ultralytics)
        return stem

    def _line(self, detection: Detection, size: tuple[int, int]) -> str:
        numbers = (self._points(detection) / size).clip(0, 1).flat
        return " ".join([str(detection.id), *(f"{n:.6f}" for n in numbers)]) + "\n"

    def _points(self, detection: Detection) -> NDArray[Any]:
        first, last = np.reshape(detection.box, (2, 2))
        return np.array([(first + last) / 2, last - first])


class YoloPolygonWriter(YoloWriter):
    root = "yolo-seg"
    has_class_lists = False

    def _points(self, detection: Detection) -> NDArray[Any]:
        return np.reshape(detection.outline, (-1, 2))


class FlatYoloWriter(YoloWriter):
    root = "yolo-flat"

    def _write_image(self, images: str, labelled: Labelled) -> str:
        stem = f"{images}/{flat_stem(labelled.record)}"
        write_image(self.folder, stem + common_suffix(labelled.record), labelled)
        return stem


class FlatYoloPolygonWriter(FlatYoloWriter, YoloPolygonWriter):
    root = "yolo-seg-flat"


def _as_yaml(data: dict[str, Any]) -> str:
    return yaml.safe_dump(data, allow_unicode=True, sort_keys=False)
