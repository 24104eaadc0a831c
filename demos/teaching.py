"""Teach the toy to find red and orange triangles only, and score it on pictures that it has not seen."""

import tempfile
from pathlib import Path

import cv2
import numpy as np

from yoloe_cache import Detector, evaluate, teach

WANTED, OTHERS = [(50, 45, 220), (30, 135, 245)], [(75, 175, 50), (225, 105, 40), (45, 220, 240)]  # BGR
rng = np.random.default_rng(0)


def write_dataset(folder: Path, count: int) -> Path:
    """Draw three triangles in each picture, and label the wanted ones in YOLO's format."""
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    for number in range(count):
        image, lines = np.full((240, 320, 3), rng.integers(120, 250), np.uint8), []
        for x in (55, 160, 265):
            colour = (WANTED + OTHERS)[rng.integers(5)]
            turns = rng.uniform(0, 7) + np.radians([0, 120, 240])
            corners = [x, rng.uniform(55, 185)] + rng.uniform(30, 50) * np.c_[np.cos(turns), np.sin(turns)]
            cv2.fillConvexPoly(image, corners.astype(np.int32), colour, cv2.LINE_AA)
            if colour in WANTED:
                lines.append(" ".join(map(str, [0, *(corners / [320, 240]).ravel()])))
        cv2.imwrite(str(folder / "images" / f"{number}.png"), image)
        (folder / "labels" / f"{number}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text("train: images\nval: images\nnames: [warning sign]\n")
    return folder / "data.yaml"


with tempfile.TemporaryDirectory() as folder:
    labelled, unseen = write_dataset(Path(folder, "labelled"), 16), write_dataset(Path(folder, "unseen"), 16)
    detector, classes = Detector("shapes", cache_images=True), {"warning sign": "red triangle"}

    taught = teach(detector, labelled, classes)
    file = detector.save_prompt_embeddings(Path(folder, "taught.npz"), taught)

    print(f"F1 of the text: {evaluate(detector, unseen, classes)['warning sign'].f1:.2f}")
    print(f"F1 once taught: {evaluate(detector, unseen, file)['warning sign'].f1:.2f}")
