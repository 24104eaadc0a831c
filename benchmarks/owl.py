"""The trained OWL-ViT beside transformers, on bus.jpg with 80 classes: a photo, a seen photo, a process."""

import sys
from functools import partial
from itertools import count, cycle
from pathlib import Path

from benchmarks.measure import duration, medians, process, report, steady_seconds, timed, workplace

MODEL, TEMPLATE = "google/owlvit-base-patch32", "a photo of a {}"

STOCK_SCRIPT = f"""
import sys, torch
from PIL import Image
from transformers import OwlViTForObjectDetection, OwlViTProcessor

processor = OwlViTProcessor.from_pretrained({MODEL!r}, local_files_only=True)
model = OwlViTForObjectDetection.from_pretrained({MODEL!r}, local_files_only=True)
image, names = Image.open(sys.argv[1]), open(sys.argv[2]).read().splitlines()
texts = [{TEMPLATE!r}.format(name) for name in names]
with torch.inference_mode():
    outputs = model(**processor(text=[texts], images=image, return_tensors="pt"))
assert len(processor.post_process_grounded_object_detection(outputs, 0.15, [image.size[::-1]])[0]["boxes"])
"""


def prepare() -> None:
    from tests.support.seeded import PHOTOS, dataset_names

    Path("names.txt").write_text("\n".join(dataset_names("coco")))
    Path("bus.jpg").write_bytes(PHOTOS[0].read_bytes())


def processes() -> None:
    detect = "-m", "yoloe_cache.cli", "detect", "bus.jpg", "--model", MODEL, "--classes-file", "names.txt"
    ours = partial(process, *detect, "--json")
    print(f"Our first run, which converts the model: {duration(ours()['seconds'])}")
    runs = medians({"stock": partial(process, "-c", STOCK_SCRIPT, "bus.jpg", "names.txt"), "ours": ours}, 5)
    report("a warm whole process", runs["stock"]["seconds"], runs["ours"]["seconds"])
    report("  its peak memory", runs["stock"]["megabytes"], runs["ours"]["megabytes"], "{:.0f} MB".format)


def photos() -> None:
    import torch
    from PIL import Image
    from transformers import OwlViTForObjectDetection, OwlViTProcessor, pipeline

    from tests.support.seeded import dataset_names
    from yoloe_cache import Detector

    names, image = dataset_names("coco"), Image.open("bus.jpg").convert("RGB")
    others = list(dict.fromkeys(name.partition("/")[0].lower() for name in dataset_names("lvis")))
    texts, model = [TEMPLATE.format(name) for name in names], OwlViTForObjectDetection.from_pretrained(MODEL)
    inputs = OwlViTProcessor.from_pretrained(MODEL)(text=[texts], images=image, return_tensors="pt")
    forward, detect = torch.inference_mode()(partial(model, **inputs)), Detector(MODEL).detect
    assert abs(detect(image, names).scores[0] - float(forward().logits.sigmoid().max())) < 1e-3
    times = steady_seconds({"stock": forward, "ours": partial(detect, image, names)})
    report("a photo; the peer is `forward` alone, with no resizing or NMS", times["stock"], times["ours"])

    stock = pipeline("zero-shot-object-detection", MODEL, device="cpu")
    turns = {"stock": partial(stock, image, texts), "ours": partial(detect, image, names)}
    runs = medians({name: partial(timed, run) for name, run in turns.items()}, 1)  # It is 80 passes.
    report("  the peer is the pipeline", runs["stock"]["seconds"], runs["ours"]["seconds"])

    seen, lists = Detector(MODEL, cache_images=True), [others[n : n + 80] for n in range(0, 640, 80)]
    for known in lists:
        seen.detect("bus.jpg", known)
    cached, numbers = cycle(lists), count()
    again = steady_seconds(
        {
            "80 other cached names": lambda: seen.detect("bus.jpg", next(cached)),
            "a name that was never encoded": lambda: seen.detect("bus.jpg", [f"bus {next(numbers)}"]),
        }
    )
    for title, seconds in again.items():
        report(f"a seen photo and {title}; `forward`", times["stock"], seconds)


if __name__ == "__main__":
    if sys.argv[1:] == ["prepare"]:
        prepare()
    else:
        with workplace():
            process("-m", "benchmarks.owl", "prepare")
            processes()
            photos()
