"""Corrections survive sequences of runs: random ones, the ones that people meet most, and large ones."""

import itertools
import json
import os
import shutil
import sqlite3
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from tests.stress.corrections import CLASSES, HEIGHT, WIDTH, Label, ScriptedDetector, box_in
from tests.stress.label_files import formats_in
from tests.stress.sequences import hold_for, jpeg
from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_resuming import contents
from yoloe_cache import label
from yoloe_cache.labelling.label_files import as_meant
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.media.changes import digest_of

pytestmark = [pytest.mark.usefixtures("converting_once"), pytest.mark.filterwarnings("ignore")]
RED, BLUE, GREEN = CLASSES
FILES = formats_in(Path("out"))
TIMES = itertools.count(1)


@pytest.mark.slow
def test_random_sequences_keep_every_format_right():
    counts = hold_for(steps=100, seed=0, shrink=False)
    assert all(counts[kind] for kind in ("run", "edit", "decision", "rename", "deletion", "kill")), counts


@pytest.fixture
def run():
    """Labels a.jpg, whose four objects are blue, blue, red and blue with falling scores, and b.jpg."""
    detector = ScriptedDetector("shapes")
    Path("in").mkdir()
    for number, stem in enumerate("ab"):
        Path(f"in/{stem}.jpg").write_bytes(jpeg(number))

    def run(*formats, classes=CLASSES, **options):
        defaults = {"conf": 0.3, "imgsz": 64, "save_dir": "out"}
        return label(detector, "in", list(classes), formats=formats, **defaults | options)

    return run


def labels(format_, stem="a"):
    files = FILES[format_]
    return sorted(files.read(files.classes())[stem], key=lambda label: label.box[1::-1])


def names(format_, stem="a"):
    return [label.name for label in labels(format_, stem)]


def edit(format_, cell, name, stem="a"):
    FILES[format_].edit(stem, FILES[format_].classes(), cell, name and Label(name, box_in(cell)))


def decision(cell, was, now, source="a.jpg", **others):
    frame = {"source": source, "digest": digest_of(f"in/{source}"), "frame": None, "time": next(TIMES)}
    objects = [{"box": box_in(cell), "class": now, "was": was}]
    return frame | {"width": WIDTH, "height": HEIGHT, "confirmed": False, "objects": objects} | others


def save(*frames):
    content = {"format": "yoloe-cache corrections", "version": 1, "frames": frames}
    Path(f"out/corrections ({next(TIMES)}).json").write_text(json.dumps(content))


def test_an_edit_leaves_polygons_alone(run):
    run("yolo", "coco", "yolo-seg")
    run("yolo")
    edit("yolo", 0, None)
    run("yolo")
    for format_, stem in itertools.product(["coco", "yolo-seg"], "ab"):
        assert [label.has_outline for label in labels(format_, stem)] == [True] * (2 if stem == "a" else 3)


def test_an_object_that_was_accepted_as_a_box_gets_its_outline(run):
    run("html")
    save(decision(0, BLUE, BLUE))
    run("html")
    run("coco")
    assert labels("coco")[0] == Label(BLUE, box_in(0), is_persons=True, has_outline=True)


def test_a_page_at_a_low_threshold_adds_only_what_was_accepted(run):
    run("yolo", conf=0.85)
    run("html", conf=0.1)
    save(decision(2, RED, RED))
    run("html", conf=0.1)
    assert names("yolo") == [BLUE, RED] and len(names("html")) == 4


def test_a_relabelled_object_that_is_rejected_stays_away(run):
    run("yolo")
    save(decision(2, RED, GREEN))
    run("yolo")
    assert names("yolo") == [BLUE, BLUE, GREEN]
    for _ in range(2):  # A page that stays open saves its verdicts again with each later decision.
        save(decision(2, GREEN, None))
        run("yolo")
        assert names("yolo") == [BLUE, BLUE]


def test_an_accepted_object_replaces_the_models_box_of_any_class(run):
    run("yolo", imgsz=96)
    assert names("yolo") == [BLUE, GREEN, RED]
    run("yolo")
    save(decision(1, BLUE, BLUE))
    run("yolo", imgsz=96)
    assert names("yolo") == [BLUE, BLUE, RED]


