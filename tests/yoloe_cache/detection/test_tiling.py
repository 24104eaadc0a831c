"""Finding everything: tiles, the limit on objects, and thresholds for single classes."""

import json

import cv2
import numpy as np
import pytest

from tests.support.crowds import NAMES, crowd, draw, times_found
from tests.support.detections import assert_equal
from tests.yoloe_cache.cli.test_cli import SHAPES, invoke
from training.shapes import make_shape
from yoloe_cache import Detector
from yoloe_cache.bundled import PICTURE
from yoloe_cache.media import pictures


@pytest.fixture
def detector():
    return Detector("shapes")


@pytest.mark.slow
@pytest.mark.parametrize(("tile", "overlap"), [(400, 0.2), (320, 0.1), (512, 0.4)])
def test_small_objects_are_found_once_each(detector, tile, overlap):
    image, shapes = crowd()
    found = detector.detect(image, NAMES, tile=tile, overlap=overlap)
    assert (times_found(shapes, found.boxes, found.names) == 1).mean() >= 0.97
    assert len(found) <= 1.02 * len(shapes) and (np.diff(found.scores) <= 0).all()
    plain = detector.detect(image, NAMES)
    assert (times_found(shapes, plain.boxes, plain.names) == 1).mean() < 0.5


@pytest.mark.slow
def test_objects_on_seams_and_large_ones_have_whole_boxes_and_masks(detector):
    shapes = [
        make_shape("red circle", 1050, 700, 330),
        make_shape("blue square", 350, 350, 110, 20),
        make_shape("yellow circle", 340, 900, 85),
        make_shape("green triangle", 650, 130, 40),
    ]
    found = detector.detect(draw(shapes, 1600, 1200), NAMES, masks=True, tile=400)
    assert sorted(found.names) == sorted(NAMES)
    assert times_found(shapes, found.boxes, found.names).tolist() == [1] * 4
    for shape in shapes:
        (mask,), truth = found[found.names == shape.name].masks, (draw([shape], 1600, 1200) != 215).any(2)
        assert (mask & truth).sum() / (mask | truth).sum() > 0.85


@pytest.mark.slow
def test_an_image_within_one_tile_is_detected_as_without(detector):
    assert_equal(detector.detect(PICTURE, NAMES, tile=640), detector.detect(PICTURE, NAMES))
    assert len(detector.detect(np.zeros((500, 900, 3), np.uint8), NAMES, 0.9, True, tile=300)) == 0


@pytest.mark.slow
def test_seen_tiles_need_neither_network_nor_decoder(detector, monkeypatch):
    cv2.imwrite("crowd.png", crowd(width=900, height=600)[0])
    expected, caching = detector.detect("crowd.png", NAMES, tile=400), Detector("shapes", cache_images=True)
    caching.detect("crowd.png", ["pink star"], tile=400)
    monkeypatch.delattr(pictures, "_decode")
    assert_equal(caching.detect("crowd.png", NAMES, tile=400), expected)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [None, 320])
def test_the_limit_is_never_silent(detector, tile, recwarn):
    everything = detector.detect(PICTURE, NAMES, tile=tile)
    assert not detector.detect(PICTURE, NAMES, tile=tile, max_det=len(everything) + 2).is_truncated
    assert not everything.is_truncated and not recwarn
    with pytest.warns(UserWarning, match="max_det, 2"):
        cut = detector.detect(PICTURE, NAMES, tile=tile, max_det=2)
    assert cut.is_truncated and cut.scores.tolist() == everything.scores[:2].tolist()


def test_a_class_has_its_own_threshold(detector):
    def names(**settings):
        return sorted(detector.detect(PICTURE, NAMES, **settings).names)

    assert names(class_conf={"yellow circle": 1}) == ["blue square", "green triangle", "red circle"]
    assert names(conf=1, class_conf={"red circle": 0.3}) == ["red circle"]
    with pytest.raises(ValueError, match="'red cirle': given a threshold"):
        names(class_conf={"red cirle": 0.3})


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [False, True])
def test_the_command_has_them_all(shapes, is_fused):
    model = (*SHAPES, "--classes", ",".join(NAMES))
    if is_fused:
        shapes.get_vocab(NAMES)
        shapes.save("fused.pt")
        model = ("--model", "fused.pt")
    image, drawn = crowd(width=1000, height=800)
    cv2.imwrite("crowd.png", image)
    options = (
        "detect",
        "crowd.png",
        *model,
        "--json",
        "--tile=400",
        "--iou=0.5",
        "--class-conf=red circle=1",
    )
    found = json.loads(invoke(*options).stdout)["detections"]
    assert sorted(one["name"] for one in found) == sorted(s.name for s in drawn if s.name != "red circle")
    done = invoke(*options, "--max-det=3")
    assert json.loads(done.stdout)["truncated"] and "crowd.png" in done.stderr and "--max-det" in done.stderr
