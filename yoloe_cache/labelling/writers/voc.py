"""Pascal VOC, in the folders where torchvision looks for it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import yaml

from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.splits import TRAIN, warn_if_one_sided
from yoloe_cache.labelling.writers.base import MODEL_LABELLED, Dataset, Writer
from yoloe_cache.labelling.writers.image_files import flat_stem, write_image
from yoloe_cache.media.sources import Source

ROOT = "voc/VOCdevkit/VOC2012"
PROVENANCE = "voc/provenance.yaml"
LABEL_MAP, LABEL_LIST = f"{ROOT}/labelmap.txt", f"{ROOT}/dataset_meta.json"
NOT_IN_XML = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
NOT_IN_LABEL_MAP = re.compile(r"^#|[:\n]")


class VocWriter(Writer):
    def __init__(self, folder: OutputFolder, dataset: Dataset) -> None:
        names = list(dataset.names.values())
        if odd := next(filter(NOT_IN_XML.search, names), None):
            raise ValueError(f"The class {odd!r} has a character that XML can't hold. Rename it for voc.")
        # Without a list of classes, CVAT and Datumaro know only VOC's own twenty.
        if any(map(NOT_IN_LABEL_MAP.search, names)):
            self._classes = {LABEL_LIST: json.dumps({"labels": names})}
        else:
            self._classes = {LABEL_MAP: "".join(f"{name}:::\n" for name in names)}
        self.whole_files = (*self._classes, PROVENANCE, *map(_image_set, dataset.subsets))
        super().__init__(folder, dataset)

    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        yield self._write

    def finish(self, records: Iterable[Record]) -> None:
        dataset = self.dataset
        provenance = yaml.safe_dump(dataset.info(records), allow_unicode=True, sort_keys=False)
        for name, text in {**self._classes, PROVENANCE: provenance}.items():
            with self.folder.writing(name) as draft:
                draft.write_text(text, "utf-8")
        for subset in dataset.subsets:
            with self.folder.writing(_image_set(subset)) as draft, draft.open("w", encoding="utf-8") as file:
                file.writelines(f"{flat_stem(record)}\n" for record in dataset.only(subset, records))
        warn_if_one_sided(dataset.filled_subsets(records), dataset.split)

    def _write(self, labelled: Labelled) -> None:
        record, stem = labelled.record, flat_stem(labelled.record)
        write_image(self.folder, f"{ROOT}/JPEGImages/{stem}.jpg", labelled)
        header = {
            "folder": "JPEGImages",
            "filename": f"{stem}.jpg",
            "source": {"annotation": _maker(record)},
            "size": {"width": record.width, "height": record.height, "depth": 3},
            "segmented": 0,
        }
        root = _element("annotation", header)
        root.extend([_element("object", _object(detection, record)) for detection in record.detections])
        ElementTree.indent(root)
        with self.folder.writing(f"{ROOT}/Annotations/{stem}.xml") as draft:
            # ASCII with character references, which reads the same in any locale.
            draft.write_bytes(ElementTree.tostring(root) + b"\n")


def _maker(record: Record) -> str:
    if record.is_corrected:
        return "Corrected by a person"
    return f"{MODEL_LABELLED}, partly corrected" if record.is_partly_corrected else MODEL_LABELLED


def _image_set(subset: str) -> str:
    return f"{ROOT}/ImageSets/Main/{subset or TRAIN}.txt"


def _object(detection: Detection, record: Record) -> dict[str, Any]:
    """Convert a box to VOC's, which counts whole pixels from 1 and includes its last pixel."""
    left, top, right, bottom = map(round, detection.box)
    xmin, ymin = min(left + 1, record.width), min(top + 1, record.height)
    box = {"xmin": xmin, "ymin": ymin, "xmax": max(right, xmin), "ymax": max(bottom, ymin)}
    is_at_edge = 1 in (xmin, ymin) or right >= record.width or bottom >= record.height
    return {
        "name": detection.name,
        "pose": "Unspecified",
        "truncated": int(is_at_edge),
        "difficult": 0,
        "bndbox": box,
        "score": round(detection.confidence, 5),
        **({"corrected": 1} if detection.is_judged else {}),
    }


def _element(tag: str, content: Any) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    if isinstance(content, dict):
        element.extend([_element(*child) for child in content.items()])
    else:
        element.text = str(content)
    return element
