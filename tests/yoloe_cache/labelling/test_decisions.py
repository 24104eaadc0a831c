"""The review page's decisions become corrections, and meet the model's boxes and edited label files."""

import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import cv2
import pytest

from tests.support.processes import ROOT
from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_corrections import BOX, LABELS, VOC, coco_boxes, in_coco, label
from tests.yoloe_cache.labelling.test_labelling import detect, files_in
from tests.yoloe_cache.labelling.test_resuming import EDIT, contents, drawings
from tests.yoloe_cache.search.test_indexing import run
from yoloe_cache.labelling.edits import judging, resolve
from yoloe_cache.labelling.model import Setup
from yoloe_cache.labelling.project import judged_frames
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.media.changes import digest_of
from yoloe_cache.media.sources import Source

pytestmark = pytest.mark.filterwarnings("always")
RED, YELLOW = "red circle", "yellow circle"


def frame(*verdicts, source="a.jpg", time=1, confirmed=False, **others):
    objects = [dict(zip(("box", "class", "was"), one, strict=True)) for one in verdicts]
    place = {"source": source, "digest": digest_of(f"in/{source}"), "frame": None}
    return (
        place
        | {"width": 320, "height": 240, "time": time, "confirmed": confirmed, "objects": objects}
        | others
    )


def save(*frames, name="corrections.json"):
    content = {"format": "yoloe-cache corrections", "version": 1, "frames": frames}
    Path("out", name).write_text(json.dumps(content))


def labelled(*formats):
    """Return the model's two boxes in a.jpg."""
    drawings("in/a.jpg", "in/b.jpg")
    picture = cv2.imread("in/a.jpg")
    picture[135:230, 220:312] = picture[2, 160]  # Without the second yellow circle.
    cv2.imwrite("in/a.jpg", picture)
    label("yolo", "coco", *formats)
    boxes = {one["category_id"]: box for one, box in zip(in_coco("a.jpg"), coco_boxes("a.jpg"), strict=True)}
    assert len(in_coco("a.jpg")) == 2
    return boxes[0], boxes[1]


def marks(name="a.jpg"):
    return sorted((one["category_id"], one["attributes"]["source"]) for one in in_coco(name))


def test_judged_boxes_are_a_persons_and_the_rest_stay_the_models():
    red, _ = labelled("csv", "voc", "images")
    save(frame((red, RED, RED)))
    label("yolo", "--resume")
    assert marks() == [(0, "manual"), (1, "auto")] and all(one["segmentation"] for one in in_coco("a.jpg"))
    coco = json.loads(Path("out/coco.json").read_text())
    assert coco["info"]["partly_corrected"] == ["a.jpg"] and "corrected" not in coco["images"][0]
    rows = csv.DictReader(Path("out/detections.csv").read_text().splitlines())
    assert [(row["source"], row["name"]) for row in rows if row["corrected"] == "true"] == [("a.jpg", RED)]
    objects = ElementTree.parse(VOC / "Annotations/a.xml").iter("object")
    assert {one.findtext("name"): one.findtext("corrected") for one in objects} == {RED: "1", YELLOW: None}
    label("coco", "--conf=0.999")
    assert coco_boxes("a.jpg") == [red] and coco_boxes("b.jpg") == []


def test_json_marks_the_detections_that_a_person_judged():
    red, _ = labelled()
    save(frame((red, RED, RED)))
    (line, _), _ = detect("in", "--save-dir=out", "--imgsz=320", "--format=coco")
    assert {one["name"]: one.get("corrected") for one in line["detections"]} == {RED: True, YELLOW: None}
    assert "corrected" not in line


@pytest.mark.slow
def test_rejected_and_relabelled_boxes_do_not_come_back_with_other_settings_or_names():
    red, yellow = labelled()
    save(frame((red, None, RED), (yellow, RED, YELLOW)))
    Path("in/a.jpg").rename("in/c.jpg")
    label("coco", "--imgsz=352")
    assert marks("c.jpg") == [(0, "manual")] and coco_boxes("c.jpg") == [yellow] and len(marks("b.jpg")) == 3
    assert len((LABELS / "c.txt").read_text().splitlines()) == 1


