"""One COCO file, with a score on each annotation."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import cv2
import numpy as np

from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.writers.base import Writer


class CocoWriter(Writer):
    whole_files = ("coco.json",)

    def finish(self, records: Iterable[Record]) -> None:
        with self.folder.writing("coco.json") as draft, draft.open("w") as file:
            file.write('{"info": {"description": "Model-labelled"}')
            _write_list(
                file, "categories", ({"id": n, "name": name} for n, name in self.dataset.names.items())
            )
            _write_list(file, "images", (_image(n, record) for n, record in enumerate(records, 1)))
            _write_list(
                file, "annotations", ({"id": n, **one} for n, one in enumerate(_annotations(records), 1))
            )
            file.write("}\n")


def _write_list(file: TextIO, key: str, items: Iterable[dict[str, Any]]) -> None:
    file.write(f', "{key}": [')
    file.writelines(",\n"[not number :] + json.dumps(item) for number, item in enumerate(items))
    file.write("\n]")


def _image(number: int, record: Record) -> dict[str, Any]:
    image = {"id": number, "file_name": record.source.name, "width": record.width, "height": record.height}
    return image if record.number is None else image | {"frame": record.number}


def _annotations(records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    for image_id, record in enumerate(records, 1):
        for one in record.detections:
            left, top, right, bottom = one.box
            yield {
                "image_id": image_id,
                "category_id": one.id,
                "bbox": [round(n, 2) for n in (left, top, right - left, bottom - top)],
                "area": round(cv2.contourArea(np.array(one.outline, np.float32).reshape(-1, 2)), 2),
                "iscrowd": 0,
                "score": round(one.confidence, 5),
                **({"segmentation": [one.polygon]} if one.polygon else {}),
                **({} if one.track is None else {"track_id": one.track}),
            }
