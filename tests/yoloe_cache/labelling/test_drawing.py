"""Tags and colours in annotated pictures."""

from itertools import combinations

import numpy as np

from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.drawing import class_colour, text_colour
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.writers.pictures import annotated
from yoloe_cache.media.frames import Frame
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source

SHAPE = 480, 640
GREY = 128


def drawn(*objects):
    """Each object is a class id, a score and a box, and the best comes first."""
    ids, scores, boxes = zip(*objects, strict=True)
    names = np.array(["person"] * len(ids), object)
    found = Detections(np.float32(boxes), np.float32(scores), np.array(ids), names, SHAPE, None)
    picture = Picture(np.full((*SHAPE, 3), GREY, np.uint8))
    return annotated(Labelled(Frame(Source("a.jpg", "a.jpg", "a"), picture), found))


def test_a_tag_moves_rather_than_overlap_another():
    first, second = (0, 0.9, [100, 100, 200, 200]), (0, 0.8, [110, 104, 190, 300])
    both = drawn(first, second)
    assert np.array_equal(both[:98], drawn(first)[:98])
    assert (both[108:118, 115:185] != GREY).any(2).mean() > 0.9


def test_tags_hide_no_small_object_in_a_crowd_or_at_the_edge():
    crowd = [(x, y) for y in range(200, 290, 18) for x in range(200, 400, 18)]
    corners = [(50, 0), *crowd]
    canvas = drawn(*[(0, 0.5, [x, y, x + 14, y + 14]) for x, y in corners])
    assert all((canvas[y + 3 : y + 11, x + 3 : x + 11] == GREY).all() for x, y in corners)
    assert (canvas[185:197, 200:260] != GREY).any(2).mean() > 0.9


def test_the_only_object_of_its_class_is_named_even_in_a_crowd():
    crowd = [(0, 0.9, [x, y, x + 14, y + 14]) for y in range(200, 290, 18) for x in range(200, 400, 18)]
    canvas = drawn(*crowd, (1, 0.2, [290, 240, 300, 250]))
    assert (canvas == class_colour(1)).all(2).sum() > 500


def test_weak_scores_can_be_told_apart():
    box = [100, 100, 200, 200]
    assert not np.array_equal(drawn((0, 0.002, box)), drawn((0, 0.004, box)))


def luminance(colour):
    """As WCAG defines it."""
    shares = np.array(colour) / 255
    return np.where(shares <= 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4) @ [
        0.0722,
        0.7152,
        0.2126,
    ]


def test_every_tag_is_readable_and_classes_of_one_hue_differ():
    colours = [class_colour(class_id) for class_id in range(80)]
    for colour in colours:
        darker, lighter = sorted([luminance(colour), luminance(text_colour(colour))])
        assert (lighter + 0.05) / (darker + 0.05) > 3.8
    assert min(np.linalg.norm(np.subtract(*pair)) for pair in combinations(colours[:40], 2)) > 30