def test_rejecting_a_duplicate_leaves_the_box_beneath_it():
    good, twin = Detection(RED, 0, 0.9, [0, 0, 100, 100]), Detection(RED, 0, 0.4, [0, 0, 100, 65])
    edit = judging((320, 240), [good, twin], [], [twin])
    later = [one._replace(box=[n + 3 for n in one.box]) for one in (good, twin)]
    for found in ([good, twin], later):
        prediction = Record(Source("a", "a", "a"), None, None, 320, 240, found)
        assert resolve(prediction, [edit], Setup({0: RED}, False, {})).detections == found[:1]


@pytest.mark.slow
def test_the_latest_decision_wins_and_an_undo_gives_the_models_files_back():
    red, yellow = labelled()
    before = contents("out")
    save(frame((red, RED, RED), (yellow, None, YELLOW), confirmed=True, time=2))
    save(frame((red, None, RED)), name="corrections (1).json")
    for _ in range(2):
        label("yolo", "coco", "--conf=0.01")
        assert marks() == [(0, "manual")]
    save(frame(time=3), name="corrections (2).json")
    assert "Corrected by hand" not in label("yolo", "coco")
    assert before.items() <= contents("out").items()


@pytest.mark.slow
def test_a_decision_is_taken_once():
    red, _ = labelled()
    save(frame((red, RED, RED), confirmed=True))
    label("yolo")
    (LABELS / "a.txt").write_text(EDIT)
    for _ in range(2):
        assert "corrections.json" not in label("yolo") and coco_boxes("a.jpg") == [BOX]
    label("yolo", "--overwrite-edits")
    label("yolo")
    assert marks() == [(0, "auto"), (1, "auto")] and not list(judged_frames("out"))


@pytest.mark.slow
@pytest.mark.parametrize("confirmed", [False, True])
@pytest.mark.parametrize("is_read", [False, True])
def test_an_edit_that_the_page_did_not_show_stays(is_read, confirmed):
    red, _ = labelled()
    (LABELS / "a.txt").write_text(EDIT)
    if is_read:
        label("yolo")
    save(frame((red, RED, RED), confirmed=confirmed))
    assert "didn't show the edit" in label("yolo")
    assert (LABELS / "a.txt").read_text() == EDIT and coco_boxes("a.jpg") == [BOX]


def test_an_edit_that_the_page_showed_can_be_changed_and_comes_back_with_an_undo():
    labelled()
    (LABELS / "a.txt").write_text(EDIT)
    label("yolo")
    save(frame((BOX, YELLOW, RED)))
    label("yolo")
    assert marks() == [(1, "manual")] and (LABELS / "a.txt").read_text().startswith("1 ")
    save(frame(time=2))
    label("yolo")
    assert (LABELS / "a.txt").read_text() == EDIT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("}]}]}", "", "not JSON"),
        ("yoloe-cache corrections", "mine", "didn't save it"),
        ('"version": 1', '"version": 2', "newer"),
        ("144", "NaN", "four numbers"),
        ("144", "190", "swapped"),
        ('"width": 320', '"width": 0', "width"),
        ('"was"', '"is"', "`was`"),
    ],
)
def test_a_file_that_can_not_be_used_is_named_and_left_alone(old, new, cause):
    labelled()
    save(frame((BOX, RED, RED)))
    file = Path("out/corrections.json")
    file.write_text(file.read_text().replace(old, new))
    before = contents("out")
    errors = label("yolo", "--resume")
    assert "corrections.json is left alone" in errors and cause in errors and contents("out") == before


