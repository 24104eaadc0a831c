"""`set_classes` and whole `detect` processes beside stock, with seeded full-size models and encoders.

Arguments choose among the parts `first_runs`, `processes`, `unseen` and `long_lists`. By default all run.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks import chart
from benchmarks.measure import ROOT, Figures, duration, medians, process, report, timed, workplace

MODEL = "yoloe-11s-seg.pt"
FROZEN_MODEL = "yoloe-26s-seg.pt"  # Its encoder is frozen TorchScript.
REPEATS, PROCESS_REPEATS = 3, 5  # Each of stock's turns takes seconds.


def load(side: str, checkpoint: str = MODEL) -> Any:
    if side == "stock":
        from benchmarks.stock import load_stock

        return load_stock(checkpoint)
    from yoloe_cache import CachedYOLOE

    return CachedYOLOE(checkpoint)


def coco() -> list[str]:
    return Path("coco.txt").read_text().splitlines()


def write_models() -> Figures:
    from tests.support import seeded

    seeded.write_full_size_encoders(Path(), with_image_tower=True)
    for checkpoint in (MODEL, FROZEN_MODEL):
        seeded.write_checkpoint(checkpoint)
    Path("bus.jpg").write_bytes(seeded.PHOTOS[0].read_bytes())
    for dataset in ("coco", "lvis"):
        Path(f"{dataset}.txt").write_text("\n".join(seeded.dataset_names(dataset)))
    return {}


def prepare() -> Figures:
    model = load("ours")
    figures = timed(lambda: model.set_classes(coco()))
    model.save_prompt_embeddings("coco.npz")
    return {"call": figures["seconds"]}


def unseen_names(checkpoint: str) -> Figures:
    """Both encoders are in memory. Stock's `set_classes` would reload its own, so it is spared that."""
    stock, ours, names = load("stock", checkpoint), load("ours", checkpoint), coco()

    def run_stock() -> None:
        stock.set_classes(names, stock.model.get_text_pe(names, cache_clip_model=True))

    def run_ours() -> Figures:
        ours.cache.clear()
        return timed(lambda: ours.set_classes(names))

    contenders = {"stock": partial(timed, run_stock), "ours": run_ours}
    medians(contenders, 2)  # TorchScript optimises in its first runs.
    figures = medians(contenders, REPEATS)
    difference = (stock.model.pe - ours.model.pe).abs().max().item()
    assert difference < 1e-5
    return {side: figures[side]["seconds"] for side in figures} | {"difference": difference}


def first_call(side: str) -> Figures:
    model, names = load(side), coco()
    return {"call": timed(lambda: model.set_classes(names))["seconds"]}


def stock_script(prompts: str) -> Figures:
    """`prompts` is "npz", or how many names to encode."""
    model, figures = load("stock"), {}
    if prompts == "npz":
        model.load_prompt_embeddings("coco.npz")
    else:
        figures["call"] = timed(lambda: model.set_classes(coco()[: int(prompts)]))["seconds"]
    model.predict("bus.jpg")
    return figures


def many_names(copies: str) -> Figures:
    """LVIS's 1,203 names, each copy behind another letter so that the copies share no work."""
    import resource

    model = load("ours")
    model.cache.clear()
    model.set_classes(coco())
    lvis = Path("lvis.txt").read_text().splitlines()
    names = [f"{letter} {name}" for letter in "abcdefghij"[: int(copies)] for name in lvis]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = timed(lambda: model.set_classes(names))["seconds"]
    return {
        "call": seconds,
        "added": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6,
    }


def child(step: Callable[..., Figures], *arguments: str) -> Callable[[], Figures]:
    return partial(process, "-m", "benchmarks.class_embeddings", step.__name__, *arguments)


def compare_unseen(checkpoint: str, encoder: str) -> None:
    run = child(unseen_names, checkpoint)()
    report(f"set_classes, 80 unseen names, {encoder} loaded", run["stock"], run["ours"])
    print(f"  largest difference from stock's embeddings: {run['difference']:.1e}")


def unseen() -> None:
    compare_unseen(FROZEN_MODEL, "YOLOE-26's frozen encoder")
    compare_unseen(MODEL, "encoder")


def detect(names: list[str]) -> Figures:
    return process("-m", "yoloe_cache.cli", "detect", "bus.jpg", "--json", "--classes", ",".join(names))


def first_detect(names: list[str]) -> Figures:
    """The weights are on disk, and the cache is empty."""
    with TemporaryDirectory() as empty, patch.dict(os.environ, PROMPT_CACHE_URL=empty):
        return detect(names)


def first_runs() -> None:
    """Few names are our worst case, since stock's encoder then has little to do."""
    for count in (80, 3):
        turns = {"stock": child(stock_script, str(count)), "ours": partial(first_detect, coco()[:count])}
        runs = medians(turns, PROCESS_REPEATS)
        report(f"first detect process, {count} classes", runs["stock"]["seconds"], runs["ours"]["seconds"])


def processes() -> None:
    detect(coco())
    peers = {"Ultralytics": "80", "Ultralytics with an NPZ file": "npz"}
    turns = {name: child(stock_script, prompts) for name, prompts in peers.items()}
    turns |= {"first call": child(first_call, "ours"), "ours": partial(detect, coco())}
    runs = medians(turns, PROCESS_REPEATS)
    calls = runs["Ultralytics"]["call"], runs.pop("first call")["call"]
    report("set_classes, 80 cached names, first call in a process", *calls)
    ours = runs["yoloe-cache, warm"] = runs.pop("ours")
    for name in peers:
        report(f"warm detect process; the peer is {name}", runs[name]["seconds"], ours["seconds"])
        report("  peak memory", runs[name]["megabytes"], ours["megabytes"], "{:.0f} MB".format)
    chart.draw(
        "One process: 80 classes in one photo, with a seeded YOLOE-11s", runs, ROOT / "docs/warm-start.png"
    )


def long_lists() -> None:
    sizes = {"1,203": child(many_names, "1"), "12,030": child(many_names, "10")}
    for count, figures in medians(sizes, REPEATS).items():
        print(f"{count} unseen names: {duration(figures['call'])}, peak memory +{figures['added']:.0f} MB")


PARTS = {part.__name__: part for part in (first_runs, processes, unseen, long_lists)}

if __name__ == "__main__":
    if set(sys.argv[1:]) <= PARTS.keys():
        with workplace():
            child(write_models)()
            print(f"The very first call, which converts the encoder: {duration(child(prepare)()['call'])}")
            for name in sys.argv[1:] or PARTS:
                PARTS[name]()
    else:
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
