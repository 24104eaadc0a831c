"""Live labelling with a seeded 11s, timed over HTTP as the page asks: a typed class, and a correction.

python -m benchmarks.serve [SEEN]

It takes a few minutes, nearly all for the network's first pass over the SEEN photos (1,000).
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks.measure import duration, process, workplace
from tests.support.serving import Served, serving

MANY, SCREEN, FINISHED, IMAGE_BUDGET = 10_000, 24, 30, "1GB"
TYPED = "bus", "tie", "dog", "bicycle", "traffic light"


def prepare(seen: int) -> None:
    """Distinct 640 x 480 crops of bus.jpg and zidane.jpg, and a conf at which about 20 objects pass."""
    import cv2
    import numpy as np

    from tests.support import seeded
    from yoloe_cache import Detector

    seeded.write_full_size_encoders(Path())
    detector = Detector(seeded.write_checkpoint("yoloe-11s-seg.pt"))
    photos = [cv2.resize(cv2.imread(str(photo)), (740, 530)) for photo in seeded.PHOTOS]
    for folder in ("seen", "many"):
        Path(folder).mkdir()
    for number in range(MANY):
        top, left = divmod(number // 2, 100)
        cv2.imwrite(f"many/{number:05}.jpg", photos[number % 2][top : top + 480, left : left + 640])
        if number < seen:
            Path(f"seen/{number:05}.jpg").hardlink_to(f"many/{number:05}.jpg")
    scores = detector.detect("many/00000.jpg", ["person"], conf=0).scores
    Path("conf").write_text(str(float(np.sort(scores)[-20])))


def serve(folder: str, *options: str):
    conf = f"--conf={Path('conf').read_text()}"
    return serving(folder, f"--save-dir={folder}-out", "--classes=person", conf, *options)


def typed(server: Served, name: str, waits_for_all: bool) -> tuple[float, float]:
    """The seconds until the first screen has the class's boxes, and until all photos have."""
    start = time.perf_counter()
    server.call("POST", "classes", {"name": name})
    server.pictures(limit=SCREEN)
    first = time.perf_counter() - start
    if waits_for_all:
        server.settled()
    return first, time.perf_counter() - start


def corrected(server: Served, number: int) -> tuple[float, float]:
    """The seconds until an edit is saved, and until the screen shows what the class learnt from it."""
    picture, start = server.pictures(limit=SCREEN)[number], time.perf_counter()
    server.edit(picture, "add", box=[100 + number, 100, 300, 400], **{"class": "person"})
    saved = time.perf_counter() - start
    assert server.until(lambda state: not state["teaching"])["classes"][0]["taught"]
    server.pictures(limit=SCREEN)
    return saved, time.perf_counter() - start


def after_finishing(server: Served) -> None:
    """With finished photos, each fit is also cross-validated."""
    for picture in server.pictures(limit=SCREEN + FINISHED)[SCREEN:]:
        drawn = {"class": "person", "box": [100, 100, 300, 400]}
        server.edit(picture, "finish", seen=[drawn])  # The text's finds would leave nothing to learn.
    server.settled()
    titles = [f"A correction after {FINISHED} finished photos: {stage}" for stage in ("saved", "on screen")]
    show(titles, [corrected(server, number) for number in range(10, 20)])


def show(titles: list[str], rounds: list[tuple[float, float]]) -> None:
    for title, seconds in zip(titles, zip(*rounds, strict=True), strict=False):
        print(
            f"{title:<52} {duration(statistics.median(seconds)):>9}, at most {duration(max(seconds))}",
            flush=True,
        )


def megabytes(server: Served) -> str:
    return f"{psutil.Process(server.process.pid).memory_info().rss / 1e6:,.0f} MB"


def measure(seen: int) -> None:
    with serve("seen") as server:
        start = time.perf_counter()
        server.settled()
        print(
            f"First pass over {seen:,} photos: {duration(time.perf_counter() - start)}; {megabytes(server)}"
        )
        show(
            ["A typed class: first screen", "A typed class: all photos"],
            [typed(server, n, True) for n in TYPED],
        )
        show(
            ["A correction: saved", "A correction: learnt, and on screen"],
            [corrected(server, n) for n in range(10)],
        )
        after_finishing(server)
    with serve("many", f"--image-budget={IMAGE_BUDGET}") as server:
        server.pictures(limit=SCREEN)
        for scanned in (350, 600):  # The cache holds 300.
            server.until(partial(lambda count, state: state["scored"] >= count, scanned))
            print(
                f"{MANY:,} photos, an image cache of {IMAGE_BUDGET}, {scanned} scanned: {megabytes(server)}"
            )
        show(["A typed class: first screen"], [typed(server, name, False) for name in ("cat", "cup", "kite")])


if __name__ == "__main__":
    if sys.argv[1:2] == ["prepare"]:
        prepare(int(sys.argv[2]))
    else:
        with workplace():
            process("-m", "benchmarks.serve", "prepare", count := int(sys.argv[1]) if sys.argv[1:] else 1000)
            measure(count)
