"""Seeded pictures of coloured shapes, with exact labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray

COLOURS = {  # BGR
    "red": (50, 45, 220),
    "green": (75, 175, 50),
    "blue": (225, 105, 40),
    "yellow": (45, 220, 240),
    "purple": (190, 60, 150),
    "orange": (30, 135, 245),
}
CORNERS = {"circle": 48, "square": 4, "triangle": 3}

# Training sees each of these words, but never these pairs.
HELD_OUT = ("purple triangle", "orange square")
NAMES = tuple(name for colour in COLOURS for form in CORNERS if (name := f"{colour} {form}") not in HELD_OUT)

MAX_SHAPES = 7
SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class Shape:
    """One labelled object. Coordinates are in pixels from the picture's top left corner."""

    name: str
    polygon: NDArray[np.float32]  # (corners, 2), as x and y

    @property
    def box(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom."""
        (left, top), (right, bottom) = self.polygon.min(0).tolist(), self.polygon.max(0).tolist()
        return left, top, right, bottom


@dataclass(frozen=True)
class Scene:
    image: NDArray[np.uint8]  # (height, width, 3), BGR
    objects: tuple[Shape, ...]


def draw_scene(
    rng: np.random.Generator, names: Sequence[str] = NAMES, width: int = 640, height: int = 480
) -> Scene:
    """Draw from one to `MAX_SHAPES` shapes that don't overlap. Names are picked with replacement."""
    image = _background(rng, width, height)
    objects = []
    for x, y, radius in _places(rng, width, height):
        name = names[int(rng.integers(len(names)))]
        shape = make_shape(name, x, y, radius, angle=rng.uniform(0, 360))
        tint = COLOURS[name.split()[0]] * np.array(rng.uniform(0.85, 1.08)) + rng.uniform(-12, 12, 3)
        fill_polygon(image, shape.polygon, tint.clip(0, 255).tolist())
        objects.append(shape)
    return Scene(image, tuple(objects))


def sample_scene() -> Scene:
    """The 640 x 480 picture in `assets/shapes.jpg`."""
    objects = (
        make_shape("red circle", 135, 135, 76),
        make_shape("blue square", 335, 140, 92, angle=33),
        make_shape("yellow circle", 530, 115, 54),
        make_shape("purple square", 125, 350, 76, angle=62),
        make_shape("green triangle", 325, 362, 98, angle=8),
        make_shape("yellow circle", 522, 328, 72),
    )
    image = np.linspace((246, 243, 240), (226, 216, 208), 480)[:, None].repeat(640, 1).astype(np.uint8)
    for shape in objects:
        fill_polygon(image, shape.polygon, COLOURS[shape.name.split()[0]])
    return Scene(image, objects)


def write_dataset(folder: str | Path, count: int, seed: int, names: Sequence[str] = NAMES) -> Path:
    """Write `count` scenes of mixed sizes as an Ultralytics segmentation dataset; return its `data.yaml`."""
    root = Path(folder).resolve()
    for part in ("images", "labels"):
        (root / part).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    sizes = [(640, 480), (480, 640), (640, 360), (320, 320)]
    for index in range(count):
        width, height = sizes[rng.integers(len(sizes))]
        scene = draw_scene(rng, names, width, height)
        cv2.imwrite(str(root / "images" / f"{index:05}.jpg"), scene.image)
        with (root / "labels" / f"{index:05}.txt").open("w") as labels:
            for shape in scene.objects:
                points = (shape.polygon / (width, height)).ravel()
                print(names.index(shape.name), *(f"{value:.5f}" for value in points), file=labels)
    # Ultralytics insists on both splits. With no `path` it looks beside this file, so the folder can move.
    data = root / "data.yaml"
    data.write_text(yaml.safe_dump({"train": "images", "val": "images", "names": dict(enumerate(names))}))
    return data


def make_shape(name: str, x: float, y: float, radius: float, angle: float = 0) -> Shape:
    """A regular polygon with its corners on the given circle, the first `angle` degrees from the top."""
    corners = CORNERS[name.split()[1]]
    turns = np.radians(angle + np.arange(corners) * 360 / corners)
    polygon = np.stack([x + radius * np.sin(turns), y - radius * np.cos(turns)], axis=1)
    return Shape(name, polygon.astype(np.float32))


def fill_polygon(
    image: NDArray[np.uint8], polygon: NDArray[np.float32], colour: Sequence[float], smooth: bool = True
) -> None:
    # OpenCV puts whole coordinates at the centres of pixels; labels put them at the corners.
    points = np.round((polygon - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)
    cv2.fillConvexPoly(image, points, colour, cv2.LINE_AA if smooth else cv2.LINE_8, SUBPIXEL_BITS)


def _background(rng: np.random.Generator, width: int, height: int) -> NDArray[np.uint8]:
    """A tinted grey, from black to white, that is flat, shaded or mottled."""
    cells = rng.choice([1, 2, 4, 12])
    grid = rng.uniform(0, 270) + rng.normal(0, 10, 3) + rng.normal(0, 14, (cells, cells, 1))
    grid = (grid + rng.normal(0, 5, grid.shape)).clip(0, 255).astype(np.uint8)
    return np.asarray(cv2.resize(grid, (width, height)), dtype=np.uint8)


def _places(rng: np.random.Generator, width: int, height: int) -> list[tuple[float, float, float]]:
    """Circles, as x, y and radius, that lie inside the picture and apart from each other."""
    wanted = rng.integers(1, MAX_SHAPES + 1)
    places: list[tuple[float, float, float]] = []
    for _ in range(10 * wanted):
        # The model scales a picture by its longer side, so sizes follow that side.
        radius = min(0.055 * 4 ** rng.random() * max(width, height), 0.45 * min(width, height))
        x, y = rng.uniform(radius, width - radius), rng.uniform(radius, height - radius)
        if all(math.hypot(x - u, y - v) > 1.05 * (radius + r) for u, v, r in places):
            places.append((x, y, radius))
        if len(places) == wanted:
            break
    return places
