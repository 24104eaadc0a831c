"""Whole `index` and `search` processes with a seeded 11s. The large indexes are copies with noise.

It needs 10 GB in the temporary folder, and as much free memory for the page cache. `--libraries` adds the
comparison in `benchmarks.scans`, and doubles both.
"""

import json
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.measure import Figures, duration, medians, process, report, steady_seconds, workplace

MODEL = "yoloe-11s-seg.pt"
PHOTOS, MATCHING, REPEATS = 150, 15, 3
PROMPTS = (1, 10, 100)
COPIES_IN_SEGMENT = 7  # About as many photos as `index` puts in one.
NOISE = 7  # In steps of the int8 codes.

command = partial(process, "-m", "yoloe_cache.cli")
child = partial(process, "-m", "benchmarks.search")


def prepare() -> Figures:
    """Distinct 640 x 480 crops of bus.jpg and zidane.jpg, the model, and LVIS's names in the cache."""
    import cv2

    from tests.support import seeded
    from yoloe_cache import Detector
    from yoloe_cache.search.objects import broad_names

    seeded.write_full_size_encoders(Path())
    detector = Detector(seeded.write_checkpoint(MODEL))
    detector.vocabulary(broad_names())
    for count in PROMPTS:
        Path(f"{count}.txt").write_text("\n".join(broad_names()[:count]))
    photos = [cv2.imread(str(photo)) for photo in seeded.PHOTOS]
    Path("photos").mkdir()
    for number in range(PHOTOS):
        top, left = divmod(number // 2, 10)
        cv2.imwrite(
            f"photos/{number}.jpg", cv2.resize(photos[number % 2][30 * top :, 30 * left :], (640, 480))
        )
    detector.save_prompt_embeddings("coco.npz", seeded.dataset_names("coco"))
    return {}


def stock_frame() -> Figures:
    """As in `benchmarks.frames`: bus.jpg, 80 classes, and about 20 detections."""
    import cv2

    from benchmarks.stock import load_stock
    from tests.support import seeded

    stock, image = load_stock(MODEL), cv2.imread(str(seeded.PHOTOS[0]))
    stock.load_prompt_embeddings("coco.npz")
    conf = float(stock.predict(image, conf=0.01)[0].boxes.conf[19:21].mean())
    return steady_seconds({"frame": partial(stock.predict, image, conf=conf)})


def choose_queries() -> Figures:
    """Seeded scores mean nothing, so each threshold is set where a tenth of the photos match."""
    import numpy as np

    from yoloe_cache.detector import Detector, model_of
    from yoloe_cache.search.index import PhotoIndex

    index, detector = PhotoIndex("index"), Detector(MODEL)
    names = Path(f"{max(PROMPTS)}.txt").read_text().splitlines()
    conf = {count: index.search(names[:count], MATCHING, conf=1e-6)[-1].score for count in PROMPTS}
    Path("conf.json").write_text(json.dumps(conf))
    weights, biases = zip(*model_of(detector).backbone.classifiers(detector.vocabulary(names)), strict=True)
    np.savez("classifiers.npz", weights=weights, biases=biases)
    return {}


def grow(photos: str) -> Figures:
    """Add noisy copies of the real photos' objects. Each copy's paths lead to the photos through a link."""
    import numpy as np

    from yoloe_cache.search.folder import IndexFolder
    from yoloe_cache.search.segments import Segment, Table, frames_of

    folder = IndexFolder(Path("index"))
    manifest = folder.read()
    assert manifest
    real, *added = folder.segments(manifest)
    entries, table = real.entries(), real.table()
    assert len(entries) == PHOTOS
    frames = [frame for entry in entries for frame in frames_of(table, entry)]
    table, random = Table.of(frames * COPIES_IN_SEGMENT, len(table.levels)), np.random.default_rng(len(added))
    clean = [level.codes.clip(NOISE - 127, 127 - NOISE) for level in table.levels]
    noise = random.integers(-NOISE, NOISE + 1, 2 * max(codes.size for codes in clean), np.int8)
    for number in range(len(added), -(-(int(photos) - PHOTOS) // len(table.frames))):
        for level, codes in zip(table.levels, clean, strict=True):
            offsets = noise[random.integers(len(noise) // 2) :][: codes.size]
            np.add(codes, offsets.reshape(codes.shape), out=level.codes)
        copies = []
        for copy in range(COPIES_IN_SEGMENT):
            link = Path(f"copies/{number}/{copy}").absolute()
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path("photos").absolute())
            copies += [(str(link / Path(entry.path).name), entry) for entry in entries]
        placed = [replace(entry, path=path, first=place) for place, (path, entry) in enumerate(copies)]
        segment = Segment.write(folder.segments_folder(manifest.weights), table, placed)
        manifest.segments.append(segment.name)
    manifest.root = str(Path.cwd())
    folder.write(manifest)
    return {}


def indexing(repeats: int = REPEATS) -> None:
    def afresh() -> Figures:
        shutil.rmtree("index", ignore_errors=True)
        return command("index", "photos", "--index=index")

    detect = partial(command, "detect", "photos", "--classes-file=10.txt", "--json")
    runs = medians({"detect": detect, "index": afresh}, repeats)
    title = f"indexing {PHOTOS} photos; the peer is detect --json, 10 classes"
    report(title, runs["detect"]["seconds"], runs["index"]["seconds"])
    size = sum(file.stat().st_size for file in Path("index").rglob("*") if file.is_file())
    print(f"the index takes {size / PHOTOS / 1000:.1f} kB a photo")


def searching(photos: int, frame: float, prompts: tuple[int, ...] = PROMPTS) -> None:
    conf = json.loads(Path("conf.json").read_text())
    search = partial(command, "search", "--index=index", "--json")
    searches = {str(n): partial(search, f"--classes-file={n}.txt", f"--conf={conf[str(n)]}") for n in prompts}
    for count, run in medians(searches, REPEATS).items():
        print(
            f"searching {photos:,} photos, {count} prompts: {duration(run['seconds'])}, or "
            f"{run['seconds'] / frame:.1f} of stock's frames; peak memory {run['megabytes']:.0f} MB",
            flush=True,
        )


def main(with_libraries: bool) -> None:
    from benchmarks import scans

    child("prepare")
    indexing()
    child("choose_queries")
    frame = child("stock_frame")["frame"]
    print(f"stock's frame takes {duration(frame)}")
    searching(PHOTOS, frame, PROMPTS[:1])
    for photos in (100_000, 1_000_000):
        child("grow", photos)
        searching(photos, frame)
        if with_libraries:
            scans.compare_exact(PROMPTS if photos == 100_000 else PROMPTS[:1])
    if with_libraries:
        scans.compare_approximate()


if __name__ == "__main__":
    if sys.argv[1:] in ([], ["--libraries"]):
        with workplace():
            main(with_libraries=len(sys.argv) > 1)
    else:
        parts = {part.__name__: part for part in (prepare, stock_frame, choose_queries, grow)}
        print(json.dumps(parts[sys.argv[1]](*sys.argv[2:])))
