"""How much `teach` gains on new pictures, as stock Ultralytics sees them at its default `conf`, and its time.

python -m benchmarks.teaching [tasks] [probing] [time] [bccd] [--bccd FOLDER] [--weights FOLDER]
"""

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import Figures, medians, report, workplace

PICTURES, NEW_PICTURES, CROPS = 40, 150, 30
# The fit's constants were chosen on these, with other seeds.
TUNED_ON = "cracked-red-circle", "cracked-shape", "clean-red-circle", "warm-triangle"
PROBED, EPOCHS = "cracked-red-circle", 80
Scenes = Sequence[tuple[Any, Any]]  # Each picture with its objects' boxes.


def timed(work: Callable[[], object]) -> Figures:
    """Count the processor's time, on all threads, which other programs disturb less than the clock's."""
    start = time.process_time()
    work()
    return {"seconds": time.process_time() - start}


def stock_f1(stock: Any, scenes: Scenes, **options: Any) -> float:
    from yoloe_cache.teaching.matching import counts, match

    found = ((stock.predict(image, **options)[0].boxes.numpy(), boxes) for image, boxes in scenes)
    return counts([match(one.xyxy, one.conf, boxes) for one, boxes in found]).f1


def f1_of(detector: Any, classes: Any, scenes: Scenes, **options: Any) -> float:
    """Save the classes, and judge the file in stock Ultralytics."""
    from benchmarks.stock import load_stock

    stock = load_stock(detector.model.path)
    stock.load_prompt_embeddings(detector.save_prompt_embeddings("judged.npz", classes))
    return stock_f1(stock, scenes, **options)


def example_boxes(detector: Any, truths: Iterable[Any], label: str, imgsz: int | None = None) -> Any:
    """Return the mean of the pictures' example embeddings, which is how Ultralytics joins several."""
    from yoloe_cache.vocabulary.vocabulary import Vocabulary, unit_rows

    rows = []
    for truth in (one for one in truths if one.objects):
        example = {"image": truth.path, "boxes": [one.box for one in truth.objects]}
        try:
            rows.append(detector.vocabulary({label: example}, imgsz=imgsz).embeddings)
        except ValueError as error:
            print(f"Left out of the examples: {error}")
    return Vocabulary([label], unit_rows(sum(rows[1:], rows[0])))


def judged_crops(detector: Any, truths: Sequence[Any], label: str) -> list[Any]:
    """Judge `CROPS` of the text's own proposals, drawn at random, by the exact labels."""
    import numpy as np

    from yoloe_cache.labelling.records import Detection
    from yoloe_cache.teaching.matching import MIN_IOU, overlaps

    found = [(truth, box) for truth in truths for box in detector.detect(truth.path, [label], 0.05).boxes]
    judged: dict[str, Any] = {}
    for number in np.random.default_rng(0).permutation(len(found))[:CROPS]:
        truth, box = found[number]
        part = judged.setdefault(truth.path, truth._replace(objects=[], rejected=[], is_complete=False))
        is_right = (overlaps(box, [one.box for one in truth.objects]) >= MIN_IOU).any()
        (part.objects if is_right else part.rejected).append(Detection(label, 0, 1.0, box.tolist()))
    return list(judged.values())


def prepared(name: str) -> tuple[str, Path, Scenes]:
    """Return a task's text, its labelled pictures' `data.yaml`, and the new pictures."""
    from training.marks import TASKS, marked_scenes, write_task

    task, seed, data = TASKS[name], 100 + list(TASKS).index(name), Path(name, "data.yaml").absolute()
    if not data.exists():
        write_task(data.parent, task, PICTURES, seed)
    scenes = marked_scenes(task, NEW_PICTURES, seed + 100)
    return task.text, data, [(image, [one.box for one in shapes]) for image, shapes in scenes]


def tasks() -> None:
    from training.marks import TASKS
    from yoloe_cache import Detector, teach
    from yoloe_cache.teaching.taught import TooFewExamplesError
    from yoloe_cache.teaching.truth import read_truth

    toy, table = Detector("shapes", cache_images=True), []
    print("F1 of: text, example boxes, taught, judged crops")
    for name in TASKS:
        text, data, scenes = prepared(name)
        truths, taught = read_truth(data, {0: text}), teach(toy, data, [text])
        try:
            from_crops: Any = teach(toy, judged_crops(toy, truths, text), [text])
        except TooFewExamplesError as error:
            print(error)
            from_crops = [text]
        contenders = [text], example_boxes(toy, truths, text), taught, from_crops
        table.append([f1_of(toy, classes, scenes) for classes in contenders])
        lesson, role = taught.lessons[text], "tuned on" if name in TUNED_ON else "unseen"
        notes = f"{role}; {lesson.before.objects} objects; {lesson.method}, foretold {lesson.after.f1:.2f}"
        print(f"{name:<22}", *(f"{f1:.3f}" for f1 in table[-1]), notes, flush=True)
    unseen = [row for name, row in zip(TASKS, table, strict=True) if name not in TUNED_ON]
    for title, rows in (("mean", table), ("mean of the unseen", unseen)):
        print(f"{title:<22}", *(f"{statistics.mean(column):.3f}" for column in zip(*rows, strict=True)))


