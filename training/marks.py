"""Drawn scenes in which only some shapes count: things for which the toy has no word."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray

from training.shapes import NAMES, Shape, draw_scene

MARKS = ("none", "crack", "spot", "hole")


class Task(NamedTuple):
    text: str  # The nearest that the toy understands. With a word such as "crack" in it, it may find nothing.
    names: tuple[str, ...]  # The shapes that are drawn.
    is_wanted: Callable[[str, str], bool]  # Given a shape's name and its mark.


def _mostly(*names: str) -> tuple[str, ...]:
    return names * (len(NAMES) // len(names)) + NAMES


TASKS = {
    "cracked-red-circle": Task(
        "red circle", _mostly("red circle"), lambda n, m: n == "red circle" and m == "crack"
    ),
    "cracked-shape": Task("shape", NAMES, lambda _, m: m == "crack"),
    "clean-red-circle": Task(
        "red circle", _mostly("red circle"), lambda n, m: n == "red circle" and m == "none"
    ),
    "spotted-blue-square": Task(
        "blue square", _mostly("blue square"), lambda n, m: n == "blue square" and m == "spot"
    ),
    "damaged-green-shape": Task(
        "green circle",
        _mostly("green circle", "green square", "green triangle"),
        lambda n, m: n.startswith("green") and m in ("crack", "hole"),
    ),
    "warm-triangle": Task(
        "red triangle",
        _mostly("red triangle", "orange triangle", "yellow triangle", "blue triangle"),
        lambda n, _: n in ("red triangle", "orange triangle", "yellow triangle"),
    ),
    "clean-yellow-triangle": Task(
        "yellow triangle", _mostly("yellow triangle"), lambda n, m: n == "yellow triangle" and m == "none"
    ),
    "blue-or-green-circle": Task(
        "blue circle",
        _mostly("blue circle", "green circle", "red circle"),
        lambda n, _: n in ("blue circle", "green circle"),
    ),
}


def marked_scenes(task: Task, count: int, seed: int) -> Iterator[tuple[NDArray[np.uint8], list[Shape]]]:
    """Yield pictures of 320 x 240 pixels, each with the shapes in it that the task wants."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        scene = draw_scene(rng, task.names, 320, 240)
        marks = rng.choice(MARKS, len(scene.objects), p=(0.35, 0.3, 0.25, 0.1)).tolist()
        pairs = list(zip(scene.objects, marks, strict=True))
        for shape, mark in pairs:
            _draw_mark(scene.image, shape, mark, rng)
        yield scene.image, [shape for shape, mark in pairs if task.is_wanted(shape.name, mark)]


def write_task(folder: Path, task: Task, count: int, seed: int) -> Path:
    """Write a YOLO data set of one class, which is named by the task's text, and return its `data.yaml`."""
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for number, (image, shapes) in enumerate(marked_scenes(task, count, seed)):
        cv2.imwrite(str(folder / "images" / f"{number:03}.png"), image)
        lines = (" ".join(map(str, [0, *(one.polygon / image.shape[1::-1]).ravel()])) for one in shapes)
        (folder / "labels" / f"{number:03}.txt").write_text("".join(f"{line}\n" for line in lines))
    data = folder / "data.yaml"
    data.write_text(yaml.safe_dump({"train": "images", "val": "images", "names": [task.text]}))
    return data


def _draw_mark(image: NDArray[np.uint8], shape: Shape, mark: str, rng: np.random.Generator) -> None:
    centre = shape.polygon.mean(0)
    reach = float(np.linalg.norm((shape.polygon[0] + shape.polygon[1]) / 2 - centre))  # To the nearest side.
    if mark == "crack":
        angle = rng.uniform(0, np.pi)
        line = np.linspace(-0.9, 0.9, 5)[:, None] * [np.cos(angle), np.sin(angle)]
        points = (centre + reach * (line + rng.normal(0, 0.1, line.shape))).astype(np.int32)
        cv2.polylines(image, [points], False, (25, 25, 25), max(round(reach / 7), 2), cv2.LINE_AA)
    elif mark != "none":
        x, y = (centre + reach * rng.uniform(-0.3, 0.3, 2)).astype(int).tolist()
        colour = (240, 240, 240) if mark == "spot" else (25, 25, 25)
        cv2.circle(image, (x, y), round(0.35 * reach), colour, -1, cv2.LINE_AA)
