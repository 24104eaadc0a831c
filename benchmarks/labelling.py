"""Whole `detect` processes: beside `yolo predict`, resumed, with the image cache, and as a folder grows.

Arguments choose among the parts `beside_stock`, `resumed`, `with_image_cache` and `memory`.
"""

import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import Figures, medians, process, report, workplace

IMAGES, JOB_IMAGES, REPEATS = 60, 1000, 3
FORMATS = [f"--format={name}" for name in ("yolo", "coco", "csv", "html")]

detect = partial(process, "-m", "yoloe_cache.cli", "detect", "--json")


def prepare() -> None:
    """Distinct 640 x 480 crops of bus.jpg and zidane.jpg, a seeded 11s, and two cached lists of classes."""
    import cv2

    from tests.support import seeded
    from yoloe_cache import CachedYOLOE, Detector, bundled

    seeded.write_full_size_encoders(Path())
    model, names = CachedYOLOE(seeded.write_checkpoint("yoloe-11s-seg.pt")), seeded.dataset_names("coco")
    model.set_classes(names)
    Path("first.txt").write_text("\n".join(names[:40]))
    Path("second.txt").write_text("\n".join(names[40:]))
    model.save_prompt_embeddings("all.npz")
    # Each is converted once, outside the timing.
    Detector("shapes").vocabulary(["red circle", "yellow circle"])
    Detector("yoloe-11s-seg.pt").vocabulary(names)
    photos = [cv2.imread(str(photo)) for photo in seeded.PHOTOS]
    for folder in ("job", "photos", "100", "2000"):
        Path(folder).mkdir()
    for number in range(JOB_IMAGES):
        top, left = divmod(number // 2, 25)
        cv2.imwrite(f"job/{number}.jpg", cv2.resize(photos[number % 2][5 * top :, 5 * left :], (640, 480)))
        if number < IMAGES:
            shutil.copy(f"job/{number}.jpg", "photos")
    for count in (100, 2000):
        for number in range(count):
            Path(f"{count}/{number}.jpg").symlink_to(bundled.PICTURE)


def predict() -> None:
    """What `yolo predict save save_txt` runs, with our classes and as many threads as we have."""
    from benchmarks.stock import load_stock

    model = load_stock("yoloe-11s-seg.pt")
    model.load_prompt_embeddings("all.npz")
    for _ in model.predict("photos", stream=True, save=True, save_txt=True, project=Path("stock").absolute()):
        pass


def afresh(*arguments: str) -> Figures:
    shutil.rmtree("out", ignore_errors=True)
    return detect(*arguments, "--save-dir=out")


def beside_stock() -> None:
    ours = partial(afresh, "photos", "--embeddings=all.npz", "--format=images", "--format=yolo-seg")
    runs = medians(
        {"stock": partial(process, "-m", "benchmarks.labelling", "predict"), "ours": ours}, REPEATS
    )
    title = f"{IMAGES} images to pictures and labels; the peer is yolo predict"
    report(title, runs["stock"]["seconds"], runs["ours"]["seconds"])


def resumed() -> None:
    job = "job", "--classes-file=first.txt", "--format=yolo", "--format=csv", "--resume"
    first = afresh(*job)
    again = medians({"again": partial(detect, *job, "--save-dir=out")}, 3)["again"]
    report(
        f"resuming {JOB_IMAGES:,} finished images; the peer is the first run",
        first["seconds"],
        again["seconds"],
    )


def with_image_cache() -> None:
    first, second = (
        detect("photos", "--cache-images", f"--classes-file={n}.txt") for n in ("first", "second")
    )
    report(f"second run over {IMAGES} images; the peer is the first", first["seconds"], second["seconds"])


def memory() -> None:
    for count in ("100", "2000"):
        run = afresh(count, "--model=shapes", "--imgsz=160", "--classes=red circle,yellow circle", *FORMATS)
        print(f"{count} images with the toy model, four formats: peak memory {run['megabytes']:.0f} MB")


PARTS = {part.__name__: part for part in (beside_stock, resumed, with_image_cache, memory)}

if __name__ == "__main__":
    if set(sys.argv[1:]) <= PARTS.keys():
        with workplace():
            process("-m", "benchmarks.labelling", "prepare")
            for name in sys.argv[1:] or PARTS:
                PARTS[name]()
    else:
        {"prepare": prepare, "predict": predict}[sys.argv[1]]()
