"""One COCO file, with a score on each annotation."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import cv2
import numpy as np

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.folder import PLACES, OutputFolder


@contextmanager
def writer(folder: OutputFolder, names: dict[int, str]) -> Iterator[Callable[[Labelled], None]]:
    image_ids, annotation_ids = count(1), count(1)

    def write(labelled: Labelled) -> None:
        frame, (width, height) = labelled.frame, labelled.size
        image = {"id": next(image_ids), "file_name": frame.source.name, "width": width, "height": height}
        file.write(_item(image if frame.number is None else image | {"frame": frame.number}))
        for annotation in _annotations(labelled):
            annotations.write(_item({"id": next(annotation_ids), "image_id": image["id"], **annotation}))

    with (
        folder.writing(PLACES["coco"]) as draft,
        draft.open("w") as file,
        tempfile.TemporaryFile("w+", dir=folder.path) as annotations,
    ):
        categories = json.dumps([{"id": number, "name": name} for number, name in names.items()])
        file.write(f'{{"info": {{"description": "Model-labelled"}}, "categories": {categories}, "images": [')
        yield write
        file.write('\n], "annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("\n]}\n")


def _item(fields: dict[str, Any]) -> str:
    return ("\n" if fields["id"] == 1 else ",\n") + json.dumps(fields)


def _annotations(labelled: Labelled) -> Iterator[dict[str, Any]]:
    for one, polygon in zip(labelled.detections, labelled.polygons, strict=True):
        left, top, right, bottom = one.box
        yield {
            "category_id": one.id,
            "bbox": [round(n, 2) for n in (left, top, right - left, bottom - top)],
            "area": round(cv2.contourArea(polygon.astype(np.float32)), 2),
            "iscrowd": 0,
            "score": round(one.confidence, 5),
            **(
                {"segmentation": [polygon.astype(float).round(2).ravel().tolist()]}
                if labelled.found.mask_crops
                else {}
            ),
            **({} if one.track is None else {"track_id": one.track}),
        }
