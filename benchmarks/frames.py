"""`predict` beside stock on bus.jpg, with seeded full-size models: class changes, frames, seen images.

`--device 0` puts both sides on a GPU.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from benchmarks.measure import Figures, medians, report, timed, workplace

REPEATS = 11
DETECTIONS = 20
LISTS = 8  # A round draws seven, so no model gets the same one twice running.


def seconds(contenders: dict[str, Callable[[], object]]) -> Figures:
    timers = {name: partial(timed, run) for name, run in contenders.items()}
    medians(timers, 2)
    return {name: figures["seconds"] for name, figures in medians(timers, REPEATS).items()}


def compare(checkpoint: str, nms: bool | None, device: str) -> None:
    import cv2

    from benchmarks.stock import load_stock
    from cache_core import Budget
    from tests.support.seeded import PHOTOS, dataset_names
    from yoloe_cache import CachedYOLOE, Detector
    from yoloe_cache.vocabulary import embedder

    image, lvis = cv2.imread(str(PHOTOS[0])), dataset_names("lvis")
    stock, ours = load_stock(checkpoint), CachedYOLOE(checkpoint)
    lists = itertools.cycle(
        [(lvis[n : n + 80], ours.get_text_pe(lvis[n : n + 80])) for n in range(0, 80 * LISTS, 80)]
    )

    detector = Detector(checkpoint, "torch", device=device, nms=nms)

    def frame_for(names: list[str]) -> Callable[[Any], Any]:
        """Seeded scores mean nothing, so the threshold is set where a photo's usual number of boxes pass."""
        ours.set_classes(names)
        stock.set_classes(names, ours.model.pe)
        scores = ours.predict(image, nms=nms, conf=0.01, device=device)[0].boxes.conf
        conf, classes = float(scores[DETECTIONS - 1 : DETECTIONS + 1].mean()), detector.vocabulary(names)

        def frame(model: Any) -> Any:
            """Copying the boxes back waits for a GPU to finish."""
            return model.predict(image, nms=nms, conf=conf, device=device)[0].boxes.cpu()

        assert len(frame(ours)) == len(frame(stock)) >= 5
        kinds = {"boxes": False, "masks": True}
        times = seconds(
            {"stock": partial(frame, stock), "predict": partial(frame, ours)}
            | {kind: partial(detector.detect, image, classes, conf, masks) for kind, masks in kinds.items()}
        )
        report(f"steady frame, {len(names):,} classes", times["stock"], times["predict"])
        for kind in kinds:
            report(f"  by a Detector on torch, to {kind}", times["stock"], times[kind])
        return frame

    print(f"\n{checkpoint}{', without NMS' if nms is False else ''}")
    frame_for(lvis)
    frame = frame_for(lvis[:80])
    changing, changing_stock = CachedYOLOE(checkpoint), load_stock(checkpoint)
    remembering = {
        "memory": CachedYOLOE(checkpoint, cache_images=True),
        "disk": CachedYOLOE(checkpoint, cache_images=True, image_budget=Budget(hot=0)),
    }
    counts = []

    def change(model: Any) -> None:
        names, embeddings = next(lists)
        model.set_classes(names, embeddings if model is changing_stock else None)
        counts.append(len(frame(model)))

    def first_use(model: Any) -> None:
        """The names are in the cache, but have not yet been through the checkpoint's layer."""
        kept, embedder._remembered = embedder._remembered, LRUCache(embedder.MAX_REMEMBERED)
        change(model)
        embedder._remembered = kept

    times = seconds(
        {"stock": partial(frame, stock), "ours": partial(frame, ours)}
        | {"change": partial(change, changing), "stock change": partial(change, changing_stock)}
        | {tier: partial(change, model) for tier, model in remembering.items()}
        | {
            f"first {name}": partial(first_use, model)
            for name, model in {"change": changing, **remembering}.items()
        }
    )
    report("80 other classes and a frame; the peer is our steady frame", times["ours"], times["change"])
    report("  on the names' first use in the process", times["ours"], times["first change"])
    report("  the same within stock, given ready embeddings", times["stock"], times["stock change"])
    for tier in remembering:
        report(f"seen image from {tier}, 80 other classes; stock's steady frame", times["stock"], times[tier])
        report("  on the names' first use in the process", times["stock"], times[f"first {tier}"])
    print(f"{min(counts)} to {max(counts)} detections, with masks")


def main(device: str) -> None:
    from tests.support import seeded

    seeded.write_full_size_encoders(Path())
    for checkpoint, nms in (
        ("yoloe-11s-seg.pt", None),
        ("yoloe-26n-seg.pt", None),
        ("yoloe-26n-seg.pt", False),
    ):
        compare(str(seeded.write_checkpoint(checkpoint)), nms, device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    chosen = parser.parse_args().device
    with workplace():
        main(chosen)
