"""Whole `detect` processes over a folder: a second run with the image cache, and memory as a folder grows."""

import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import Figures, medians, process, report, workplace

IMAGES, REPEATS = 300, 3
FORMATS = [f"--format={name}" for name in ("yolo", "coco", "csv", "html")]

detect = partial(process, "-m", "yoloe_cache.cli", "detect", "--json")


def prepare() -> None:
    """Distinct 640 x 480 crops of bus.jpg and zidane.jpg, a seeded 11s, and two cached lists of classes."""
    import cv2

    from tests.support import seeded
    from yoloe_cache import CachedYOLOE, bundled

    seeded.write_full_size_encoders(Path())
    model, names = CachedYOLOE(seeded.write_checkpoint("yoloe-11s-seg.pt")), seeded.dataset_names("coco")
    model.set_classes(names)
    Path("first.txt").write_text("\n".join(names[:40]))
    Path("second.txt").write_text("\n".join(names[40:]))
    Path("photos").mkdir()
    photos = [cv2.imread(str(photo)) for photo in seeded.PHOTOS]
    for number in range(IMAGES):
        crop = photos[number % 2][number // 2 :, number // 2 :]
        cv2.imwrite(f"photos/{number}.jpg", cv2.resize(crop, (640, 480)))
    for count in (100, 10_000):
        Path(str(count)).mkdir()
        for number in range(count):
            Path(f"{count}/{number}.jpg").symlink_to(bundled.PICTURE)


def first_run() -> Figures:
    shutil.rmtree("cache/prompt-cache/values/images", ignore_errors=True)
    return detect("photos", "--cache-images", "--classes-file=first.txt")


def main() -> None:
    process("-m", "benchmarks.labelling", "prepare")
    second_run = partial(detect, "photos", "--cache-images", "--classes-file=second.txt")
    runs = medians({"first": first_run, "second": second_run}, REPEATS)
    report(
        f"second run over {IMAGES} images; the peer is the first",
        runs["first"]["seconds"],
        runs["second"]["seconds"],
    )
    for count in ("100", "10000"):
        run = detect(
            count, "--model=shapes", "--classes=red circle,yellow circle", "--save-dir=out", *FORMATS
        )
        print(f"{count} images with the toy model, four formats: peak memory {run['megabytes']:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        prepare()
    else:
        with workplace():
            main()
