"""Matching and AP, against pycocotools."""

import math

import numpy as np
import pytest

from tests.support.coco import coco_precision
from yoloe_cache.teaching.matching import (
    RIGHT,
    UNKNOWN,
    WRONG,
    best_threshold,
    counts,
    match,
    precision_curves,
)

A, B, C = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]


@pytest.mark.parametrize("seed", range(12))
def test_precision_equals_pycocotools_with_crowds_ties_and_empty_pictures(seed):
    rng = np.random.default_rng(seed)

    def boxes(count, largest=9):  # On a coarse grid, so that overlaps tie and fall exactly on thresholds.
        corners = rng.integers(0, 5, (count, 2))
        return np.hstack([corners, corners + rng.integers(4, largest, (count, 2))]).tolist()

    truths = [(boxes(rng.choice([0, 2, 6])), boxes(rng.integers(2), 14)) for _ in range(12)]
    found = [(boxes(n), rng.integers(1, 8, n) / 8) for n in rng.choice([0, 3, 20, 130], 12)]
    ours = precision_curves([match(*one, *truth) for one, truth in zip(found, truths, strict=True)])
    assert ours.mean() > 0
    np.testing.assert_allclose(ours, coco_precision(found, truths), atol=1e-12)


def test_a_picture_of_over_a_hundred_objects_can_score_fully():
    boxes = [[20 * n, 0, 20 * n + 10, 10] for n in range(150)]
    assert precision_curves([match(boxes, np.ones(150), boxes)]).mean() == 1


def test_a_difficult_object_excuses_only_the_detections_that_match_it_best():
    inside, shifted = [1, 1, 4, 4], [2, 0, 12, 10]
    matches = match([A, A, inside, shifted], [0.9, 0.8, 0.7, 0.6], [], difficult=[A])
    assert matches.outcomes[0].tolist() == [UNKNOWN, UNKNOWN, WRONG, UNKNOWN]
    assert matches.outcomes[-1].tolist() == [UNKNOWN, UNKNOWN, WRONG, WRONG]
    beside = match([A, shifted, shifted], [0.9, 0.8, 0.7], [shifted], difficult=[A])
    assert beside.outcomes[0].tolist() == [UNKNOWN, RIGHT, WRONG]


def test_in_a_partly_judged_picture_only_judged_places_count():
    matches = match([A, A, B, C], [0.9, 0.8, 0.7, 0.6], [A], known_wrong=[B])
    assert matches.outcomes[0].tolist() == [RIGHT, WRONG, WRONG, UNKNOWN]


def test_the_best_threshold_does_not_part_equal_scores():
    pictures = [match([A, B, C], [0.9, 0.5, 0.5], [A, B]), match([A, B], [0.5, 0.1], [])]
    threshold, f1 = best_threshold(pictures)
    assert f1 == counts(pictures, threshold).f1 == pytest.approx(2 / 3)
    assert f1 == max(counts(pictures, conf).f1 for conf in np.linspace(0, 1, 101))


def test_without_objects_there_is_no_score():
    pictures = [match([A], [0.9], [])]
    assert np.isnan(precision_curves(pictures)).all() and math.isnan(best_threshold(pictures)[0])
