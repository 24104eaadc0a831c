"""`CachedYOLOE` does what Ultralytics' users do with any model."""

import copy
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import ultralytics
import yaml
from ultralytics import solutions

from tests.support.detections import assert_same_detections, found
from tests.support.seeded import stock_yoloe
from training.shapes import write_dataset
from yoloe_cache import CachedYOLOE
from yoloe_cache.bundled import CHECKPOINT, PICTURE

LABELS = {"round": ["red circle", "yellow circle"], "block": "blue square"}
DRAWN = ["red circle", "blue square"]


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_used_model_can_be_copied(duplicate):
    model = CachedYOLOE("shapes", cache_images=True)
    model.set_classes(LABELS)
    (expected,) = model.predict(PICTURE)
    model.track(PICTURE)
    stream = model.predict(PICTURE, stream=True)
    other = duplicate(model)
    assert_same_detections(other.predict(PICTURE)[0], expected)
    assert other.track(PICTURE)[0].boxes.is_track
    other.set_classes(["red circle"])
    assert other.cache.stats.hits == 1
    assert_same_detections(next(stream), expected)


@pytest.mark.parametrize("location", ["memory://", "elsewhere"])
def test_wrapping_a_model_keeps_its_caches(location, passes):
    model = CachedYOLOE("shapes", cache=location, cache_images=True)
    model.predict(PICTURE, prompts=DRAWN)
    CachedYOLOE(model).predict(PICTURE, prompts=DRAWN)
    assert passes == [DRAWN] and model.image_cache.stats.hits == 1
    assert not Path("default-cache").exists()
    CachedYOLOE(model, cache="another").set_classes(DRAWN)
    assert passes == [DRAWN] * 2


@pytest.mark.slow
@pytest.mark.parametrize("classes", [{0, 2}, frozenset([0, 2]), range(0, 3, 2), {0: "a", 2: "b"}.keys()])
def test_the_class_filter_is_any_collection(shapes, classes):
    (result,) = shapes.predict(PICTURE, prompts=[*DRAWN, "green triangle"], classes=classes)
    assert found(result) == ["green triangle", "red circle"]


@pytest.mark.slow
def test_a_solution_counts_labels_and_uses_the_cache(shapes, passes):
    shapes.set_classes({"block": ["blue square", "purple square"], "round": ["red circle", "yellow circle"]})
    counter = solutions.ObjectCounter(model=shapes, region=[(0, 150), (640, 150)], imgsz=160, conf=0.5)
    for shift in range(-20, 60, 8):
        counter(np.roll(cv2.imread(str(PICTURE)), shift, axis=0))
    assert {name: counts["IN"] for name, counts in counter.classwise_count.items()} == {
        "block": 1,
        "round": 2,
    }
    counter.model.set_classes(DRAWN)
    assert len(passes) == 1 and shapes.cache.stats.hits == 2
    assert type(ultralytics.YOLO(stock_yoloe(CHECKPOINT))) is ultralytics.YOLOE


@pytest.fixture
def validate():
    data = write_dataset("data", 12, seed=7, names=DRAWN)

    def run(model, names):
        data.write_text(yaml.safe_dump(yaml.safe_load(data.read_text()) | {"names": names}))
        return model.val(data=str(data), project=Path.cwd(), plots=False, workers=0).box

    return run


@pytest.mark.slow
def test_val_scores_the_prompts_of_each_label(shapes, validate, passes):
    expected = validate(shapes, DRAWN)
    assert expected.map50 > 0.9
    shapes.set_classes({"B": ["green triangle", "blue square"], "unused": "pink star", "A": "red circle"})
    assert validate(shapes, ["A", "B"]).map50 > 0.9
    assert list(shapes.names.values()) == ["B", "unused", "A"]
    shapes.set_classes(DRAWN)
    with pytest.warns(UserWarning, match="by number: 'red circle as A'"):
        np.testing.assert_allclose(validate(shapes, ["A", "B"]).all_ap, expected.all_ap, atol=1e-6)
    shapes.set_classes({"A": "red circle"})
    with pytest.warns(UserWarning, match="'blue square': not among"):
        np.testing.assert_allclose(validate(shapes, ["A", "blue square"]).all_ap, expected.all_ap, atol=1e-6)
    shapes.set_classes(DRAWN, torch.flip(shapes.get_text_pe(DRAWN), [1]))
    assert validate(shapes, DRAWN).map50 < 0.2
    assert {"A", "B"}.isdisjoint(name for names in passes for name in names)
    assert pickle.loads(pickle.dumps(shapes)).metrics.box.map50 < 0.2


def test_arguments_take_ultralytics_looser_forms(shapes):
    example = {"it": {"image": PICTURE, "boxes": [[255, 60, 415, 220]]}}
    loose = shapes.predict(PICTURE, prompts=example, imgsz="320", classes=np.array(0), conf=0.01)[0]
    strict = shapes.predict(PICTURE, prompts=example, imgsz=320, classes=[0], conf=0.01)[0]
    assert len(loose) and loose.boxes.data.tolist() == strict.boxes.data.tolist()
