"""A dataset that Ultralytics trains on as it is."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

import numpy as np
import yaml

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.folder import PLACES, OutputFolder
from yoloe_cache.labelling.sources import WRITABLE_SUFFIXES
from yoloe_cache.labelling.writers.pictures import encoded
from yoloe_cache.vocabulary.class_files import read_classes


@contextmanager
def writer(
    folder: OutputFolder, names: dict[int, str], with_polygons: bool
) -> Iterator[Callable[[Labelled], None]]:
    root = PLACES["yolo-seg" if with_polygons else "yolo"]
    folder.check_is_ours(f"{root}/data.yaml")
    every_id = {number: names.get(number, f"unused {number}") for number in range(max(names) + 1)}
    if (file := folder.path / root / "data.yaml").exists() and folder.keeps_others(root):
        earlier = read_classes(file)
        if not dict(zip(earlier.ids, earlier.prompts, strict=True)).items() <= every_id.items():
            raise ValueError(
                f"{file.parent} has other sources' labels with other classes. Choose another folder."
            )
    label_folders: set[PurePosixPath] = set()

    def write(labelled: Labelled) -> None:
        if not label_folders:  # It comes back last, so that nobody trains on the labels of two runs.
            folder.remove(f"{root}/data.yaml")
        source, number = labelled.frame.source, labelled.frame.number
        stem = f"{root}/images/" + (source.stem if number is None else f"{source.name}/{number:06}")
        is_copied = number is None and source.suffix.lower() in WRITABLE_SUFFIXES
        with folder.writing(stem + (source.suffix if is_copied else ".jpg"), source) as draft:
            if is_copied:  # Not linked, because Ultralytics rewrites JPEGs that it finds odd.
                shutil.copyfile(source.path, draft)
            else:
                draft.write_bytes(encoded(labelled.frame.picture.pixels, ".jpg"))
        # Ultralytics swaps the last "images" of a path, which may be a folder of the user's.
        labels = "/labels/".join(stem.rsplit("/images/", 1)) + ".txt"
        with folder.writing(labels, source) as draft:
            draft.write_text("".join(_lines(labelled, with_polygons)))
        if (parent := PurePosixPath(labels).parent) not in label_folders:
            label_folders.add(parent)
            # Ultralytics' own cache of the labels notices only a change of size.
            folder.remove(str(parent.with_suffix(".cache")))

    yield write
    with folder.writing(f"{root}/data.yaml") as draft:
        # With no path, Ultralytics looks beside this file, so the folder can move.
        dataset = {"train": "images", "val": "images", "names": every_id}
        draft.write_text(yaml.safe_dump(dataset, allow_unicode=True, sort_keys=False), "utf-8")


def _lines(labelled: Labelled, with_polygons: bool) -> Iterator[str]:
    if with_polygons:
        shapes = labelled.polygons
    else:
        corners = (np.reshape(one.box, (2, 2)).clip(0, labelled.size) for one in labelled.detections)
        shapes = [np.array([(first + last) / 2, last - first]) for first, last in corners]
    for one, points in zip(labelled.detections, shapes, strict=True):
        yield " ".join([str(one.id), *(f"{n:.6f}" for n in (points / labelled.size).clip(0, 1).flat)]) + "\n"
