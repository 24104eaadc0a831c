"""A large drawing of many small shapes."""

import numpy as np

from training.shapes import COLOURS, fill_polygon, make_shape

NAMES = ["red circle", "blue square", "green triangle", "yellow circle"]


def draw(shapes, width, height):
    image = np.full((height, width, 3), 215, np.uint8)
    for shape in shapes:
        fill_polygon(image, shape.polygon, COLOURS[shape.name.split()[0]])
    return image


def crowd(seed=0, width=3000, height=2000, spacing=190):
    """The image and its shapes, one at a random place in each cell of a grid."""
    rng, shapes = np.random.default_rng(seed), []
    for top in range(0, height - spacing, spacing):
        for left in range(0, width - spacing, spacing):
            radius = rng.uniform(22, 44)
            x, y = rng.uniform(radius + 4, spacing - radius - 4, 2) + np.array([left, top])
            shapes.append(make_shape(str(rng.choice(NAMES)), x, y, radius, rng.uniform(0, 360)))
    return draw(shapes, width, height), shapes


def times_found(shapes, boxes, names):
    """For each shape, how many boxes have their centre in it; 0 if none has its name and extent."""
    counts, centres = [], (boxes[:, :2] + boxes[:, 2:]) / 2
    for shape in shapes:
        box = np.array(shape.box)
        inside = ((centres > box[:2]) & (centres < box[2:])).all(1)
        fits = np.abs(boxes - box).max(1) < 0.2 * (box[2] - box[0])
        counts.append(int(inside.sum()) * bool((fits & (np.asarray(names) == shape.name)).any()))
    return np.array(counts)
