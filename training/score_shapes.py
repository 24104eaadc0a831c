"""Score the `shapes` model on scenes it has not seen: `python -m training.score_shapes`."""

import io
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import click
import numpy as np

from training.shapes import HELD_OUT, NAMES, write_dataset
from yoloe_cache import CachedYOLOE, Detector
from yoloe_cache.export.writing import export

REQUIRED_MAP50 = 0.9
CALIBRATION_SCENES = 64
ROW = "{:<14}  mAP50: box {:.3f}, mask {:.3f}  mAP50-95: box {:.3f}, mask {:.3f}"
AS_IN_VAL: dict[str, Any] = {"conf": 0.001, "agnostic_nms": False, "max_det": 100}  # COCO counts 100 at most.

Scores = tuple[float, float, float, float]  # Box and mask mAP50, then their mAP50-95.


def score(names: Sequence[str], count: int, seed: int) -> Scores:
    """By Ultralytics' `val`, on `count` new scenes that hold only `names`."""
    with tempfile.TemporaryDirectory() as folder:
        data = write_dataset(Path(folder, "data"), count, seed, names)
        model = CachedYOLOE("shapes", cache="memory://")
        metrics = model.val(data=str(data), project=folder, plots=False, verbose=False)
    return float(metrics.box.map50), float(metrics.seg.map50), float(metrics.box.map), float(metrics.seg.map)


def score_runtimes(count: int, seed: int) -> Iterator[tuple[str, Scores]]:
    """Through `Detector`, on the trained names. int8 is calibrated on other scenes than it is scored on."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scenes = write_dataset(folder / "scenes", count, seed).parent
        photos = write_dataset(folder / "calibration", CALIBRATION_SCENES, seed + 1).with_name("images")
        cache, int8 = folder / "cache", folder / "int8"
        export("shapes", int8, cache=cache, with_encoder=True, int8_photos=[str(photos)])
        for runtime in ("torch", "onnx", "openvino"):
            yield runtime, score_detector(Detector("shapes", runtime, cache=cache, device="cpu"), scenes)
        for runtime in ("onnx", "openvino"):
            yield f"{runtime}, int8", score_detector(Detector(int8, runtime, cache=cache), scenes)


def score_detector(detector: Detector, scenes: Path) -> Scores:
    """By pycocotools. `scenes` is a folder from `write_dataset`."""
    encode = import_module("pycocotools.mask").encode
    photos = sorted(scenes.glob("images/*.jpg"))
    images, truths, results = [], [], []
    for number, found in enumerate(detector.stream(photos, list(NAMES), masks=True, **AS_IN_VAL)):
        height, width = found.image_shape
        images.append({"id": number, "height": height, "width": width})
        for line in (scenes / "labels" / f"{photos[number].stem}.txt").read_text().splitlines():
            class_id, *points = line.split()
            polygon = np.array(points, float).reshape(-1, 2) * (width, height)
            box = [*polygon.min(0), *polygon.max(0)]
            truths.append(_annotation(number, int(class_id), box, [polygon.ravel().tolist()]))
        assert found.masks is not None
        for row, pixels in enumerate(found.masks):
            runs = encode(np.asfortranarray(pixels.view(np.uint8)))
            result = _annotation(number, int(found.class_ids[row]), found.boxes[row].tolist(), runs)
            results.append(result | {"score": float(found.scores[row])})
    box, mask = (_precisions(images, truths, results, kind) for kind in ("bbox", "segm"))
    return box[1], mask[1], box[0], mask[0]


def _annotation(image: int, class_id: int, box: Sequence[float], segmentation: Any) -> dict[str, Any]:
    left, top, right, bottom = box
    return {
        "image_id": image,
        "category_id": class_id,
        "bbox": [left, top, right - left, bottom - top],
        "area": (right - left) * (bottom - top),
        "segmentation": segmentation,
        "iscrowd": 0,
    }


def _precisions(images: list[Any], truths: list[Any], results: list[Any], kind: str) -> list[float]:
    """mAP50-95 and mAP50."""

    def dataset(annotations: list[Any]) -> Any:
        coco = import_module("pycocotools.coco").COCO()
        coco.dataset = {
            "images": images,
            "categories": [{"id": number} for number in range(len(NAMES))],
            "annotations": [one | {"id": number} for number, one in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation = import_module("pycocotools.cocoeval").COCOeval(dataset(truths), dataset(results), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [float(value) for value in evaluation.stats[:2]]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--count", type=click.IntRange(1), default=200, help="Scenes for each score.")
@click.option("--seed", default=1, help="Seed for the scenes. Training uses 0.")
def main(count: int, seed: int) -> None:
    trained, held_out = score(NAMES, count, seed), score(HELD_OUT, count, seed)
    runtimes = dict(score_runtimes(count, seed))
    for title, scores in ({"Trained names": trained, "Held-out pairs": held_out} | runtimes).items():
        click.echo(ROW.format(title, *scores))
    if min(min(scores[:2]) for scores in (trained, *runtimes.values())) < REQUIRED_MAP50:
        raise click.ClickException(f"The trained names must score at least {REQUIRED_MAP50}.")


if __name__ == "__main__":
    main()
