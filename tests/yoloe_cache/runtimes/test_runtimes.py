"""The contract that every runtime keeps. The oracle is stock Ultralytics on the CPU."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cv2
import numpy as np
import pytest
import torch

from tests.support.detections import assert_equal, assert_equals_result
from tests.support.forks import in_a_fork
from tests.support.seeded import CHECKPOINTS, PHOTOS, stock_yoloe
from yoloe_cache import CachedYOLOE
from yoloe_cache.bundled import CHECKPOINT, PICTURE
from yoloe_cache.vocabulary.npz import PromptEmbeddings

SHAPES = ["red circle", "blue square", "yellow circle"]
NAMES = [f"class {number}" for number in range(12)]
EMBEDDINGS = np.random.default_rng(0).standard_normal((1, len(NAMES), 512), np.float32)
CALLS = [
    (PHOTOS[0], {"max_det": 30}),
    (PHOTOS[1], {"imgsz": (224, 352), "agnostic_nms": False, "iou": 0.4, "conf": 0.05, "max_det": 30}),
]


@cache
def stock_results(name, nms):
    stock = stock_yoloe(name)
    stock.set_classes(NAMES, torch.from_numpy(EMBEDDINGS))
    return [
        stock.predict(photo, nms=nms, retina_masks=True, device="cpu", **call)[0] for photo, call in CALLS
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "nms"), [*((name, None) for name in CHECKPOINTS), (CHECKPOINTS[2], False)])
@pytest.mark.filterwarnings("ignore:.*max_det")
def test_full_size_detections_equal_stocks(in_full_size, name, nms, on_each_runtime):
    detector = on_each_runtime(name, nms=nms)
    classes = PromptEmbeddings(NAMES, EMBEDDINGS, name.removesuffix("-seg.pt"))
    for (photo, call), expected in zip(CALLS, stock_results(name, nms), strict=True):
        assert_equals_result(detector.detect(photo, classes, masks=True, **call), expected)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(640, 480), (333, 517), (97, 61), (1900, 701), (160, 160)])
def test_any_shape_of_image_equals_stock(shapes, on_each_runtime, size):
    image, stock = cv2.resize(cv2.imread(str(PICTURE)), size), stock_yoloe(CHECKPOINT)
    stock.set_classes(SHAPES, shapes.get_text_pe(SHAPES))
    (expected,) = stock.predict(image, conf=0.05, retina_masks=True, device="cpu")
    assert_equals_result(on_each_runtime("shapes").detect(image, SHAPES, 0.05, True), expected)


@pytest.mark.slow
def test_a_model_without_masks(checkpoint, on_each_runtime):
    stock = stock_yoloe("yoloe-11n.yaml").load(checkpoint)
    stock.set_classes(NAMES, torch.from_numpy(EMBEDDINGS))
    stock.save("boxes.pt")
    detector, (expected,) = (
        on_each_runtime("boxes.pt"),
        stock_yoloe("boxes.pt").predict(PHOTOS[0], device="cpu"),
    )
    assert_equals_result(detector.detect(PHOTOS[0]), expected)
    with pytest.raises(ValueError, match="has no masks"):
        detector.detect(PHOTOS[0], masks=True)


@pytest.mark.slow
def test_runtimes_share_vectors_and_images(on_each_runtime, passes):
    model = CachedYOLOE("shapes", cache_images=True)
    (expected,) = model.predict(PICTURE, prompts=SHAPES, retina_masks=True)
    model.image_cache.flush()
    detector = on_each_runtime("shapes", cache_images=True)
    assert_equals_result(detector.detect(PICTURE, SHAPES, masks=True), expected)
    assert len(detector.detect(PICTURE, SHAPES)) == len(expected)
    assert passes == [SHAPES] and (detector.image_cache.stats.hits, detector.image_cache.stats.misses) == (
        2,
        0,
    )


@pytest.mark.slow
def test_threads_streams_copies_and_forks_agree(on_each_runtime):
    detector, picture = on_each_runtime("shapes"), cv2.imread(str(PICTURE))
    images = [picture, picture[::-1], picture[:, :400], picture] * 3
    expected = [detector.detect(image, SHAPES, masks=True) for image in images]
    with ThreadPoolExecutor(4) as pool:
        threaded = pool.map(lambda image: detector.detect(image, SHAPES, masks=True), images)
    for results in (threaded, pickle.loads(pickle.dumps(detector)).stream(images, SHAPES, masks=True)):
        for pair in zip(results, expected, strict=True):
            assert_equal(*pair)

    def use():
        assert_equal(detector.detect(picture, SHAPES, masks=True), expected[0])

    def be_refused():
        with pytest.raises(RuntimeError, match="A forked process can't use its parent's GPU"):
            use()

    in_a_fork(be_refused if detector.model.backbone.on_device else use)
