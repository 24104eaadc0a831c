"""Whole `index` and `search` processes with 11s's shape and random weights. Large indexes are noisy copies.

A million photos need 13 GB in the temporary folder, and as much free memory for the page cache. The part
`scans` is `benchmarks.scans`, and needs faiss-cpu and 1 GB more.
"""

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.measure import Figures, duration, medians, process, report, workplace

PARTS = "indexing", "searching", "scans"
MODEL = "yoloe-11s-seg.pt"
PROMPTS = (1, 10, 100)
PHOTOS_IN_SEGMENT = 900  # About as many as `index` puts in one.
NOISE = 7  # In steps of the int8 codes.

command = partial(process, "-m", "yoloe_cache.cli")
child = partial(process, "-m", "benchmarks.search", "--step")


def checkpoint() -> Path:
    return Path(os.environ["YOLOE_CACHE_WEIGHTS"], MODEL)


def prepare(photos: int) -> Figures:
    """Distinct 640 x 480 crops of bus.jpg and zidane.jpg, the model, and LVIS's names in the cache."""
    import cv2

    from tests.support import seeded
    from yoloe_cache import Detector
    from yoloe_cache.search.objects import broad_names

    if not checkpoint().exists():
        checkpoint().parent.mkdir(parents=True, exist_ok=True)
        seeded.write_full_size_encoders(checkpoint().parent)
        seeded.write_checkpoint(checkpoint())
    detector = Detector(MODEL)
    detector.vocabulary(broad_names())
    for count in PROMPTS:
        Path(f"{count}.txt").write_text("\n".join(broad_names()[:count]))
    wholes = [cv2.imread(str(photo)) for photo in seeded.PHOTOS]
    Path("photos").mkdir()
    for number in range(photos):
        top, left = divmod(number // 2, 10)
        cv2.imwrite(
            f"photos/{number}.jpg", cv2.resize(wholes[number % 2][30 * top :, 30 * left :], (640, 480))
        )
    return {}


def choose_queries() -> Figures:
    """Random weights' scores mean nothing, so each threshold is set where a tenth of the photos match."""
    import numpy as np

    from yoloe_cache.detection.detector import Detector
    from yoloe_cache.search.index import PhotoIndex

    index, detector = PhotoIndex("index"), Detector(MODEL)
    names = Path(f"{max(PROMPTS)}.txt").read_text().splitlines()
    matching = max(len(list(Path("photos").iterdir())) // 10, 1)
    conf = {count: index.search(names[:count], matching, conf=1e-6)[-1].score for count in PROMPTS}
    Path("conf.json").write_text(json.dumps(conf))
    weights, biases = zip(*detector.model.backbone.classifiers(detector.vocabulary(names)), strict=True)
    np.savez("classifiers.npz", weights=weights, biases=biases)
    return {}


def grow(photos: int) -> Figures:
    """Add noisy copies of the real photos' objects. Each copy's paths lead to the photos through a link."""
    import numpy as np

    from yoloe_cache.search.folder import IndexFolder
    from yoloe_cache.search.segments import Segment
    from yoloe_cache.search.tables import Table

    folder = IndexFolder(Path("index"))
    manifest = folder.manifest()
    (real,) = folder.segments(manifest)
    entries, stored = real.entries(), real.table()
    frames = [stored.frame(place) for place in range(len(stored.frames))]
    times, random = PHOTOS_IN_SEGMENT // len(entries), np.random.default_rng(0)
    table = Table.of(frames * times, len(stored.levels))
    clean = [level.codes.clip(NOISE - 127, 127 - NOISE) for level in table.levels]
    noise = random.integers(-NOISE, NOISE + 1, 2 * max(codes.size for codes in clean), np.int8)
    write = partial(Segment.write, folder.segments_folder(manifest.weights))
    manifest.segments = [write(Table.of(frames, len(stored.levels)), entries).name]
    for number in range(-(-(photos - len(entries)) // len(table.frames))):
        for level, codes in zip(table.levels, clean, strict=True):
            offsets = noise[random.integers(len(noise) // 2) :][: codes.size]
            np.add(codes, offsets.reshape(codes.shape), out=level.codes)
        copies = []
        for copy in range(times):
            link = Path(f"copies/{number}/{copy}").absolute()
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path("photos").absolute())
            copies += [(f"{link}/{one.path.rpartition('/')[2]}", one) for one in entries]
        placed = [replace(entry, path=path, first=place) for place, (path, entry) in enumerate(copies)]
        manifest.segments.append(write(table, placed).name)
    manifest.root = str(Path.cwd())
    folder.write(manifest)
    real.delete()
    return {}


def index_afresh() -> Figures:
    shutil.rmtree("index", ignore_errors=True)
    return command("index", "photos", "--index=index")


def indexing(photos: int, repeats: int) -> None:
    detect = partial(command, "detect", "photos", "--classes-file=10.txt", "--json")
    runs = medians({"detect": detect, "index": index_afresh}, repeats)
    title = f"indexing {photos} photos; the peer is detect --json, 10 classes"
    report(title, runs["detect"]["seconds"], runs["index"]["seconds"])
    size = sum(file.stat().st_size for file in Path("index").rglob("*") if file.is_file())
    print(f"the index takes {size / photos / 1000:.1f} kB a photo")


def searching(photos: int, size: int, repeats: int) -> None:
    conf = json.loads(Path("conf.json").read_text())

    def search(index: str, prompts: int, conf: float) -> Figures:
        return command(
            "search", f"--index={index}", "--json", f"--classes-file={prompts}.txt", f"--conf={conf}"
        )

    small = f"{photos} photos, 1 prompt"
    searches = {
        small: partial(search, "small", 1, conf["1"]),
        f"{size:,} photos, 1 prompt": partial(search, "index", 1, conf["1"]),
        f"{size:,} photos, 1 prompt that all match": partial(search, "index", 1, 0),
        f"{size:,} photos, 10 prompts": partial(search, "index", 10, conf["10"]),
    }
    runs = medians(searches, repeats) | {
        f"{size:,} photos, 100 prompts, once": search("index", 100, conf["100"])
    }
    for name, run in runs.items():
        print(
            f"searching {name}: {duration(run['seconds'])}, or {run['seconds'] / runs[small]['seconds']:.2f} "
            f"of the first; peak memory {run['megabytes']:.0f} MB",
            flush=True,
        )


@contextmanager
def stage(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"({name} took {time.perf_counter() - start:.0f} s)", file=sys.stderr, flush=True)


def main(parts: list[str], photos: int, size: int, repeats: int) -> None:
    from benchmarks import scans

    with stage("preparing"):
        child("prepare", photos)
    with stage("indexing"):
        indexing(photos, repeats) if "indexing" in parts else index_afresh()
    if parts == ["indexing"]:
        return
    child("choose_queries")
    shutil.copytree("index", "small")
    with stage(f"copying up to {size:,}"):
        child("grow", size)
    if "searching" in parts:
        with stage("searching"):
            searching(photos, size, repeats)
    if "scans" in parts:
        with stage("scans"):
            scans.compare(PROMPTS[:2], min(repeats, 3))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. By default the first two.")
    parser.add_argument("--photos", type=int, default=150, help="How many are really indexed, up to 400.")
    parser.add_argument("--size", type=int, default=1_000_000, help="The large index's photos.")
    parser.add_argument("--repeats", type=int, default=7, help="The first few may read from disk.")
    parser.add_argument("--keep", type=os.path.abspath, help="Keeps the model and its cache for later runs.")
    given = parser.parse_args()
    if not set(given.parts) <= set(PARTS):
        parser.error(f"The parts are {', '.join(PARTS)}.")
    return given


if __name__ == "__main__":
    if sys.argv[1:2] == ["--step"]:
        steps = {step.__name__: step for step in (prepare, choose_queries, grow)}
        print(json.dumps(steps[sys.argv[2]](*map(int, sys.argv[3:]))))
    else:
        given = arguments()
        with workplace():
            if kept := given.keep:
                os.environ.update(PROMPT_CACHE_URL=f"{kept}/cache", YOLOE_CACHE_WEIGHTS=f"{kept}/weights")
            main(given.parts or list(PARTS[:2]), given.photos, given.size, given.repeats)
