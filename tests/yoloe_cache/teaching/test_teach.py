"""Teaching gains on new pictures, and leaves alone what it can't improve."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.processes import run_python
from tests.support.seeded import stock_yoloe
from training.marks import TASKS, Task, marked_scenes, write_task
from yoloe_cache import Detector, bundled, load_prompt_embeddings, teach
from yoloe_cache.cli import main
from yoloe_cache.labelling.records import Detection
from yoloe_cache.teaching import folds, sampling
from yoloe_cache.teaching.fitting import minimize
from yoloe_cache.teaching.matching import counts, match
from yoloe_cache.teaching.taught import TooFewExamplesError
from yoloe_cache.teaching.truth import Truth, pictures_of
from yoloe_cache.vocabulary.prompts import Classes

pytestmark = pytest.mark.usefixtures("shared_models")
WARM = TASKS["warm-triangle"]
CLASSES = {"part": "blue square"}  # A text that finds the wrong things.


@pytest.fixture
def toy():
    return Detector("shapes", "onnx", cache="memory://", cache_images=True)


def scenes(task, count, seed):
    return [(image, [list(one.box) for one in shapes]) for image, shapes in marked_scenes(task, count, seed)]


def truths_of(pictures):
    truths = []
    for number, (image, boxes) in enumerate(pictures):
        cv2.imwrite(path := f"{number}.png", image)
        truths.append(Truth(path, None, path, [Detection("part", 0, 1, box) for box in boxes], [], True, []))
    return truths


def f1(toy, classes, pictures, **settings):
    found = [(toy.detect(image, classes, **settings), boxes) for image, boxes in pictures]
    parts = [(one[one.names == "part"], boxes) for one, boxes in found]
    return counts([match(one.boxes, one.scores, boxes) for one, boxes in parts]).f1


def test_the_minimum_of_a_narrow_valley_is_found():
    scales = np.array([1.0, 30.0, 900.0])
    point = minimize(lambda x: (scales @ (x - 2) ** 2, 2 * scales * (x - 2)), np.zeros(3))
    assert point == pytest.approx([2, 2, 2], abs=1e-3)


@pytest.mark.slow
def test_the_file_gains_in_stock_ultralytics_and_tells_its_origin(toy):
    taught = teach(toy, truths_of(scenes(WARM, 20, 1)), {"part": ["blue square", "green square"]})
    file = toy.save_prompt_embeddings("taught.npz", taught)
    stock = stock_yoloe(bundled.CHECKPOINT)
    stock.load_prompt_embeddings(file)
    found = [(stock.predict(image)[0].boxes.numpy(), boxes) for image, boxes in scenes(WARM, 20, 2)]
    assert counts([match(one.xyxy, one.conf, boxes) for one, boxes in found]).f1 > 0.8
    assert taught.lessons["part"].before.f1 < 0.1 and taught.lessons["part"].after.f1 > 0.8
    saved = load_prompt_embeddings(file)
    assert saved.names == ["part"]
    assert [(one["pictures"], one["labels"]) for one in saved.taught_from] == [(20, ["part"])]
    extended = toy.vocabulary(file).plus(toy.vocabulary(["red circle"]))
    assert load_prompt_embeddings(toy.save_prompt_embeddings(file, extended)).taught_from == saved.taught_from


@pytest.mark.slow
def test_a_taught_class_wins_its_objects_from_an_untaught_one_which_is_unchanged(toy):
    classes = Classes({"red triangle": ["red triangle"], "part": ["triangle"]}, [3, 7], {"red triangle": 0.5})
    taught = teach(toy, truths_of(scenes(WARM, 24, 1)), classes)
    new = scenes(WARM, 20, 2)
    before, after = (
        sum((toy.detect(image, one).names == "red triangle").sum() for image, _ in new)
        for one in (classes, taught)
    )
    assert after < before / 3 and f1(toy, taught, new) > 0.7
    stock = stock_yoloe(bundled.CHECKPOINT)
    stock.load_prompt_embeddings(toy.save_prompt_embeddings("taught.npz", taught))
    found = [(stock.predict(image)[0].boxes.numpy(), boxes) for image, boxes in new]
    in_stock = counts([match(one.xyxy[one.cls == 1], one.conf[one.cls == 1], b) for one, b in found]).f1
    assert in_stock == f1(toy, taught, new) == pytest.approx(taught.lessons["part"].after.f1, abs=0.05)
    assert np.array_equal(taught.embeddings[0], toy.vocabulary(classes).embeddings[0])
    assert (taught.names, taught.thresholds) == ({3: "red triangle", 7: "part"}, {"red triangle": 0.5})


@pytest.mark.slow
def test_a_class_that_nothing_beats_is_kept(toy):
    pictures = [(image, toy.detect(image, CLASSES).boxes.tolist()) for image, _ in scenes(WARM, 40, 1)]
    taught = teach(toy, truths_of(pictures), CLASSES)
    assert taught.lessons["part"].method == "original" and not taught.taught_from
    assert np.array_equal(taught.embeddings, toy.vocabulary(CLASSES).embeddings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompts", "thresholds"), [(["red triangle", "blue triangle"], {}), (["red triangle"], {"part": 0.6})]
)
def test_a_class_that_stock_could_not_use_becomes_one_row_even_if_it_is_perfect(toy, prompts, thresholds):
    classes = Classes({"part": prompts, "other": ["green circle", "pink square"]}, [0, 1], thresholds)
    found = [(image, toy.detect(image, classes)) for image, _ in scenes(WARM, 16, 1)]
    pictures = [(image, one[one.names == "part"].boxes.tolist()) for image, one in found]
    with pytest.warns(UserWarning, match="^'other': too few labels"):
        taught = teach(toy, truths_of(pictures), classes)
    assert taught.lessons["part"].before.f1 == 1 and f1(toy, taught, pictures) > 0.8
    assert (taught.prompt_names, taught.thresholds) == (("part", "other", "other"), {})
    assert np.array_equal(taught.embeddings[1:], toy.vocabulary(classes).embeddings[-2:])


@pytest.mark.slow
def test_labels_that_are_noise_are_not_reported_as_learnt(toy):
    coin = np.random.default_rng(0)
    noise = Task("", ("red circle",), lambda *_: coin.random() < 0.3)
    assert teach(toy, truths_of(scenes(noise, 24, 1)), CLASSES).lessons["part"].after.f1 < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("partly", [{"is_complete": False}, {"checked_classes": ["another"]}])
def test_objects_that_nobody_judged_are_not_learnt_as_absent(toy, partly):
    red = Task("", ("red circle",) * 3 + ("blue square",), lambda name, _: name == "red circle")
    truths = [one._replace(objects=one.objects[:1], **partly) for one in truths_of(scenes(red, 16, 1))]
    assert f1(toy, teach(toy, truths, CLASSES), scenes(red, 20, 2)) > 0.8


@pytest.mark.slow
def test_small_objects_are_taught_in_tiles(toy):
    def sheets(count, seed):
        small = iter(scenes(WARM, 9 * count, seed))
        for _ in range(count):
            cells = [next(small) for _ in range(9)]
            image = np.vstack([np.hstack([image for image, _ in cells[n : n + 3]]) for n in (0, 3, 6)])
            corners = [[320 * (n % 3), 240 * (n // 3)] * 2 for n in range(9)]
            yield image, [np.add(box, corners[n]).tolist() for n in range(9) for box in cells[n][1]]

    taught = teach(toy, truths_of(sheets(4, 1)), CLASSES, tile=320)
    assert f1(toy, taught, list(sheets(2, 2)), tile=320) > 0.7


def test_too_few_examples_are_refused_and_so_is_a_single_video(toy):
    truths = [one for one in truths_of(scenes(WARM, 8, 1)) if one.objects]
    with pytest.raises(TooFewExamplesError, match="'part' has 2 in 2"):
        teach(toy, [one._replace(objects=one.objects[:1]) for one in truths[:2]], CLASSES)
    with pytest.raises(TooFewExamplesError, match=r"'part' has \d+ in 1"):
        teach(toy, [one._replace(group="video") for one in truths], CLASSES)
    with pytest.raises(TooFewExamplesError, match="'part' has 0 in 0"):
        teach(toy, [one._replace(objects=[], rejected=one.objects) for one in truths], CLASSES)


def test_the_sample_is_bounded_and_a_rare_class_stays_in_it(toy, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ANCHORS", 300)
    monkeypatch.setattr(folds, "MAX_PICTURES", 4)
    truths = truths_of(scenes(WARM, 12, 1))
    truths[5] = truths[5]._replace(objects=[Detection("rare", 1, 1, [0, 0, 50, 50])])
    drawn = folds.limited(truths)
    assert len(drawn) == 4 and truths[5] in drawn
    assert len(sampling.sample(toy, pictures_of(truths), 12, [toy.vocabulary(CLASSES)], {}).boxes) == 300


def test_records_too_long_for_a_zip_comment_lose_their_labels(toy):
    classes = toy.vocabulary(CLASSES)
    classes = classes.made_with(classes.origin, [{"pictures": 4, "labels": ["label"] * 10_000}])
    assert load_prompt_embeddings(toy.save_prompt_embeddings("a.npz", classes)).taught_from == (
        {"pictures": 4},
    )


@pytest.mark.slow
def test_the_command_prints_the_scores_and_imports_no_torch():
    data = write_task(Path("set"), WARM, 12, 1)
    arguments = ["teach", str(data), "--model", "shapes", "--classes", "red triangle", "-o", "taught.npz"]
    result = CliRunner().invoke(main, [*arguments, "--json"])
    lesson = json.loads(result.stdout)["classes"]["red triangle"]
    assert lesson["after"]["f1"] > lesson["before"]["f1"]
    assert '"dataset": "data.yaml"' in CliRunner().invoke(main, ["inspect", "taught.npz"]).stdout
    code = f"""
        import sys
        from yoloe_cache import Detector, teach
        taught = teach(Detector("shapes"), {str(data)!r}, ["red triangle"])
        print(round(taught.lessons["red triangle"].after.f1, 3), "torch" in sys.modules)
    """
    assert run_python(code).split() == [str(round(lesson["after"]["f1"], 3)), "False"]
