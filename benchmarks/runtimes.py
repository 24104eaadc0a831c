"""A `Detector`'s frame on each runtime, beside stock and Ultralytics' frozen exports, with a seeded 11s."""

import itertools
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import report, steady_seconds, workplace

MODEL = "yoloe-11s-seg.pt"
DETECTIONS = 20
RUNTIMES = ("torch", "onnx", "openvino")


def frozen_exports(stock: Any) -> dict[str, Any]:
    """For bus.jpg's own shape, so that they compute no more padding than we do. It wants onnxslim."""
    import ultralytics

    export = partial(stock.export, imgsz=(640, 480))
    folder = export(format="openvino")
    files = {"onnx": export(format="onnx"), "openvino": folder, "openvino, its own precision": folder}
    models = {name: ultralytics.YOLO(file, task="segment") for name, file in files.items()}
    models["openvino"].predict("bus.jpg")
    backend = models["openvino"].predictor.model.backend  # Where it can, it would choose bfloat16.
    graph = backend.ov.Core().read_model(next(Path(folder).glob("*.xml")))
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    backend.ov_compiled_model = backend.compile_model(graph, config=settings)
    return models


def main() -> None:
    import cv2

    from benchmarks.stock import load_stock
    from cache_core import Budget
    from tests.support import seeded
    from yoloe_cache import Detector
    from yoloe_cache.vocabulary import embedder

    seeded.write_full_size_encoders(Path())
    stock, coco = load_stock(seeded.write_checkpoint(MODEL)), seeded.dataset_names("coco")
    image = cv2.imread(shutil.copy(seeded.PHOTOS[0], "bus.jpg"))
    ours = {runtime: Detector(MODEL, runtime) for runtime in RUNTIMES}
    stock.load_prompt_embeddings(ours["onnx"].save_prompt_embeddings("coco.npz", coco))

    def threshold(names: list[str]) -> float:
        """Seeded scores mean nothing, so it is set where a photo's usual number of boxes pass."""
        scores = ours["onnx"].detect(image, names, 0.01, max_det=10_000).scores
        return float(scores[DETECTIONS - 1 : DETECTIONS + 1].mean())

    conf = threshold(coco)
    export = ["export", "--model", MODEL, "--output", "int8", "--int8", seeded.PHOTOS[0].parent]
    subprocess.run([sys.executable, "-m", "yoloe_cache.cli", *export], check=True, capture_output=True)

    peers = {"stock": stock} | {f"frozen {name}": model for name, model in frozen_exports(stock).items()}
    frames: dict[str, Callable[[], Any]] = {
        name: partial(model.predict, image, conf=conf, agnostic_nms=True) for name, model in peers.items()
    }
    for runtime, detector in ours.items():
        frames[runtime] = partial(detector.detect, image, coco, conf)
        frames[f"{runtime} with masks"] = partial(detector.detect, image, coco, conf, masks=True)
        assert len(frames[f"{runtime} with masks"]()) == len(frames["stock"]()[0])
    for runtime in RUNTIMES[1:]:
        frames[f"{runtime} int8"] = partial(Detector("int8", runtime).detect, image, Path("coco.npz"), conf)

    lvis = seeded.dataset_names("lvis")
    lists = itertools.cycle([(names := lvis[n : n + 80], threshold(names)) for n in range(0, 560, 80)])

    def seen(detector: Detector, is_first_use: bool) -> None:
        if is_first_use:
            embedder._remembered.clear()
        detector.detect("bus.jpg", *next(lists))

    for tier, budget in (("memory", None), ("disk", Budget(hot=0))):
        detector = Detector(MODEL, cache_images=True, image_budget=budget)
        frames[f"seen file, from {tier}"] = partial(seen, detector, False)
        frames[f"seen file, from {tier}, names new to the process"] = partial(seen, detector, True)

    times = steady_seconds(frames)
    for name in list(frames)[1:]:
        report(f"{name}; the peer is stock", times["stock"], times[name])
    for name in list(peers)[1:]:
        runtime = name.split()[1].rstrip(",")
        report(f"with masks; the peer is {name}", times[name], times[f"{runtime} with masks"])


if __name__ == "__main__":
    with workplace():
        main()
