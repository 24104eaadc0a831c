"""Whole `detect` processes: beside `yolo predict`, resumed, with the image cache, and as a folder grows.

Arguments choose among the parts `beside_stock`, `resumed`, `with_image_cache`, `memory` and `throughput`.
The last runs only if it is named, and takes `--device` and `--images`.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import Figures, medians, process, report, timed, workplace

IMAGES, JOB_IMAGES, REPEATS = 60, 1000, 3
DETECTIONS, STOCK_BATCHES = 20, (1, 8, 32)
FORMATS = [f"--format={name}" for name in ("yolo", "coco", "csv", "html")]

detect = partial(process, "-m", "yoloe_cache.cli", "detect", "--json", "--device=cpu")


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
    Detector("shapes", device="cpu").vocabulary(["red circle", "yellow circle"])
    Detector("yoloe-11s-seg.pt", device="cpu").vocabulary(names)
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
    saving = {"save": True, "save_txt": True, "project": Path("stock").absolute()}
    for _ in model.predict("photos", stream=True, device="cpu", **saving):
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


def throughput(device: str, images: int) -> None:
    """JPEGs to label files, with the models loaded. Stock computes masks even when it writes only boxes."""
    from benchmarks.stock import load_stock
    from yoloe_cache import Detector, label

    Path("some").mkdir()
    for number in range(images):
        shutil.copy(f"job/{number % JOB_IMAGES}.jpg", f"some/{number}.jpg")
    detector, stock = Detector("yoloe-11s-seg.pt", device=device), load_stock("yoloe-11s-seg.pt")
    stock.load_prompt_embeddings("all.npz")
    classes = detector.vocabulary("all.npz")
    conf = float(detector.detect("some/0.jpg", classes, 0.01).scores[DETECTIONS])

    def by_stock(kind: str, batch: int) -> None:
        for result in stock.predict("some", stream=True, batch=batch, device=device, conf=conf):
            if kind == "yolo":
                result.masks = None
            result.save_txt(f"out/{Path(result.path).stem}.txt")

    def by_us(kind: str) -> None:
        label(detector, "some", classes, save_dir="out", formats=[kind], conf=conf)

    def turn(*work: Any) -> Figures:
        shutil.rmtree("out", ignore_errors=True)
        return timed(partial(*work))

    for kind, result in (("yolo", "boxes"), ("yolo-seg", "polygons")):
        turns = {str(batch): partial(turn, by_stock, kind, batch) for batch in STOCK_BATCHES}
        runs = medians(turns | {"ours": partial(turn, by_us, kind)}, REPEATS)
        best = min(turns, key=lambda batch: runs[batch]["seconds"])
        title = f"{images:,} JPEGs to {result}; yolo predict at its best batch, {best}"
        report(title, runs[best]["seconds"], runs["ours"]["seconds"])


PARTS = {part.__name__: part for part in (beside_stock, resumed, with_image_cache, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, default=JOB_IMAGES)
    given = parser.parse_args()
    parts = PARTS | {"throughput": partial(throughput, given.device, given.images)}
    if set(given.parts) <= parts.keys():
        with workplace():
            process("-m", "benchmarks.labelling", "prepare")
            for name in sorted(given.parts, key=list(parts).index):  # The last imports torch.
                parts[name]()
    else:
        {"prepare": prepare, "predict": predict}[given.parts[0]]()
