"""Labels with several prompts, templates, and example boxes."""

import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.detections import assert_same_detections, found
from tests.support.seeded import CHECKPOINTS, NAMES, PHOTOS, stock_yoloe
from yoloe_cache import CachedYOLOE
from yoloe_cache.bundled import CHECKPOINT, PICTURE
from yoloe_cache.upstream import predictors

LABELS = {"round": ["red circle", "yellow circle"], "三角": "green triangle"}
YELLOW_CIRCLE, BLUE_SQUARE = [476, 61, 584, 169], [255, 60, 415, 220]


def example(*boxes, image=PICTURE):
    return {"image": image, "boxes": list(boxes)}


@pytest.mark.slow
@pytest.mark.parametrize("nms", [None, False])
def test_a_labels_score_is_the_best_of_its_prompts(in_full_size, nms):
    ours, stock = CachedYOLOE(CHECKPOINTS[2]), stock_yoloe(CHECKPOINTS[2])
    stock.set_classes(NAMES, ours.get_text_pe(NAMES))
    (expected,) = stock.predict(PHOTOS[0], nms=nms)
    expected.boxes.data = torch.cat([expected.boxes.data[:, :5], expected.boxes.data[:, 5:] // 3], 1)
    expected.names = {0: "a", 1: "b"}
    assert_same_detections(
        ours.predict(PHOTOS[0], nms=nms, prompts={"a": NAMES[:3], "b": NAMES[3:]})[0], expected
    )


def test_two_prompts_of_one_label_give_one_box(shapes):
    (result,) = shapes.predict(PICTURE, prompts={"it": ["red circle", "a red circle"]}, agnostic_nms=False)
    assert found(result) == ["it"]


@pytest.mark.slow
def test_labels_survive_an_npz_and_a_checkpoint_and_are_repeated_names_to_stock(shapes):
    shapes.set_classes(LABELS)
    shapes.save_prompt_embeddings("labels.npz")
    shapes.save("labels-seg.pt")
    ours, stock = CachedYOLOE("shapes"), stock_yoloe(CHECKPOINT)
    for model in (ours, stock):
        model.load_prompt_embeddings("labels.npz")
    for model in (shapes, ours, CachedYOLOE("labels-seg.pt"), stock):
        assert found(model.predict(PICTURE)[0]) == ["round"] * 3 + ["三角"]
        assert list(model.names.values()) == ["round"] * (1 + (model is stock)) + ["三角"]


def test_a_template_wraps_the_prompts_and_not_the_labels(shapes, passes):
    (result,) = shapes.predict(PICTURE, prompts=["circle", "{0}"], template="red {}")
    assert passes == [["red circle", "red {0}"]]
    assert result.names == {0: "circle", 1: "{0}"} and "circle" in found(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_one_box_equals_stocks_refer_image(in_full_size, name):
    box, stock, ours = [220, 405, 345, 860], stock_yoloe(name), CachedYOLOE(name)
    settings = {"imgsz": 480, "conf": 0.05, "max_det": 20}
    prompt = {"bboxes": np.array([box]), "cls": np.array([0])}
    (expected,) = stock.predict(PHOTOS[1], refer_image=PHOTOS[0], visual_prompts=prompt, **settings)
    labels = {"object0": example(box, image=PHOTOS[0])}
    assert_same_detections(ours.predict(PHOTOS[1], prompts=labels, **settings)[0], expected)
    ours.set_classes(labels, imgsz=480)
    torch.testing.assert_close(ours.model.pe, stock.model.pe, atol=1e-5, rtol=0)
    assert_same_detections(
        ours.predict(PHOTOS[1], refer_image=PHOTOS[0], visual_prompts=prompt, **settings)[0], expected
    )


def test_examples_from_several_images_mix_with_texts_and_are_saved(shapes):
    flipped = Image.open(PICTURE).transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    mine = [example(YELLOW_CIRCLE), example([255, 260, 415, 420], image=flipped)]
    shapes.set_classes({"red": "red circle", "mine": mine})
    other = CachedYOLOE("shapes")
    other.load_prompt_embeddings(shapes.save_prompt_embeddings("mixed.npz"))
    (result,) = other.predict(PICTURE, conf=0.5)
    columns = sorted((round(float(box.xywh[0, 0]), -2), result.names[int(box.cls)]) for box in result.boxes)
    assert columns == [(100, "red"), (300, "mine"), (500, "mine"), (500, "mine")]


@pytest.mark.slow
def test_an_example_is_cached_by_pixels_boxes_size_and_weights(shapes, monkeypatch):
    runs, embedder = [], predictors.box_embedder
    monkeypatch.setattr(predictors, "box_embedder", lambda *arguments: runs.append(1) or embedder(*arguments))
    for image in (PICTURE, shutil.copy(PICTURE, "copy.jpg"), cv2.imread(str(PICTURE))):
        CachedYOLOE("shapes").set_classes({"it": example(BLUE_SQUARE, image=image)})
    assert len(runs) == 1
    shapes.set_classes({"it": example(YELLOW_CIRCLE)})
    shapes.set_classes({"it": example(BLUE_SQUARE)}, imgsz=192)
    shapes.set_classes({"it": example(BLUE_SQUARE, image=cv2.imread(str(PICTURE)) // 2)})
    shapes.load_state_dict({name: w + ("savpe" in name) for name, w in shapes.state_dict().items()})
    shapes.set_classes({"it": example(BLUE_SQUARE)})
    assert len(runs) == 5


@pytest.mark.slow
def test_a_model_edited_in_place_shares_no_example_with_its_checkpoint(shapes):
    shapes.model.model[0].conv.weight.data.neg_()
    models = shapes, CachedYOLOE("shapes"), CachedYOLOE("shapes", cache="memory://")
    for model in models:
        model.set_classes({"it": example(BLUE_SQUARE)})
    edited, cached, computed = (model.model.pe for model in models)
    assert torch.allclose(cached, computed, atol=1e-5) and not torch.allclose(edited, computed, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (example([400, 200, 250, 60]), "inverted"),
        (example([500, 60, 700, 200]), "outside the image of 640 x 480"),
        (example([0.1, 0.1, 0.5, 0.5]), "normalised"),
        (example(BLUE_SQUARE, [100, 100, 104, 104]), "too small: at imgsz 160, each side needs 32 pixels"),
        (example([1, 2, 3]), "four numbers"),
        (example(), "four numbers"),
        (example(BLUE_SQUARE, image="missing.jpg"), "does not exist"),
        ({"picture": PICTURE}, "keys image and boxes"),
        ([], "has no prompt"),
        (None, "A prompt is a text"),
        (["red circle", "red circle"], "Duplicate"),
    ],
)
def test_a_bad_prompt_is_refused_and_changes_nothing(shapes, value, message):
    shapes.set_classes(["red circle"])
    with pytest.raises((ValueError, OSError), match=message):
        shapes.set_classes({"new": "blue square", "it": value})
    assert shapes.names == {0: "red circle"} and len(shapes.cache.keys()) == 1


def test_a_template_needs_its_braces(shapes):
    with pytest.raises(ValueError, match=r"A template has \{\} once"):
        shapes.set_classes(["circle"], template="a photo")
