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
from yoloe_cache import Detector, bundled, label, load_prompt_embeddings, teach
from yoloe_cache.cli import main
from yoloe_cache.detection.detections import Detections
from yoloe_cache.labelling.project import Project
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.teaching import sampling
from yoloe_cache.teaching.fitting import minimize
from yoloe_cache.teaching.matching import counts, match
from yoloe_cache.teaching.suggestions import rank_finds
from yoloe_cache.teaching.targets import ClassTargets
from yoloe_cache.teaching.taught import TooFewExamplesError
from yoloe_cache.teaching.teacher import Teacher
from yoloe_cache.teaching.truth import Truth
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
    saved = load_prompt_embeddings(file)
    assert saved.names == ["part"]
    assert [(one["pictures"], one["labels"]) for one in saved.taught_from] == [(20, ["part"])]
    extended = toy.vocabulary(file).plus(toy.vocabulary(["red circle"]))
    assert load_prompt_embeddings(toy.save_prompt_embeddings(file, extended)).taught_from == saved.taught_from


@pytest.mark.slow
def test_a_taught_class_wins_its_objects_from_an_untaught_one_which_is_unchanged(toy):
    classes = Classes({"red triangle": ["red triangle"], "part": ["triangle"]}, [3, 7], {"red triangle": 0.5})
    taught = teach(toy, truths_of(scenes(WARM, 80, 1)), classes)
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
    assert in_stock == f1(toy, taught, new) == pytest.approx(taught.lessons["part"].after.f1, abs=0.1)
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
    assert f1(toy, classes, pictures) == 1 and f1(toy, taught, pictures) > 0.8
    assert (taught.prompt_names, taught.thresholds) == (("part", "other", "other"), {})
    assert np.array_equal(taught.embeddings[1:], toy.vocabulary(classes).embeddings[-2:])


@pytest.mark.slow
def test_labels_that_are_noise_are_not_reported_as_learnt(toy):
    coin = np.random.default_rng(0)
    noise = Task("", ("red circle",), lambda *_: coin.random() < 0.3)
    assert teach(toy, truths_of(scenes(noise, 300, 1)), CLASSES).lessons["part"].after.f1 < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("partly", [{"is_complete": False}, {"checked_classes": ["another"]}])
def test_objects_that_nobody_judged_are_not_learnt_as_absent(toy, partly):
    red = Task("", ("red circle",) * 3 + ("blue square",), lambda name, _: name == "red circle")
    truths = [one._replace(objects=one.objects[:1], **partly) for one in truths_of(scenes(red, 16, 1))]
    taught = teach(toy, truths, CLASSES)
    found = [(toy.detect(image, taught), boxes) for image, boxes in scenes(red, 20, 2)]
    total = counts([match(finds.boxes, finds.scores, boxes) for finds, boxes in found])
    assert total.recall > 0.9 and total.precision > 0.6  # Nobody has rejected the text's blue squares.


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


def drawn_boxes(truths, count):
    with_objects = [truth for truth in truths if truth.objects][:count]
    return [truth._replace(objects=truth.objects[:1], is_complete=False) for truth in with_objects]


@pytest.mark.slow
def test_a_class_works_from_its_first_box_and_gains_with_more(toy):
    truths, new = truths_of(scenes(WARM, 16, 1)), scenes(WARM, 20, 2)
    first, several = (teach(toy, drawn_boxes(truths, count), CLASSES) for count in (1, 8))
    assert f1(toy, CLASSES, new) + 0.1 < f1(toy, first, new) < f1(toy, several, new)
    assert several.lessons["part"].before == several.lessons["part"].after == (None, None, None)
    assert several.lessons["part"].new_finds > 0


