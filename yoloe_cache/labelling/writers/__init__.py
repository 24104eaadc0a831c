"""A writer for each format.

A writer is a context manager that yields a function to call with each frame. It keeps no frame, and completes
its files only if the block finishes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.writers import coco, page, pictures, table, yolo

Writer = Callable[[OutputFolder, dict[int, str]], AbstractContextManager[Callable[[Labelled], None]]]

WRITERS: dict[str, Writer] = {
    "images": pictures.writer,
    "yolo": partial(yolo.writer, with_polygons=False),
    "yolo-seg": partial(yolo.writer, with_polygons=True),
    "coco": coco.writer,
    "csv": table.writer,
    "html": page.writer,
}
