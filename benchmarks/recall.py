"""How many of `detect`'s photos and boxes a search finds, with the trained OWL-ViT and with the toy.

No index is told what will be asked, and no class is taught from the pictures in which it is sought. OWL-ViT's
features go into your own cache, so only the first run takes minutes.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from training.marks import TASKS, marked_scenes, write_task
from yoloe_cache import Detector, PhotoIndex, teach
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.search.objects import broad_names
from yoloe_cache.teaching.truth import read_truth

OWL = "google/owlvit-base-patch32"
# The index's constants were chosen on other texts.
UNLISTED = (
    *("tree", "hand", "shadow", "building", "head", "neck", "beard", "bridge", "tower", "plant"),
    *("hill", "river", "dirt", "pavement", "smoke", "writing", "girl", "athlete", "meat", "machine"),
)
TAUGHT_COCO = "person", "car", "chair", "bottle", "cup", "bowl", "book", "dining table"
CELLS = {"RBC": "red blood cell", "WBC": "white blood cell", "Platelets": "platelet"}
CELL_PICTURES, TOY_PICTURES, NEW_TOY_PICTURES = 30, 40, 100
COMMON = 10  # A class in fewer photos is too rare to be called the worst.

# The photos that a search finds, those that `detect` finds, and then the same for their boxes.
Counts = np.ndarray[Any, np.dtype[np.int64]]


class Archive:
    """Photos with an index of them."""

    def __init__(self, folder: Path, model: str, photos: Sequence[Path], settings: dict[str, int]) -> None:
        self.photos = [str(photo) for photo in photos]
        self.index = PhotoIndex(folder, model, cache_images=True)
        self.index.update(self.photos, **settings)  # type: ignore[arg-type]
        self.detector = self.index.model.detector(runs_network=True)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        self.description = f"{len(photos)} photos, {size / len(photos) / 1000:.1f} kB each"

    def counts(self, classes: Any, photos: Sequence[str] = ()) -> dict[str, Counts]:
        """Compare a search with `detect` for each label, at the model's default `conf`."""
        vocabulary, photos = self.detector.vocabulary(classes), photos or self.photos
        matches = {match.path: match.detections for match in self.index.search(vocabulary, None)}
        counts = {label: np.zeros(4, np.int64) for label in vocabulary.labels}
        for photo, detected in zip(photos, self.detector.stream(photos, vocabulary), strict=True):
            found = matches.get(photo, detected[:0])
            for label in set(detected.names):
                wanted, ours = detected.boxes[detected.names == label], found.boxes[found.names == label]
                counts[label] += len(ours) > 0, 1, (overlaps(wanted, ours) >= 0.5).any(1).sum(), len(wanted)
        return counts

    def counts_one_by_one(self, texts: Sequence[str]) -> dict[str, Counts]:
        return {text: self.counts([text])[text] for text in texts}


def report(title: str, counts: dict[str, Counts]) -> None:
    found, detected, found_boxes, boxes = np.sum(list(counts.values()), 0)
    common = {label: row for label, row in counts.items() if row[1] >= COMMON}
    worst = min(common, key=lambda label: common[label][0] / common[label][1])
    print(
        f"  {title}: {found} of {detected} photos ({found / detected:.1%}), {found_boxes / boxes:.1%} of the "
        f"boxes; the worst is {worst}, with {counts[worst][0]} of {counts[worst][1]} photos",
        flush=True,
    )


def coco(data: Path, work: Path, settings: dict[str, int]) -> None:
    assert not set(UNLISTED) & set(broad_names())
    archive = Archive(work / "coco", OWL, sorted(data.glob("images/*/*.jpg")), settings)
    print(f"OWL-ViT on COCO: {archive.description}")
    report("20 texts that LVIS lacks", archive.counts_one_by_one(UNLISTED))
    names = yaml.safe_load((data / "data.yaml").read_text())["names"]
    report("COCO's 80 names", archive.counts(list(names.values())))
    taught = teach(archive.detector, data / "data.yaml", list(TAUGHT_COCO), split="train")
    unseen = [photo for photo in archive.photos if Path(photo).parent.name == "val"]
    report("8 taught classes", archive.counts(taught, unseen))


def bccd(data: Path, work: Path, settings: dict[str, int]) -> None:
    truths = sorted(read_truth(data, dict(enumerate(CELLS))), key=lambda truth: truth.path)
    archive = Archive(work / "bccd", OWL, [Path(truth.path) for truth in truths[CELL_PICTURES:]], settings)
    print(f"OWL-ViT on BCCD: {archive.description}")
    report("3 taught classes", archive.counts(teach(archive.detector, truths[:CELL_PICTURES], CELLS)))


def toy(work: Path, settings: dict[str, int]) -> None:
    counts = {}
    for seed, (name, task) in enumerate(TASKS.items(), 100):
        data = write_task(work / name, task, TOY_PICTURES, seed)
        photos = [work / name / f"{number}.png" for number in range(NEW_TOY_PICTURES)]
        for photo, (image, _) in zip(photos, marked_scenes(task, len(photos), seed + 100), strict=True):
            cv2.imwrite(str(photo), image)
        archive = Archive(work / name / "index", "shapes", photos, settings)
        counts[name] = archive.counts(teach(Detector("shapes"), data, [task.text]))[task.text]
    print(f"The toy, for each task: {archive.description}")
    report(f"{len(TASKS)} taught classes", counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, help="COCO's photos as a YOLO data set, with train and val.")
    parser.add_argument("--bccd", type=Path, help="The BCCD data set's folder.")
    parser.add_argument("--objects", type=int, help="As for `index`.")
    given = parser.parse_args()
    settings = {"objects": given.objects} if given.objects else {}
    with tempfile.TemporaryDirectory() as work:
        if given.coco:
            coco(given.coco.absolute(), Path(work), settings)
        if given.bccd:
            bccd(given.bccd.absolute(), Path(work), settings)
        toy(Path(work), settings)


if __name__ == "__main__":
    main()