def probing() -> None:
    """Run Ultralytics' linear probing, with the optimizer of its own recipe."""
    from ultralytics.models.yolo.yoloe import YOLOEPESegTrainer

    from benchmarks.stock import load_stock
    from yoloe_cache import Detector, bundled, teach

    (text, data, scenes), toy = prepared(PROBED), Detector("shapes")
    start = time.process_time()
    teach(toy, data, [text])
    ours = time.process_time() - start

    import torch
    from ultralytics.nn.tasks import YOLOEModel

    # The trainer sizes the toy's head by the number of classes, and with under 80 it would drop the weights.
    names = [text, *(f"unused {number}" for number in range(79))]
    data.write_text(json.dumps({"train": "images", "val": "images", "names": names}))
    # Stock can't open the toy's text encoder, so it is handed the text's embedding.
    embedding = torch.zeros(1, len(names), toy.model.head.width)
    embedding[0, 0] = torch.tensor(toy.vocabulary([text]).embeddings[0])
    YOLOEModel.get_text_pe = lambda *_, **__: embedding  # type: ignore[method-assign]
    stock = load_stock(str(bundled.CHECKPOINT))
    shutil.copy(bundled.CONFIG, ".")  # The trainer builds the network anew.
    head = len(stock.model.model) - 1
    frozen = [str(layer) for layer in range(head)]
    frozen += [f"{head}.{name}" for name, _ in stock.model.model[-1].named_children() if "cv3" not in name]
    frozen += [f"{head}.cv3.{level}.{layer}" for level in range(3) for layer in range(2)]
    recipe = {
        "optimizer": "AdamW",
        "lr0": 1e-3,
        "warmup_bias_lr": 0.0,
        "weight_decay": 0.025,
        "momentum": 0.9,
    }
    quiet = {"val": False, "plots": False, "workers": 0, "project": str(Path("runs").absolute())}
    start, size = time.process_time(), toy.model.head.imgsz
    stock.train(
        data=str(data), trainer=YOLOEPESegTrainer, freeze=frozen, epochs=EPOCHS, imgsz=size, **recipe, **quiet
    )
    report(
        f"{PROBED}: {EPOCHS} epochs of probing, and teach with no cache", time.process_time() - start, ours
    )
    print(f"F1 after probing: {stock_f1(stock, scenes, classes=[0]):.3f}", flush=True)


def speed(weights: Path | None) -> None:
    """Time a seeded 11s. Its boxes mean nothing, so some of its own serve as labels."""
    import cv2
    import numpy as np

    from benchmarks.stock import load_stock
    from tests.support import seeded
    from training.shapes import draw_scene
    from yoloe_cache import Detector, teach
    from yoloe_cache.labelling.records import Detection
    from yoloe_cache.teaching.truth import Truth

    model = (weights or Path()) / "yoloe-11s-seg.pt"
    if weights is None:
        seeded.write_full_size_encoders(Path())
        seeded.write_checkpoint(model)
    ours, rng, truths = Detector(model, cache_images=True), np.random.default_rng(0), []
    classes = ours.vocabulary(["thing"])
    for path in (f"{number}.jpg" for number in range(PICTURES)):
        cv2.imwrite(path, draw_scene(rng).image)
        boxes = ours.detect(path, classes, 0, max_det=10_000).boxes[:12:4].tolist()
        truths.append(
            Truth(path, None, path, [Detection("thing", 0, 1.0, box) for box in boxes], [], True, [])
        )
    assert ours.image_cache is not None
    ours.image_cache.flush()
    stock, frames = load_stock(str(model)), [cv2.imread(one.path) for one in truths[:20]]
    stock.load_prompt_embeddings(ours.save_prompt_embeddings("thing.npz", classes))
    print("Stock finds", len(stock.predict(frames[0])[0]), "objects in a frame.")
    runs = {
        "stock": lambda: timed(lambda: [stock.predict(frame) for frame in frames]),
        "ours": lambda: timed(lambda: teach(ours, truths, classes)),
    }
    seconds = [figures["seconds"] for figures in medians(runs, 3).values()]
    report(f"20 of stock's frames, and teaching a class from {PICTURES} pictures", *seconds)


def white_cells(folder: Path) -> None:
    from yoloe_cache import Detector, evaluate, teach
    from yoloe_cache.teaching.truth import read_truth

    toy, classes = Detector("shapes", cache_images=True), {"WBC": "purple circle"}
    every = {"RBC": "red circle", **classes, "Platelets": "blue circle"}
    for name, score in evaluate(toy, folder, every, imgsz=128).items():
        print(f"{name}: AP50 {score.ap50:.2f}, F1 {score.f1:.2f}, proposed {score.proposed:.2f}")
    truths = sorted(read_truth(folder, {0: "WBC"}), key=lambda one: one.path)
    first, scenes = truths[:PICTURES], [(t.path, [one.box for one in t.objects]) for t in truths[PICTURES:]]
    contenders = classes, example_boxes(toy, first, "WBC", 128), teach(toy, first, classes, imgsz=128)
    scores = (f"{f1_of(toy, one, scenes, imgsz=128):.3f}" for one in contenders)
    print(
        f"White cells in {len(scenes)} other photos, F1 of text, example boxes, taught:", *scores, flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tasks", "time", "bccd", "probing"])
    parser.add_argument("--bccd", type=lambda text: Path(text).absolute(), help="The BCCD data set's folder.")
    parser.add_argument("--weights", type=lambda text: Path(text).absolute(), help="Has 11s and its encoder.")
    given = parser.parse_args()
    with workplace():
        if "tasks" in given.parts:
            tasks()
        if "time" in given.parts:
            speed(given.weights)
        if "bccd" in given.parts and given.bccd:
            white_cells(given.bccd)
        if "probing" in given.parts:  # Last, because it patches Ultralytics.
            probing()