def test_a_format_without_an_objects_class_gets_no_other_box_for_it(run):
    run("yolo", classes=[RED, BLUE])
    run("html")
    save(decision(2, RED, GREEN))
    run("html")
    assert names("yolo") == [BLUE, BLUE]


def test_a_rejection_and_an_added_line_both_count(run):
    run("yolo")
    save(decision(2, RED, None))
    edit("yolo", 4, GREEN)
    run("yolo")
    assert names("yolo") == [BLUE, BLUE, GREEN]


@pytest.mark.parametrize("is_edited", [True, False])
def test_a_later_class_is_looked_for_in_a_finished_picture(run, is_edited):
    run("yolo", "html", classes=[BLUE])
    edit("yolo", 1, None) if is_edited else save(decision(0, BLUE, BLUE, confirmed=True))
    run("yolo", classes=[BLUE])
    run("yolo", classes=[BLUE, RED])
    assert names("yolo") == [BLUE, RED]


@pytest.mark.parametrize("format_", ["coco", "cvat"])
def test_an_edited_coco_file_is_read_back(run, format_):
    run(format_, "yolo")
    edit(format_, 0, GREEN)
    for _ in range(2):
        run(format_)
        assert names(format_) == names("yolo") == [GREEN, BLUE, RED]
        assert not any(label.is_persons for label in labels(format_, "b"))


def edit_coco(change):
    coco = json.loads(Path("out/coco.json").read_text())
    change(coco)
    Path("out/coco.json").write_text(text := json.dumps(coco))
    return text


def add_to_coco(bbox, **others):
    annotation = {"image_id": 1, "category_id": 2, "bbox": bbox, **others}
    return lambda coco: coco["annotations"].append(annotation)


def test_a_stray_click_in_a_coco_file_is_no_object(run):
    run("coco", "yolo")
    before = names("yolo")
    edit_coco(add_to_coco([5, 5, 0, 0]))
    assert run("coco").corrected == 0 and names("yolo") == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (add_to_coco([WIDTH + 50, 5, 9, 9]), "a.jpg: it lies outside the picture"),
        (lambda coco: coco["images"].append(coco["images"][0] | {"id": 9}), "'a.jpg' more than once"),
    ],
)
def test_a_coco_file_that_makes_no_sense_is_named_and_changes_no_label(run, change, cause):
    run("coco", "yolo")
    before, text = names("yolo"), edit_coco(change)
    assert cause in run("coco").skipped["out/coco.json"]
    assert names("yolo") == before and Path("out/coco.json").read_text() == text


def test_objects_that_share_an_outline_come_back_from_cvat_unchanged():
    outline = [20.0, 20.0, 40.0, 20.0, 30.0, 40.0]
    found = [
        Detection(RED, 0, 0.9, [17, 17, 43, 43], polygon=outline),
        Detection(BLUE, 1, 0.8, [20, 20, 40, 40], polygon=outline),
    ]
    exported = [detection._replace(box=[20, 20, 40, 40]) for detection in found]
    assert as_meant(exported, Record(None, None, None, 64, 64, found)) == found


def test_ids_follow_the_class_list_that_labelimg_saved(run):
    run("yolo", "voc")
    classes = Path("out/yolo/labels/classes.txt")
    assert tuple(classes.read_text().splitlines()) == CLASSES
    others = names("yolo", "b")
    classes.write_text(f"{GREEN}\n{RED}\n")
    Path("out/yolo/labels/a.txt").write_text("0 0.5 0.75 0.2 0.3\n")
    run("yolo")
    assert names("yolo") == names("voc") == [GREEN] and names("yolo", "b") == others
    assert tuple(classes.read_text().splitlines()) == CLASSES


@pytest.mark.parametrize("leaves_a_folder", [True, False])
def test_an_unplugged_drive_keeps_its_outputs(run, leaves_a_folder):
    Path("in/drive").mkdir()
    Path("in/drive/c.jpg").write_bytes(jpeg(2))
    run("yolo", "coco")
    before = contents("out")
    shutil.rmtree("in/drive")
    if leaves_a_folder:
        Path("in/drive").mkdir()
    run("yolo", "coco")
    assert contents("out") == before


