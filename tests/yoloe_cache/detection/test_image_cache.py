import shutil
from contextlib import contextmanager
from pathlib import Path

import cv2
import pytest
import torch

from cache_core import Budget, make_key
from tests.support.detections import assert_same_detections, found
from tests.support.processes import run_python
from tests.support.videos import write_video
from yoloe_cache import CachedYOLOE, Detector
from yoloe_cache.bundled import PICTURE
from yoloe_cache.media.pictures import pixel_digest
from yoloe_cache.runtimes.precision import full_precision, lowered_precision

RED = ["red circle"]


@pytest.fixture
def caching():
    return CachedYOLOE("shapes", cache_images=True)


@pytest.mark.slow
def test_a_later_process_skips_the_network_for_the_same_pixels(shapes, caching):
    code = "import sys, yoloe_cache; yoloe_cache.CachedYOLOE('shapes', cache_images=True)(sys.argv[1])"
    run_python(code, shutil.copy(PICTURE, "another name.jpg"))
    caching.model.model[0].register_forward_pre_hook(lambda *_: pytest.fail("The network ran."))
    for settings in ({"prompts": RED}, {"prompts": ["yellow circle", "blue square"], "conf": 0.01}):
        assert_same_detections(
            caching.predict(PICTURE, **settings)[0], shapes.predict(PICTURE, **settings)[0]
        )
    assert [tier.hits for tier in caching.image_cache.stats.tiers.values()] == [1, 1]


@pytest.mark.slow
def test_other_pixels_settings_or_weights_miss(caching):
    image = cv2.imread(str(PICTURE))
    caching.predict(image, prompts=RED)
    image[0, 0, 0] ^= 1
    for settings in ({}, {"imgsz": 192}, {"rect": False}):
        caching.predict(image, prompts=RED, **settings)
    caching.predict(image.reshape(640, 480, 3), prompts=RED)
    with torch.no_grad():
        caching.model.model[0].conv.weight.mul_(1.01)
    caching.predictor = None
    caching.predict(image, prompts=RED)
    assert (caching.image_cache.stats.hits, caching.image_cache.stats.misses) == (0, 6)


@contextmanager
def rounding(operation, mode):
    before, operation.fp32_precision = operation.fp32_precision, mode
    try:
        yield
    finally:
        operation.fp32_precision = before


@pytest.mark.slow
def test_each_precision_has_entries_of_its_own():
    detector, image = Detector("shapes", "torch", device="cpu", cache_images=True), cv2.imread(str(PICTURE))
    for _ in range(2):
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                detector.detect(image, RED, imgsz=64)
        for operation in (torch.backends.mkldnn.conv, torch.backends.mkldnn.matmul):
            with rounding(operation, "bf16"):
                detector.detect(image, RED, imgsz=64)
                with full_precision():
                    assert not lowered_precision("cpu")
        detector.detect(image, RED, imgsz=64)
    assert (detector.image_cache.stats.hits, detector.image_cache.stats.misses) == (5, 5)


def test_a_gpu_shares_the_cpus_entries_only_without_tf32():
    with rounding(torch.backends.cudnn.conv, "tf32"):
        by_default = lowered_precision("cuda")
    with rounding(torch.backends.cudnn.conv, "ieee"):
        assert by_default and not lowered_precision("cuda")
        with rounding(torch.backends.cuda.matmul, "tf32"):
            assert lowered_precision("cuda") not in ("", by_default) and not lowered_precision("cpu")


def test_float32_keys_are_those_that_users_have_stored():
    detector, image = Detector("shapes", "torch", device="cpu", cache_images=True), cv2.imread(str(PICTURE))
    detector.detect(image, RED, masks=True, imgsz=64)
    detector.image_cache.flush()
    parts = detector.model.backbone.identity, "([64, 64], True, False)", pixel_digest(image)
    assert detector.image_cache.keys() == [make_key(*parts)]


def test_editing_a_result_does_not_reach_the_cache(caching):
    with torch.inference_mode():
        (first,) = caching.predict(PICTURE, prompts=RED)
        boxes = first.boxes.data.clone()
        first.boxes.data.zero_()
        first.names.clear()
    (second,) = caching.predict(PICTURE, prompts=RED)
    assert torch.equal(second.boxes.data, boxes) and found(second) == RED


def test_it_is_off_by_default_and_streams_never_fill_it(shapes, caching):
    shapes.predict(PICTURE, prompts=RED)
    assert len(caching.predict(write_video("drift.avi", 2), prompts=RED)) == 2
    caching.track(PICTURE, prompts=RED)
    assert shapes.image_cache.keys() == caching.image_cache.keys() == []


def test_a_folder_over_the_budget_gets_a_warning_and_evicts_no_embedding():
    Path("many").mkdir()
    for shade in range(6):
        cv2.imwrite(f"many/{shade}.png", cv2.imread(str(PICTURE)) // (shade + 1))
    model = CachedYOLOE("shapes", cache_images=True, image_budget=Budget(hot=0, disk="1MB"))
    with pytest.warns(UserWarning, match="a second pass will get no hits"):
        list(model.predict("many", prompts=RED, stream=True))
    model.image_cache.flush()
    assert 0 < model.image_cache.stats.bytes <= 10**6 and model.image_cache.stats.evictions
    assert len(model.cache.keys()) == 1
