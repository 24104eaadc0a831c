"""AP, AP50 and F1 of a trained model on a data set that people labelled.

    python -m benchmarks.accuracy FOLDER [--classes-file FILE] [--model NAME] [--choose]

It reports `val`, or everything if there is no such split. `--choose` compares templates and thresholds on
`train` instead. Features stay in your image cache, so only the first run takes long.
"""

import argparse
from itertools import product
from pathlib import Path
from statistics import fmean
from xml.etree.ElementTree import parse

import numpy as np

from yoloe_cache import Detector, evaluate, read_classes
from yoloe_cache.teaching import matching
from yoloe_cache.teaching.evaluation import LOWEST_CONF
from yoloe_cache.teaching.truth import read_truth
from yoloe_cache.vocabulary.prompts import Classes

TEMPLATES = "{}", "a {}", "a photo of a {}", "a photo of the {}", "an image of a {}"
IOUS = 0.3, 0.5, 0.7
CONFS = 0.05, 0.1, 0.125, 0.15, 0.2, 0.25


def choose(detector: Detector, folder: Path, classes: Classes) -> None:
    truths = read_truth(folder, detector.vocabulary(classes).names, "train", read=detector.read)
    print(f"{'Template':<20} IoU   AP50  F1 at " + "  ".join(f"{conf:<5}" for conf in CONFS))
    for template, iou in product(TEMPLATES, IOUS):
        vocabulary = detector.vocabulary(classes, template)
        matches: dict[str, list[matching.Matches]] = {name: [] for name in classes}
        for truth in truths:
            found = detector.detect(truth.path, vocabulary, conf=LOWEST_CONF, iou=iou, max_det=10_000)
            for name in {*found.names, *(box.name for box in truth.objects)}:
                matches[name].append(matching.match_class(found, truth, name))
        labelled = [pictures for pictures in matches.values() if any(found.objects for found in pictures)]
        ap50 = np.mean([matching.precision_curves(pictures)[0] for pictures in labelled])
        f1s = (fmean(matching.counts(pictures, conf).f1 for pictures in labelled) for conf in CONFS)
        print(f"{template:<20} {iou}  {ap50:.3f}        " + "  ".join(f"{f1:.3f}" for f1 in f1s), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a YOLO or Pascal VOC data set")
    parser.add_argument("--classes-file", type=Path, help="by default the folder's data.yaml or annotations")
    parser.add_argument("--model", default="google/owlvit-base-patch32")
    parser.add_argument("--choose", action="store_true")
    given = parser.parse_args()
    detector = Detector(given.model, cache_images=True)
    if given.classes_file or (given.folder / "data.yaml").is_file():
        classes = read_classes(given.classes_file or given.folder / "data.yaml")
    else:
        files = given.folder.rglob("*.xml")
        names = sorted({tag.text.strip() for file in files for tag in parse(file).iterfind("object/name")})
        classes = Classes({name: [name] for name in names}, list(range(len(names))))
    if given.choose:
        return choose(detector, given.folder, classes)
    scores = evaluate(detector, given.folder, classes)
    objects, mean = sum(score.objects for score in scores.values()), scores.mean
    print(f"{scores.pictures} pictures, {objects} objects, default settings")
    return print(f"AP {mean['ap']:.3f}  AP50 {mean['ap50']:.3f}  F1 {mean['f1']:.3f}")


if __name__ == "__main__":
    main()
