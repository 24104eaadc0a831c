"""Which anchors an index keeps."""

import cv2
import numpy as np
import pytest

from training.marks import TASKS, marked_scenes, write_task
from yoloe_cache import Detector, PhotoIndex, teach
from yoloe_cache.search.objects import farthest_first

HERE, THERE, PADDING = [0, 0, 10, 10], [20, 20, 30, 30], [0, 30, 10, 30]
CAT, WALL = [1, 0], [0, 1]


def chosen(count, *anchors):
    potentials, directions, boxes = (np.array(column, np.float32) for column in zip(*anchors, strict=True))
    return farthest_first(potentials, directions @ directions.T, boxes, count)


def test_something_else_comes_before_a_likelier_repeat():
    assert chosen(2, (0.8, CAT, HERE), (0.9, CAT, HERE), (0.01, WALL, HERE)) == [1, 2]


def test_a_look_alike_in_another_place_comes_before_an_unlikely_thing():
    assert chosen(2, (0.9, CAT, HERE), (0.01, WALL, HERE), (0.5, CAT, THERE)) == [0, 2]


def test_no_anchor_is_kept_twice_or_from_the_padding():
    assert chosen(9, (1, WALL, PADDING), (0, CAT, HERE), (0, CAT, HERE)) == [1, 2]
    assert chosen(9, (1, WALL, PADDING)) == []


@pytest.mark.slow
def test_a_class_that_is_taught_after_indexing_is_found(tmp_path):
    task, detector = TASKS["cracked-shape"], Detector("shapes")
    photos = [str(tmp_path / f"{number}.png") for number in range(60)]
    for photo, (image, _) in zip(photos, marked_scenes(task, len(photos), seed=1), strict=True):
        cv2.imwrite(photo, image)
    (index := PhotoIndex("index", "shapes")).update(photos)
    taught = teach(detector, write_task(tmp_path / "task", task, 20, seed=2), [task.text])
    wanted = {photo for photo in photos if len(detector.detect(photo, taught))}
    found = wanted & {match.path for match in index.search(taught, None)}
    assert len(wanted) > 20 and len(found) >= 0.95 * len(wanted)
