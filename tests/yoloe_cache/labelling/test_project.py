"""A folder that stays open for edits, and what its later commands remember."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from tests.yoloe_cache.labelling.test_labelling import labels_in
from tests.yoloe_cache.labelling.test_resuming import EDIT, drawings
from yoloe_cache import CachedYOLOE, Detector, PhotoIndex, evaluate, label, teach
from yoloe_cache.cli import main
from yoloe_cache.labelling.labelled import record_of
from yoloe_cache.labelling.matching import SAME_OBJECT_IOU, BoxSet, iou
from yoloe_cache.labelling.project import Project, judged_frames
from yoloe_cache.labelling.records import Detection

RED, YELLOW = NAMES = ["red circle", "yellow circle"]
BOX = [144, 108, 176, 132]


@pytest.fixture
def detector():
    drawings("in/a.jpg", "in/b.jpg")
    return Detector("shapes")


@pytest.fixture
def project(detector):
    with Project("out") as opened:
        opened.register(["in"])
        yield opened


@pytest.fixture
def shown(project, detector):
    source = project.sources()[0]
    prediction = record_of(source, None, None, detector.detect(source.path, NAMES, imgsz=320))
    return lambda: project.labels(prediction, dict(enumerate(NAMES)))


def export(detector, *formats, **options):
    return label(detector, "in", NAMES, save_dir="out", formats=formats, imgsz=320, **options)


def first(record, name):
    return next(detection for detection in record.detections if detection.name == name)


def state(record):
    return sorted((detection.name, record.is_persons(detection)) for detection in record.detections)


def test_each_edit_changes_the_labels_and_is_undone_in_turn(project, shown):
    steps = [
        (lambda now: project.accept(now, first(now, RED)), [(RED, True), (YELLOW, False), (YELLOW, False)]),
        (lambda now: project.reject(now, first(now, YELLOW)), [(RED, True), (YELLOW, False)]),
        (lambda now: project.relabel(now, first(now, RED), YELLOW), [(YELLOW, False), (YELLOW, True)]),
        (lambda now: project.delete(now, first(now, YELLOW)), [(YELLOW, False)]),
        (lambda now: project.move(now, first(now, YELLOW), [1, 1, 9, 9]), [(YELLOW, True)]),
        (lambda now: project.add(now, RED, BOX), [(RED, True), (YELLOW, True)]),
        (lambda now: project.finish(now, NAMES), [(RED, True), (YELLOW, True)]),
    ]
    history = []
    for edit, expected in steps:
        history.append(shown())
        edit(shown())
        assert state(shown()) == expected
    assert (finished := shown()).is_corrected
    project.undo(shown(), project.undo(shown()))
    assert shown() == finished
    for earlier in reversed(history):
        project.undo(shown())
        assert shown() == earlier
    with pytest.raises(ValueError, match="no such edit"):
        project.undo(shown())
    with pytest.raises(ValueError, match="left, top, right and bottom"):
        project.add(shown(), RED, [9, 9, 1, float("nan")])


def test_an_edit_before_any_run_follows_its_photo_and_is_truth_for_its_classes(project, shown, detector):
    project.finish(shown(), [RED])
    Path("in/a.jpg").rename("in/c.jpg")
    report = export(detector, "yolo")
    assert (report.corrected, report.reviewed, report.unreviewed) == (1, 0, 2)
    (record,) = project.judged_frames()
    assert (record.source.name, record.checked_classes, len(record.detections)) == ("c.jpg", [RED], 1)


def test_edits_from_threads_and_truth_need_no_pause_in_a_run(project, shown, detector):
    def meanwhile(record):
        if record.source.name == "b.jpg":
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda n: project.add(shown(), RED, [9 * n, 0, 9 * n + 8, 8]), range(12)))
            assert len(judged_frames("out")[0].detections) == 12

    export(detector, "yolo", on_frame=meanwhile)
    assert len(Path("out/yolo/labels/a.txt").read_text().splitlines()) == 15


def test_a_label_file_does_not_take_back_an_edit_that_it_never_showed(project, shown, detector):
    export(detector, "yolo")
    project.reject(shown(), first(shown(), RED))
    project.add(shown(), YELLOW, [1, 1, 9, 9])
    with Path("out/yolo/labels/a.txt").open("a") as file:
        file.write(EDIT)
    export(detector, "yolo")
    assert state(shown()) == [(RED, True), *[(YELLOW, True)] * 3]
    assert first(shown(), RED).box == pytest.approx(BOX)


def test_only_reviewed_pictures_are_exported_as_they_are_finished(project, shown, detector):
    export(detector, "yolo", "coco", "images", only_reviewed=True)
    assert labels_in("out/yolo") == ["data.yaml"] and labels_in("out/images") == ["a.jpg", "b.jpg"]
    project.finish(shown(), NAMES)
    report = export(detector, "csv", resume=True)
    assert (report.frames, report.reviewed, report.unreviewed) == (0, 1, 1)
    assert labels_in("out/yolo") == ["data.yaml", "images/a.jpg", "labels/a.txt"]
    assert [image["file_name"] for image in json.loads(Path("out/coco.json").read_text())["images"]] == [
        "a.jpg"
    ]


def test_a_round_trip_through_cvat_is_no_edit_and_a_damaged_file_stays(detector):
    export(detector, "cvat")
    file = Path("out/cvat/annotations/instances_default.json")
    coco = json.loads(file.read_text())
    for annotation in coco["annotations"]:  # It gives a polygon's bounds as the box.
        xs, ys = (annotation["segmentation"][0][axis::2] for axis in (0, 1))
        annotation["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    file.write_text(json.dumps(coco | {"annotations": coco["annotations"][:-1]}))
    assert export(detector, "cvat").corrected == 1
    assert [record.source.name for record in judged_frames("out")] == ["b.jpg"]
    file.write_text("{")
    assert list(export(detector, "cvat").skipped) == [str(file)] and file.read_text() == "{"


def test_an_empty_or_missing_folder_keeps_its_outputs_until_it_is_excluded(detector):
    drawings("in/drive/day/c.jpg")
    export(detector, "yolo")
    shutil.rmtree("in/drive/day")
    with pytest.warns(UserWarning, match="unplugged"):
        assert export(detector, "yolo").removed == 0 and "drive/day/c.txt" in labels_in("out/yolo/labels")
    assert export(detector, "yolo", exclude=["drive"]).removed == 1
    assert not Path("out/yolo/labels/drive").exists()


def test_later_commands_take_the_folders_model_and_size(detector):
    export(detector, "yolo")
    Path("out/yolo/labels/a.txt").write_text(EDIT)

    def printed(*arguments):
        done = CliRunner().invoke(main, [*arguments, "--classes", ",".join(NAMES), "--json"])
        assert done.exit_code == 0, done.stderr
        return done.stdout

    assert printed("detect", "in", "--save-dir=out", "--format=csv", "--resume") == ""
    Path("out/yolo/labels/b.txt").write_text(Path("out/yolo/labels/b.txt").read_text() + EDIT)
    sized = [printed("evaluate", "out", "--model=shapes", f"--imgsz={size}") for size in (320, 640)]
    assert printed("evaluate", "out") == sized[0] != sized[1]


def test_a_class_file_is_taken_by_its_path_and_another_kind_of_model_is_named(detector):
    Path("names.txt").write_text("\n".join(NAMES))
    export(detector, "yolo")
    Path("out/yolo/labels/a.txt").write_text(EDIT)
    assert list(evaluate(detector, "out", "names.txt")) == NAMES
    index = PhotoIndex("index", "shapes")
    index.update("in", Path("names.txt"), imgsz=320)
    assert len(index.search("names.txt")) == 2
    model = CachedYOLOE("shapes")
    for function in (label, evaluate, teach, lambda model, folder, classes: PhotoIndex(folder, model)):
        with pytest.raises(TypeError, match="not a CachedYOLOE"):
            function(model, "out", "names.txt")


_SIDES = st.floats(0, 70)


@given(st.lists(st.tuples(_SIDES, _SIDES, _SIDES, _SIDES), max_size=30))
def test_a_box_set_finds_what_comparing_all_pairs_does(sides):
    boxes = [Detection("a", 0, 1, [x / 4, y / 4, x / 4 + w, y / 4 + h]) for x, y, w, h in sides]
    filed = BoxSet(boxes)
    for box in boxes:
        assert sorted(filed.overlapping(box)) == sorted(b for b in boxes if iou(box, b) >= SAME_OBJECT_IOU)
