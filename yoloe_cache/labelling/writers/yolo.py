"""A dataset that Ultralytics trains on as it is."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.sources import WRITABLE_SUFFIXES, Source
from yoloe_cache.labelling.writers.base import Dataset, Writer
from yoloe_cache.labelling.writers.pictures import encoded
from yoloe_cache.vocabulary.class_files import read_classes


class YoloWriter(Writer):
    root = "yolo"

    def __init__(self, folder: OutputFolder, dataset: Dataset) -> None:
        self.whole_files = (f"{self.root}/data.yaml",)
        super().__init__(folder, dataset)
        names = dataset.names
        self._every_id = {number: names.get(number, f"unused {number}") for number in range(max(names) + 1)}
        self._label_folders: set[PurePosixPath] = set()
        if (file := folder.path / self.root / "data.yaml").exists() and folder.keeps_others(self.root):
            earlier = read_classes(file)
            if not dict(zip(earlier.ids, earlier.prompts, strict=True)).items() <= self._every_id.items():
                raise ValueError(
                    f"{file.parent} has other sources' labels with other classes. Choose another folder."
                )

    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        yield self._write

    def finish(self, records: Iterable[Record]) -> None:
        with self.folder.writing(f"{self.root}/data.yaml") as draft:
            # With no path, Ultralytics looks beside this file, so the folder can move.
            dataset = {"train": "images", "val": "images", "names": self._every_id}
            draft.write_text(yaml.safe_dump(dataset, allow_unicode=True, sort_keys=False), "utf-8")

    def _write(self, labelled: Labelled) -> None:
        folder, record = self.folder, labelled.record
        if not self._label_folders:  # It comes back last, so that nobody trains on the labels of two runs.
            folder.remove(f"{self.root}/data.yaml")
        source, number = record.source, record.number
        stem = f"{self.root}/images/" + (source.stem if number is None else f"{source.name}/{number:06}")
        is_copied = number is None and source.suffix.lower() in WRITABLE_SUFFIXES
        with folder.writing(stem + (source.suffix if is_copied else ".jpg"), source) as draft:
            if is_copied:  # Not linked, because Ultralytics rewrites JPEGs that it finds odd.
                shutil.copyfile(source.path, draft)
            else:
                draft.write_bytes(encoded(labelled.frame.picture.pixels, ".jpg"))
        # Ultralytics swaps the last "images" of a path, which may be a folder of the user's.
        labels = "/labels/".join(stem.rsplit("/images/", 1)) + ".txt"
        with folder.writing(labels, source) as draft:
            draft.write_text("".join(self._line(one, labelled.size) for one in record.detections))
        if (parent := PurePosixPath(labels).parent) not in self._label_folders:
            self._label_folders.add(parent)
            # Ultralytics' own cache of the labels notices only a change of size.
            folder.remove(str(parent.with_suffix(".cache")))

    def _line(self, one: Detection, size: tuple[int, int]) -> str:
        numbers = (self._points(one) / size).clip(0, 1).flat
        return " ".join([str(one.id), *(f"{n:.6f}" for n in numbers)]) + "\n"

    def _points(self, one: Detection) -> NDArray[Any]:
        first, last = np.reshape(one.box, (2, 2))
        return np.array([(first + last) / 2, last - first])


class YoloPolygonWriter(YoloWriter):
    root = "yolo-seg"

    def _points(self, one: Detection) -> NDArray[Any]:
        return np.reshape(one.outline, (-1, 2))
