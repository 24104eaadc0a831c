"""`evaluate`, in Python and as a command."""

import json
import math
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.coco import coco_precision
from tests.support.seeded import stock_yoloe
from tests.yoloe_cache.labelling.test_decisions import frame, save
from tests.yoloe_cache.labelling.test_resuming import drawings
from tests.yoloe_cache.search.test_indexing import run
from training.shapes import write_dataset
from yoloe_cache import Detector, evaluate, label
from yoloe_cache.bundled import CHECKPOINT, PICTURE
from yoloe_cache.cli import main
from yoloe_cache.labelling.records import Detection
from yoloe_cache.teaching.truth import Truth, read_truth

DRAWN = ["red circle", "blue square", "green triangle"]
VAGUE = {"red circle": "red square", "blue square": "blue square", "green triangle": "green circle"}
RED = Detection("red circle", 0, 1.0, [59, 59, 211, 211])


@pytest.fixture
def data():
    return write_dataset("data", 8, seed=7, names=DRAWN)


@pytest.fixture
def detector():
    return Detector("shapes", cache_images=True)


def sample(objects, rejected=(), is_complete=True):
    return [Truth(str(PICTURE), None, "", objects, list(rejected), is_complete, [])]


@pytest.mark.slow
def test_ap_is_pycocotools_for_stocks_detections(detector, data):
    scores, stock = evaluate(detector, data, VAGUE), stock_yoloe(CHECKPOINT)
    stock.load_prompt_embeddings(detector.save_prompt_embeddings("vague.npz", VAGUE))
    truths = read_truth(data, dict(enumerate(DRAWN)))
    results = [stock.predict(truth.path, conf=0.001, verbose=False)[0].boxes.numpy() for truth in truths]
    for number, name in enumerate(DRAWN):
        found = [(one.xyxy[one.cls == number], one.conf[one.cls == number]) for one in results]
        labels = [([one.box for one in truth.objects if one.name == name], []) for truth in truths]
        expected = coco_precision(found, labels)
        assert (scores[name].ap, scores[name].ap50) == pytest.approx((expected.mean(), expected[0].mean()))
    assert 0.1 < scores.mean["ap"] < 0.95


def test_the_best_thresholds_give_the_best_f1(detector, data):
    before = evaluate(detector, data, VAGUE)
    best = {name: one.best_threshold for name, one in before.items() if one.best_f1}
    after = evaluate(detector, data, VAGUE, class_conf=best)
    assert [one.f1 for one in after.values()] == pytest.approx([one.best_f1 for one in before.values()])
    assert after.mean["f1"] > before.mean["f1"] and after.mean["ap"] == before.mean["ap"]


def test_a_plain_detector_fills_the_image_cache_for_the_next_prompt(detector, data):
    evaluate(Detector("shapes"), data, DRAWN)
    evaluate(detector, data, VAGUE)
    assert detector.image_cache.stats.hits and not detector.image_cache.stats.misses


@pytest.mark.parametrize("tile", [None, 400])
def test_an_object_with_no_box_is_not_proposed(detector, tile):
    sliver = RED._replace(box=[0, 470, 640, 472])
    one = evaluate(detector, sample([RED, sliver]), DRAWN[:1], tile=tile)["red circle"]
    assert (one.objects, one.proposed, one.recall) == (2, 0.5, 0.5)


def test_unjudged_detections_are_not_wrong(detector):
    partly, whole = (evaluate(detector, sample([RED], is_complete=flag), DRAWN) for flag in (False, True))
    assert (partly["blue square"].wrong, whole["blue square"].wrong, partly.partly_judged) == (0, 1, 1)
    assert math.isnan(whole["blue square"].ap) and whole.mean["f1"] == 1
    assert evaluate(detector, sample([], [RED], False), DRAWN)["red circle"].wrong == 1


def test_the_command_prints_a_table_or_json(detector, data):
    def run(*options):
        arguments = ["evaluate", str(data), "--model", "shapes", "--classes", ",".join([*DRAWN, "cat"])]
        return CliRunner().invoke(main, [*arguments, *options], catch_exceptions=False)

    with pytest.warns(UserWarning, match="no class 'cat'"):
        scores = evaluate(detector, data, [*DRAWN, "cat"])
    done = run("--json")
    assert done.exit_code == 0, done.stderr
    printed = json.loads(done.stdout)
    assert printed == scores.to_dict() and printed["classes"]["cat"]["ap"] is None
    _, first, *_, cat, _ = run().stdout.splitlines()
    assert first.split()[2:4] == [str(scores[DRAWN[0]].objects), f"{scores[DRAWN[0]].ap:.3f}"]
    assert cat.split()[:3] == ["cat", "0", "-"]
    assert ".png, .svg, .pdf" in run("--curves", "curves.txt").stderr


@pytest.mark.slow
def test_curves_and_mistakes_are_written(detector):
    name = r"_$\red$"
    truths = sample([RED._replace(name=name), RED._replace(name=name, box=[0, 0, 20, 20])])
    classes = {name: "red circle", "blue square": "blue square"}
    evaluate(detector, truths, classes, curves="new/curves.png", mistakes="mistakes")
    assert np.ptp(cv2.imread("new/curves.png"), axis=2).any()  # Only a curve has colour.
    with pytest.raises(ValueError, match="own folder"):
        evaluate(detector, ".", classes, mistakes=".")
    page = Path("mistakes/index.html").read_text()
    assert "shapes.jpg" in page and "missed" in page and list(Path("mistakes/review/large").iterdir())


@pytest.mark.slow
def test_val_scores_a_model_with_masks_on_our_boxes(detector, shapes):
    label(detector, shutil.copy(PICTURE, "a.jpg"), DRAWN, save_dir="out", formats=["yolo", "yolo-seg"])
    shapes.set_classes(DRAWN)
    boxes, polygons = (
        shapes.val(data=f"out/{name}/data.yaml", project=Path.cwd(), plots=False, workers=0)
        for name in ("yolo", "yolo-seg")
    )
    assert boxes.box.map50 == pytest.approx(polygons.box.map50) and boxes.box.map50 > 0.9
    assert hasattr(polygons, "seg") and not hasattr(boxes, "seg")


def test_a_videos_corrected_frame_is_the_one_that_is_scored(detector):
    scene = cv2.imread(str(PICTURE))
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 5, (640, 480))
    for pixels in (scene * 0, scene, scene * 0):
        video.write(pixels)
    video.release()
    label(detector, "clip.avi", DRAWN[:1], save_dir="out", formats=["yolo"])
    sorted(Path("out/yolo/labels").rglob("*.txt"))[1].write_text("0 0.211 0.281 0.238 0.317\n")
    scores = evaluate(detector, "out", DRAWN[:1], mistakes="out/mistakes")
    assert (scores.pictures, scores["red circle"].f1) == (1, 1)


@pytest.mark.slow
def test_a_picture_confirmed_in_a_search_is_complete_only_for_its_classes(detector):
    drawings("in/a.jpg", "in/b.jpg")
    run("index", "in", "--model=shapes", "--imgsz=320")
    run("search", "Red Circle", "--save-dir=out", "--format=coco")
    save(frame(source="a.jpg", confirmed=True))
    with pytest.warns(UserWarning, match="no class 'yellow circle'"):
        scores = evaluate(detector, "out", ["red circle", "yellow circle"])
    assert len(detector.detect("in/a.jpg", ["yellow circle"])) > 0
    assert (scores["red circle"].wrong, scores["yellow circle"].wrong) == (1, 0)
    assert scores["red circle"].precision == 0 and math.isnan(scores["yellow circle"].precision)
    assert scores.partly_judged == 0