def test_decisions_wait_for_their_picture_even_in_a_new_folder():
    drawings("in/a.jpg", "in/b.jpg")
    Path("out").mkdir()
    save(frame((BOX, RED, RED), confirmed=True), frame(source="b.jpg", confirmed=True))
    file = Path("out/corrections.json")
    file.write_text(file.read_text(), "utf-8-sig")
    assert "this folder lacks" in label("yolo", "coco", "--root=in", sources=["in/a.jpg"])
    assert coco_boxes("a.jpg") == [BOX] and len((LABELS / "a.txt").read_text().splitlines()) == 1
    assert "this folder lacks" not in label("yolo") and (LABELS / "b.txt").read_text() == ""


def test_a_decision_is_about_one_frame_and_one_of_two_copies():
    drawings("in/a.jpg")
    shutil.copy("in/a.jpg", "in/b.jpg")
    write_video("in/v.avi", 2)
    label("yolo")
    save(frame(source="b.jpg", confirmed=True), frame(source="v.avi", confirmed=True, frame=1))
    label("yolo")
    assert [name for name in files_in(LABELS) if not (LABELS / name).read_text()] == [
        "b.txt",
        "v.avi/000001.txt",
    ]


def test_judged_frames_are_read_before_any_run_and_nothing_changes():
    red, yellow = labelled()
    save(frame((red, RED, RED), (yellow, RED, YELLOW)))
    (LABELS / "b.txt").write_text(EDIT)
    Path("in/a.jpg").rename("in/c.jpg")
    before = contents("out")
    partly, whole = judged_frames("out")
    assert partly.source.path == str(Path("in/c.jpg").absolute()) and not partly.is_corrected
    assert [(one.name, one.box) for one in partly.detections] == [(RED, red), (RED, yellow)]
    assert [(one.name, one.box) for one in partly.rejected] == [(YELLOW, yellow)]
    assert whole.is_corrected and whole.detections[0].box == pytest.approx(BOX)
    assert contents("out") == before
    assert "Corrected by hand: 2." in label("yolo")
    with pytest.raises(ValueError, match="not a --save-dir"):
        judged_frames("in")


@pytest.mark.slow
@pytest.mark.parametrize("is_late", [False, True])
def test_a_searchs_corrections_outlast_other_searches(is_late):
    drawings("in/a.jpg", "in/b.jpg")
    run("index", "in", "--model=shapes", "--imgsz=320")

    def search(text, *options):
        run("search", text, "--save-dir=out", "--format=coco", "--format=yolo", *options)

    search(RED)
    if is_late:
        search("blue square", "--top=1")
    save(*(frame((BOX, RED, RED), source=name, confirmed=True) for name in ("a.jpg", "b.jpg")))
    search("blue square", "--top=1")
    (shown,) = files_in("out/yolo/images")
    assert marks(shown) == [(0, "auto")]
    save(
        frame((coco_boxes(shown)[0], None, "blue square"), source=shown, time=2), name="corrections (1).json"
    )
    assert [[one.box for one in record.detections] for record in judged_frames("out")] == [[BOX], [BOX]]
    search(RED)
    assert coco_boxes("a.jpg") == coco_boxes("b.jpg") == [BOX]


def test_a_stored_decisions_file_is_read():
    shutil.copytree(ROOT / "tests/formats/outputs-0/photos", "in")
    shutil.copytree(ROOT / "tests/formats/outputs-2", "out")
    shutil.copy(ROOT / "tests/formats/corrections-1.json", "out")
    label("coco")
    assert coco_boxes("a.jpg") == [BOX] and coco_boxes("b.jpg") == [[10, 20, 50, 60]]


def test_a_deleted_source_leaves_the_formats_that_the_run_does_not_name():
    formats = "csv", "voc", "cvat", "images"
    labelled(*formats)
    Path("in/a.jpg").unlink()
    label("csv", "--resume")
    detect(
        "in", "--save-dir=plain", "--imgsz=320", *(f"--format={one}" for one in ("yolo", "coco", *formats))
    )
    assert contents("out") == contents("plain")