def test_after_reordering_the_classes_an_edit_reaches_formats_in_the_old_order(run):
    run("yolo", "yolo-seg", "coco")
    run("yolo", classes=CLASSES[::-1])
    edit("yolo", 0, RED)
    run("yolo", classes=CLASSES[::-1])
    assert names("yolo") == names("yolo-seg") == names("coco") == [RED, BLUE, RED]


def test_a_photo_that_comes_back_after_the_classes_were_reordered_gets_no_wrong_class(run):
    run("coco")
    save(decision(2, RED, RED))
    run("coco")
    Path("in/a.jpg").rename("away.jpg")
    run("coco", classes=[BLUE, RED, GREEN])
    Path("away.jpg").rename("in/a.jpg")
    run("csv", classes=[BLUE, RED, GREEN])
    assert "a" not in FILES["coco"].read(CLASSES) or names("coco") == [BLUE, BLUE, RED]


@pytest.mark.parametrize("is_first_run", [True, False])
@pytest.mark.parametrize("unfinished", ["images/b.jpg", "labels/b.txt"])
def test_after_a_kill_an_edit_follows_a_photo_that_takes_an_unfinished_ones_name(
    run, unfinished, is_first_run
):
    def replace_until_killed(draft, target, replace=os.replace):
        if Path(target).match(unfinished):
            raise KeyboardInterrupt
        replace(draft, target)

    if not is_first_run:
        run("yolo")
        Path("in/b.jpg").write_bytes(jpeg(2))
    with mock.patch("os.replace", replace_until_killed), pytest.raises(KeyboardInterrupt):
        run("yolo", conf=0.4)
    FILES["yolo"].edit("a", CLASSES, 0, None)
    Path("in/a.jpg").replace("in/b.jpg")
    assert not run("yolo", conf=0.4, resume=True).skipped
    assert names("yolo", "b") == [BLUE, RED] and not Path("out/yolo/labels/a.txt").exists()


def work_of(action):
    """Count the lines of Python that this thread runs, and the steps that SQLite takes."""
    counts, connect, tracer = Counter(), sqlite3.connect, sys.gettrace()

    def count_line(*_):
        counts["lines"] += 1
        return count_line

    def counting_connect(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: counts.update(steps=1), 1)
        return connection

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "connect", counting_connect)
        sys.settrace(lambda frame, *_: count_line if "yoloe_cache" in frame.f_code.co_filename else None)
        try:
            action()
        finally:
            sys.settrace(tracer)
    return counts


def assert_linear(work_for, size):
    """Each further `size` items must cost the same, which holds whatever the fixed cost is."""
    first, second, third = (work_for(size * times) for times in (1, 2, 3))
    assert second["lines"] > first["lines"]
    for kind in third:
        assert third[kind] - second[kind] <= 1.1 * (second[kind] - first[kind]) + 200, kind


@pytest.mark.slow
@pytest.mark.parametrize("is_video", [True, False])
def test_work_is_linear_in_the_frames_with_decisions(run, is_video):
    def work_for(count):
        for folder in ("in", "out"):
            shutil.rmtree(folder, ignore_errors=True)
        Path("in").mkdir()
        if is_video:
            write_video("in/v.avi", count)
            frames = [decision(4, RED, RED, "v.avi", frame=n, width=320, height=240) for n in range(count)]
        else:
            for number in range(count):
                Path(f"in/{number}.jpg").write_bytes(jpeg(0) + bytes([number]))
            frames = [decision(4, RED, RED, f"{number}.jpg") for number in range(count)]
        run("yolo", "csv")
        save(*frames)
        work = work_of(lambda: [run("yolo", "csv", resume=True) for _ in range(2)])
        assert Path("out/detections.csv").read_text().count("true") == count
        return work

    assert_linear(work_for, 20)


@pytest.mark.slow
def test_work_is_linear_in_the_boxes_of_a_second_edit(run):
    def work_for(count):
        shutil.rmtree("out", ignore_errors=True)
        run("yolo", "coco")
        lines = [f"0 {n % 20 / 20 + 0.025} {n // 20 / 16 + 0.03} 0.03 0.04\n" for n in range(count)]
        Path("out/yolo/labels/a.txt").write_text("".join(lines))
        run("yolo")
        Path("out/yolo/labels/a.txt").write_text("".join(lines[:0:-1]))
        work = work_of(lambda: run("yolo"))
        assert len(labels("coco")) == count - 1
        return work

    assert_linear(work_for, 100)