def test_unjudged_boxes_of_another_size_than_the_drawn_ones_are_held_more_firmly(toy):
    (drawn,) = drawn_boxes(truths_of(scenes(WARM, 4, 1)), 1)
    truths = [drawn, drawn._replace(group="again")]
    teacher = Teacher(toy, CLASSES)
    teacher.update(truths)
    sample = teacher._sample
    blind = np.full(len(sample.boxes), -20, np.float32)  # A text that finds nothing.
    targets = ClassTargets(sample, "part", 0, blind, np.zeros_like(blind), toy.settings(), has_nms=True)
    weights = targets.weighted(blind[None])[1][0]
    left, top, right, bottom = truths[0].objects[0].box
    areas = (sample.boxes[:, 2:] - sample.boxes[:, :2]).prod(1) / ((right - left) * (bottom - top))
    alike, odd = (weights[(targets.objects < 0) & rows] for rows in (abs(areas - 1) < 0.1, areas > 4))
    assert odd.min() > 3 * alike.max() > 0


@pytest.mark.slow
def test_judged_crops_claim_nothing_that_the_text_never_showed(toy):
    colours = ("red", "green", "blue", "purple", "orange", "yellow")
    balls = Task("", tuple(f"{colour} circle" for colour in colours), lambda name, _: name[0] in "rgb")
    classes, judged = {"part": ["red circle", "green circle", "purple circle"]}, []
    for truth in truths_of(scenes(balls, 40, 1)):
        found = [Detection("part", 0, 1, box) for box in toy.detect(truth.path, classes).boxes.tolist()]
        right = [find for find in found if (overlaps(find.box, [b.box for b in truth.objects]) >= 0.5).any()]
        wrong = [find for find in found if find not in right]
        judged.append(truth._replace(objects=right, rejected=wrong, is_complete=False))
    taught, new = teach(toy, judged, classes), scenes(balls, 40, 2)
    assert f1(toy, taught, new) > f1(toy, classes, new) - 0.03
    assert taught.lessons["part"].after.f1 is None


def test_a_class_needs_one_label_and_a_single_video_gives_no_score(toy):
    truths = truths_of(scenes(WARM, 8, 1))
    with pytest.raises(TooFewExamplesError, match="Too few examples of 'part'"):
        teach(toy, [truth._replace(objects=[]) for truth in truths], CLASSES)
    lesson = teach(toy, [truth._replace(group="video") for truth in truths * 20], CLASSES).lessons["part"]
    assert (lesson.method, lesson.after.f1) == ("fit", None)


@pytest.mark.filterwarnings("ignore:.*too few labels")
def test_one_box_teaches_the_nearest_of_several_prompts_and_the_rest_stay(toy):
    classes = toy.vocabulary(Classes({"part": ["blue square", "red triangle"]}, [0], {"part": 0.4}))
    pictures = [
        (image, toy.detect(image, ["red triangle"]).boxes.tolist()) for image, _ in scenes(WARM, 4, 1)
    ]
    taught = teach(toy, drawn_boxes(truths_of(pictures), 1), classes)
    assert (taught.prompt_names, taught.thresholds) == (("part", "part"), {"part": 0.4})
    assert taught.embeddings[1] == pytest.approx(classes.embeddings[0], abs=1e-6)
    assert not np.allclose(taught.embeddings[0], classes.embeddings[1])
    missed = drawn_boxes(truths_of(scenes(WARM, 4, 1)), 1)[0]
    for candidate, is_found in ((classes, False), (teach(toy, [missed], classes), True)):
        boxes = toy.detect(missed.path, candidate).boxes
        assert (overlaps(boxes, missed.objects[0].box) > 0.5).any() == is_found

    teacher = Teacher(toy, classes)
    teacher.start_from(taught)
    assert np.array_equal(teacher.taught().embeddings, taught.embeddings)


