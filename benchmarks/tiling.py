"""`Detector.detect(tile=…)` beside slicers over stock Ultralytics, with a seeded 11s that has no masks.

SAHI is measured too if it is installed. Like us, it also looks at the whole image; supervision doesn't.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.measure import medians, report, timed, workplace

MODEL = "yoloe-11s.pt"
TILE, OVERLAP = 1000, 0.5  # Steps that fit 3000 x 2000 exactly, so that every slicer cuts the same tiles.
TOY_TILE = 400
DETECTIONS = 20  # In a busy tile.
ROUNDS = 3


def supervision_slicer(stock: Any, conf: float, seen: list[Any]) -> Callable[[Any], Any]:
    import supervision

    def detect(tile: Any) -> Any:
        seen.append(tile)
        return supervision.Detections.from_ultralytics(stock.predict(tile, conf=conf)[0])

    return supervision.InferenceSlicer(detect, slice_wh=TILE, overlap_wh=int(TILE * OVERLAP))


def sahi_slicer(stock: Any, conf: float) -> Callable[[Any], Any]:
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    model = AutoDetectionModel.from_pretrained(
        "ultralytics", model=stock, confidence_threshold=conf, device="cpu"
    )
    return lambda image: get_sliced_prediction(
        image[..., ::-1], model, TILE, TILE, OVERLAP, OVERLAP, verbose=0, auto_slice_resolution=False
    )


def main() -> None:
    import numpy as np

    from benchmarks.stock import load_stock
    from tests.support import seeded
    from tests.support.crowds import NAMES, crowd, times_found
    from yoloe_cache import Detector
    from yoloe_cache.detection.tiling import tile_grid

    image, shapes = crowd()
    toy = Detector("shapes")
    for title, tile in (("without tiles", None), (f"with tiles of {TOY_TILE}", TOY_TILE)):
        found = toy.detect(image, NAMES, tile=tile)
        share = (times_found(shapes, found.boxes, found.names) == 1).mean()
        print(f"The toy finds {share:.1%} of {len(shapes)} objects exactly once {title} ({len(found)} boxes)")

    seeded.write_full_size_encoders(Path())
    stock = load_stock(seeded.write_checkpoint(MODEL))
    ours = {runtime: Detector(MODEL, runtime) for runtime in ("torch", "onnx")}
    stock.load_prompt_embeddings(ours["torch"].save_prompt_embeddings("classes.npz", NAMES))
    grid = tile_grid(image.shape[:2], TILE, OVERLAP)
    tiles = [image[top:bottom, left:right] for left, top, right, bottom in grid]
    # Seeded scores mean nothing, so the threshold is set where a usual number of boxes pass.
    scores = (ours["onnx"].detect(tile, NAMES, 0.001, max_det=10_000).scores for tile in tiles[::4])
    conf = max(float(some[:DETECTIONS].min()) for some in scores)
    stock.predict(tiles[0], conf=conf)
    ours["torch"].detect(tiles[0], NAMES, conf)

    seen: list[Any] = []
    peers = {"supervision": supervision_slicer(stock, conf, seen)}
    if find_spec("sahi"):
        peers["SAHI"] = sahi_slicer(stock, conf)
    runs = peers | {
        runtime: partial(detector.detect, classes=NAMES, conf=conf, tile=TILE, overlap=OVERLAP)
        for runtime, detector in ours.items()
    }
    figures = medians({name: partial(timed, partial(run, image)) for name, run in runs.items()}, ROUNDS)
    assert len(seen) == ROUNDS * len(tiles) and all(map(np.array_equal, seen, tiles))
    for peer in peers:
        for runtime in ours:
            title = f"{len(tiles)} tiles of 3000 x 2000: {peer}, and ours on {runtime}"
            report(title, figures[peer]["seconds"], figures[runtime]["seconds"])


if __name__ == "__main__":
    with workplace():
        main()
