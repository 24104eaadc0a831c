"""Prediction with a split network equals stock's, whatever the classes and whoever else is calling."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import pytest
import torch

from tests.support.detections import assert_same_detections, found
from tests.support.seeded import CHECKPOINTS, NAMES, PHOTOS, dataset_names, stock_yoloe
from yoloe_cache import CachedYOLOE, load_prompt_embeddings
from yoloe_cache.bundled import PICTURE

IN_PICTURE = {"red circle": 1, "blue square": 1, "yellow circle": 2, "purple square": 1, "green triangle": 1}
SETTINGS = [
    {},
    {"agnostic_nms": False, "iou": 0.4},
    {"classes": [0, 2, 3, 4], "conf": 0.02, "max_det": 7, "imgsz": 320},
    {"retina_masks": True, "max_det": 60, "imgsz": (320, 448), "rect": False, "conf": 0.02},
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "nms"), [*((name, None) for name in CHECKPOINTS), (CHECKPOINTS[2], False)])
def test_every_path_equals_stock(in_full_size, name, nms):
    stock, ours, caching = stock_yoloe(name), CachedYOLOE(name), CachedYOLOE(name, cache_images=True)
    stock.set_classes(NAMES, ours.get_text_pe(NAMES))
    ours.set_classes(["cat"])
    for settings in SETTINGS:
        (expected,) = stock.predict(PHOTOS[0], nms=nms, **settings)
        caching.predict(PHOTOS[0], prompts=["cat"], nms=nms, **settings)
        for model in (ours, caching):
            assert_same_detections(model.predict(PHOTOS[0], prompts=NAMES, nms=nms, **settings)[0], expected)
    assert caching.image_cache.stats.misses == 3


@pytest.mark.slow
@pytest.mark.parametrize("nms", [None, False])
def test_a_large_vocabulary_equals_stock(in_full_size, nms):
    names, name = dataset_names("lvis"), CHECKPOINTS[2]
    embeddings = torch.randn(1, len(names), 512, generator=torch.Generator().manual_seed(0))
    results = []
    for model in (CachedYOLOE(name), stock_yoloe(name)):
        model.set_classes(names, embeddings)
        results += model.predict(PHOTOS[1], nms=nms, conf=0.5, agnostic_nms=False, max_det=100)
    assert_same_detections(*results)


@pytest.mark.slow
def test_tensors_batches_and_image_embeddings_equal_stock(shapes):
    shapes.set_classes(list(IN_PICTURE))
    shapes.save("toy-seg.pt")
    ours, stock = CachedYOLOE("toy-seg.pt", cache_images=True), stock_yoloe("toy-seg.pt")
    image = cv2.imread(str(PICTURE))
    tensor = torch.from_numpy(cv2.resize(image, (160, 128))).flip(-1).permute(2, 0, 1)[None] / 255
    for source in ([image], [image, image[:, :400]], [image[::-1].copy(), image, image], tensor, tensor):
        for result, expected in zip(ours.predict(source), stock.predict(source), strict=True):
            assert_same_detections(result, expected)
    torch.testing.assert_close(ours.embed(image)[0], stock.embed(image)[0])


@pytest.mark.slow
def test_changing_classes_keeps_the_predictor_and_earlier_results(shapes):
    shapes.set_classes(["red circle"])
    shapes.save_prompt_embeddings("red.npz")
    (first,), predictor = shapes.predict(PICTURE), shapes.predictor
    shapes.set_classes(["green triangle", "blue square"])
    assert found(shapes.predict(PICTURE)[0]) == ["blue square", "green triangle"]
    shapes.load_prompt_embeddings("red.npz")
    assert found(shapes.predict(PICTURE)[0]) == found(first) == ["red circle"]
    assert shapes.predictor is predictor


def test_a_calls_prompts_leave_the_models_classes_alone(shapes):
    shapes.set_classes(["yellow circle"])
    saved = load_prompt_embeddings(shapes.save_prompt_embeddings("yellow.npz"))
    shapes.set_classes(["red circle"])
    assert found(shapes(PICTURE, prompts=saved)[0]) == ["yellow circle"] * 2
    assert found(shapes.predict(PICTURE, prompts=["pink star"], conf=0.999)[0]) == []
    assert found(shapes.predict(PICTURE)[0]) == list(shapes.names.values()) == ["red circle"]


@pytest.mark.slow
def test_embeddings_of_other_weights_are_refused_for_a_call(shapes, checkpoint):
    shapes.set_classes(["red circle"])
    saved = load_prompt_embeddings(shapes.save_prompt_embeddings("toy.npz"))
    with pytest.raises(ValueError, match="was made with 'shapes'"):
        CachedYOLOE(checkpoint).predict(PICTURE, prompts=saved)


@pytest.mark.slow
def test_400_requests_from_8_threads_get_their_own_answers(shapes):
    image = cv2.imread(str(PICTURE))

    def ask(seed):
        rng = random.Random(seed)
        names, most = rng.sample(list(IN_PICTURE), rng.randint(1, 3)), rng.choice([1, 300])
        shapes.cache_images = seed % 3 == 0
        (result,) = shapes.predict(
            image, prompts=names, max_det=most, imgsz=rng.choice([160, 192]), verbose=False
        )
        assert list(result.names.values()) == names
        expected = sorted(name for name in names for _ in range(IN_PICTURE[name]))
        return found(result) == expected if most > 1 else len(result) == 1

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(ask, range(400))) == 400


def test_an_open_stream_blocks_nobody_and_keeps_its_settings(shapes):
    Path("frames").mkdir()
    for name in "abc":
        Path(f"frames/{name}.jpg").symlink_to(PICTURE)
    stream = shapes.predict("frames", stream=True, prompts=["yellow circle"], max_det=1)
    unread = shapes.predict("frames", stream=True, prompts=["blue square"])
    assert found(next(stream)) == ["yellow circle"]
    assert found(shapes.predict(PICTURE, prompts=["yellow circle"])[0]) == ["yellow circle"] * 2
    assert [found(result) for result in stream] == [["yellow circle"]] * 2
    assert found(next(unread)) == ["blue square"]


def test_a_failed_or_dropped_call_frees_the_predictor(shapes):
    shapes.predict(PICTURE, stream=True)
    with pytest.raises(FileNotFoundError):
        shapes.predict("missing.jpg")
    (result,) = shapes.predict(PICTURE, prompts=["red circle"])
    assert shapes.predictor.results[0] is result


@pytest.mark.slow
def test_the_thread_count_stays(shapes):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        shapes.predict(PICTURE, prompts={"it": {"image": PICTURE, "boxes": [59, 59, 211, 211]}})
        shapes.predict(PICTURE, visual_prompts={"bboxes": [[59, 59, 211, 211]], "cls": [0]})
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)


def test_remembered_embeddings_follow_any_edit_of_the_checkpoints_layer(shapes):
    for _ in range(2):
        ours = shapes.get_text_pe(["red circle"])
        raw = torch.from_numpy(shapes._raw_vectors(shapes.model, ["red circle"]))
        torch.testing.assert_close(ours, shapes.model.model[-1].get_tpe(raw[None]))
        ours.zero_()
        shapes.model.model[-1].reprta.m.w3.bias.data[3] += 1