def test_a_save_dirs_untouched_photos_are_read_but_not_counted_and_may_be_lost(toy):
    truths = truths_of(scenes(WARM, 12, 1))
    label(toy, [truth.path for truth in truths], CLASSES, save_dir="out", formats=["yolo"])
    drawn = drawn_boxes(truths, 1)[0]
    with Project("out") as project:
        source = next(source for source in project.sources() if source.name == drawn.path)
        height, width = toy.read(drawn.path).shape
        project.add(Record(source, None, None, width, height, []), "part", drawn.objects[0].box)
    gone, damaged = [Path(truth.path) for truth in truths if truth.path != drawn.path][:2]
    gone.unlink()
    damaged.write_text("no picture")
    taught = teach(toy, "out", CLASSES)
    assert taught.taught_from[0]["pictures"] == 1
    assert taught.lessons["part"].new_finds > teach(toy, [drawn], CLASSES).lessons["part"].new_finds


def test_rejections_alone_silence_what_was_rejected(toy):
    truths = []
    for truth in truths_of(scenes(WARM, 8, 1)):
        found = [
            Detection("part", 0, 1, box) for box in toy.detect(truth.path, ["red triangle"]).boxes.tolist()
        ]
        truths.append(truth._replace(objects=[], rejected=found, is_complete=False))
    taught = teach(toy, truths, {"part": "red triangle"})
    left = sum(len(toy.detect(truth.path, taught)) for truth in truths)
    assert left < sum(len(truth.rejected) for truth in truths) / 2
    assert taught.lessons["part"].proposed is None


def test_a_teacher_reads_only_what_changed_and_forgets_what_was_undone(toy):
    truths, teacher = drawn_boxes(truths_of(scenes(WARM, 8, 1)), 4), Teacher(toy, CLASSES)
    teacher.update(truths[:3])
    for truth in truths[:3]:
        Path(truth.path).unlink()
    teacher.update(truths)
    assert teacher.fit("part").objects == 4
    assert not np.array_equal(teacher.taught().embeddings, teacher.original.embeddings)
    teacher.update([])
    assert np.array_equal(teacher.taught().embeddings, teacher.original.embeddings)
    assert not teacher.taught().lessons and not teacher.taught().taught_from


def test_new_finds_are_offered_first_and_judged_ones_never():
    def found(*scores):
        boxes = np.array([[20 * n, 0, 20 * n + 10, 10] for n in range(len(scores))], np.float32)
        names = np.full(len(scores), "part", object)
        return Detections(boxes, np.array(scores), np.zeros(len(scores), int), names, (100, 100))

    truth = Truth("a", None, "a", [], [Detection("part", 0, 1, [0, 0, 10, 10])], False, [])
    finds = found(0.9, 0.95, 0.6, 0.2), found(0.1, 0.9, 0.1)
    ranked = rank_finds("part", [(truth, *finds), (truth._replace(is_complete=True), *finds)], 0.25)
    assert [(find.score, find.is_new) for find in ranked] == [(0.6, True), (0.95, False), (0.2, False)]


def test_the_sample_is_bounded_and_a_rare_class_stays_in_it(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_PICTURES", 4)
    truths = truths_of(scenes(WARM, 12, 1))
    truths[5] = truths[5]._replace(objects=[Detection("rare", 1, 1, [0, 0, 50, 50])] * 100)
    drawn = sampling.chosen_pictures(truths)
    assert len(drawn) == 4 and truths[5] in drawn
    assert 1_000 * sampling.quota(truths[5], 1_000) == sampling.MAX_ANCHORS


def test_records_too_long_for_a_zip_comment_lose_their_labels(toy):
    classes = toy.vocabulary(CLASSES)
    classes = classes.made_with(classes.origin, [{"pictures": 4, "labels": ["label"] * 10_000}])
    assert load_prompt_embeddings(toy.save_prompt_embeddings("a.npz", classes)).taught_from == (
        {"pictures": 4},
    )


@pytest.mark.slow
def test_the_command_prints_the_scores_and_imports_no_torch():
    data = write_task(Path("set"), WARM, 100, 1)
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
