"""A person's corrections outlast reruns, follow their photos and reach every format."""

import csv
import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import cv2
import pytest

from tests.support.processes import ROOT
from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_labelling import detect, files_in
from tests.yoloe_cache.labelling.test_resuming import EDIT, contents, drawings
from yoloe_cache.labelling import apply
from yoloe_cache.labelling.writers.yolo import YoloWriter

pytestmark = pytest.mark.filterwarnings("always")
BOX = [144, 108, 176, 132]  # EDIT, in a drawing's pixels.
LABELS, VOC = Path("out/yolo/labels"), Path("out/voc/VOCdevkit/VOC2012")


def label(*formats_and_options, sources=("in",), **options):
    words = [word if word.startswith("--") else f"--format={word}" for word in formats_and_options]
    return detect(*sources, "--save-dir=out", "--imgsz=320", *words, **options)[1]


def label_files():
    return [name for name in files_in(LABELS) if Path(name).name != "classes.txt"]


def corrected(*formats):
    drawings("in/a.jpg", "in/b.jpg")
    label("yolo", *formats)
    (LABELS / "a.txt").write_text(EDIT)


def in_coco(name):
    coco = json.loads(Path("out/coco.json").read_text())
    (image,) = (one["id"] for one in coco["images"] if one["file_name"] == name)
    return [one for one in coco["annotations"] if one["image_id"] == image]


def coco_boxes(name):
    return [[round(n) for n in (x, y, x + w, y + h)] for x, y, w, h in (one["bbox"] for one in in_coco(name))]


def voc_boxes(stem):
    boxes = ElementTree.parse(VOC / f"Annotations/{stem}.xml").iter("bndbox")
    return [
        [int(box.findtext(tag)) - ("min" in tag) for tag in ("xmin", "ymin", "xmax", "ymax")] for box in boxes
    ]


def write_voc(stem, left, top, right, bottom):
    box = f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
    one = f"<object><name>red circle</name><difficult>1</difficult><bndbox>{box}</bndbox></object>"
    text = f"<annotation><filename>{stem}.jpg</filename>{one}</annotation>"
    (VOC / f"Annotations/{stem}.xml").write_text(text)
    return text


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--resume"], ["--conf=0.6"]])
@pytest.mark.parametrize("named", [["yolo"], ["csv"], ["yolo", "voc", "coco", "csv"]])
def test_a_correction_follows_its_photo_into_every_format_whether_named_or_not(named, options):
    corrected("voc", "coco", "csv")
    Path("in/day").mkdir()
    Path("in/a.jpg").rename("in/day/c.jpg")
    assert "Corrected by hand: 1." in label(*named, *options)
    assert label_files() == ["b.txt", "day/c.txt"] and (LABELS / "day/c.txt").read_text() == EDIT
    assert files_in("out/yolo/images") == ["b.jpg", "day/c.jpg"]
    stems = (VOC / "ImageSets/Main/train.txt").read_text().split()
    assert [f"{stem}.xml" for stem in stems] == files_in(VOC / "Annotations")
    assert voc_boxes(stems[1]) == coco_boxes("day/c.jpg") == [BOX] != coco_boxes("b.jpg")
    rows = csv.DictReader(Path("out/detections.csv").read_text().splitlines())
    assert [float(row["x1"]) for row in rows if row["source"] == "day/c.jpg"] == [BOX[0]]


@pytest.mark.slow
def test_only_an_explicit_option_replaces_a_correction():
    corrected("coco")
    detect("in", "--save-dir=plain", "--imgsz=320", "--format=yolo", "--format=coco")
    label("yolo")
    shutil.rmtree("out/yolo")
    label("yolo")
    assert (LABELS / "a.txt").read_text() == EDIT
    (LABELS / "b.txt").write_text("")
    label("yolo", "--overwrite-edits", sources=["in/a.jpg"])
    assert (LABELS / "a.txt").read_text() != EDIT and coco_boxes("b.jpg") == []
    label("coco", "--overwrite-edits", "--resume")
    assert contents("out") == contents("plain")


def test_a_voc_file_keeps_what_we_do_not_read_and_a_later_edit_wins():
    drawings("in/a.jpg")
    label("yolo", "voc")
    text = write_voc("a", *BOX)
    Path("in/a.jpg").rename("in/c.jpg")
    label("yolo")
    assert (VOC / "Annotations/c.xml").read_text() == text.replace("a.jpg", "c.jpg")
    assert [float(n) for n in (LABELS / "c.txt").read_text().split()] == [0, 0.5, 0.5, 0.1, 0.1]
    (LABELS / "c.txt").write_text("")
    label("yolo", "--resume")
    assert voc_boxes("c") == []


@pytest.mark.slow
@pytest.mark.parametrize("renames", [["a t", "b a", "t b"], ["b t", "a b"], ["a b"]])
def test_corrections_follow_content_when_names_are_swapped_or_shifted(renames):
    corrected()
    for old, new in map(str.split, renames):
        Path(f"in/{old}.jpg").replace(f"in/{new}.jpg")
    drawings(*([] if Path("in/a.jpg").exists() else ["in/a.png"]))
    for _ in range(2):
        label("yolo", "--resume")
        assert [name for name in label_files() if (LABELS / name).read_text() == EDIT] == ["b.txt"]
        assert files_in("out/yolo/images") == files_in("in")
        assert all(
            Path("in", n).read_bytes() == Path("out/yolo/images", n).read_bytes() for n in files_in("in")
        )


def test_a_copy_of_a_photo_does_not_take_its_correction():
    corrected()
    shutil.copy("in/a.jpg", "in/0.jpg")
    Path("in/a.jpg").rename("in/z.jpg")
    label("yolo")
    assert (LABELS / "z.txt").read_text() == EDIT != (LABELS / "0.txt").read_text()


def test_a_correction_waits_for_a_photo_that_was_taken_away():
    corrected("coco")
    Path("in/a.jpg").rename("away.jpg")
    assert "no longer among the sources" in label("yolo", "coco")
    assert (LABELS / "a.txt").read_text() == EDIT and "a.jpg" not in Path("out/coco.json").read_text()
    Path("away.jpg").rename("in/back.jpg")
    label("yolo", "coco")
    assert label_files() == ["b.txt", "back.txt"] and coco_boxes("back.jpg") == [BOX]


@pytest.mark.slow
def test_a_correction_fits_a_photo_that_was_saved_again_but_not_another_picture():
    corrected("coco")
    cv2.imwrite("in/a.jpg", cv2.imread("in/a.jpg"), [cv2.IMWRITE_JPEG_QUALITY, 80])
    label("yolo", "coco")
    assert coco_boxes("a.jpg") == [BOX]
    before = contents(LABELS), contents("out/yolo/images")
    drawings("spare.jpg")
    shutil.copy("spare.jpg", "in/a.jpg")
    for _ in range(2):
        assert "has changed since out/yolo/labels/a.txt" in label("yolo", "coco", status=1)
        assert (contents(LABELS), contents("out/yolo/images")) == before
        assert "a.jpg" not in Path("out/coco.json").read_text()
    shutil.copy("in/a.jpg", "out/yolo/images/a.jpg")
    label("yolo", "coco")
    assert coco_boxes("a.jpg") == [BOX]


def test_edits_that_are_unreadable_or_disagree_are_named_and_left_alone():
    corrected("voc")
    text = write_voc("a", 10, 10, 50, 50)
    (LABELS / "b.txt").write_text("0 160 120 32 24\n")
    errors = label("yolo", "voc", "--conf=0.5", status=1)
    assert "labels/a.txt and out/voc/VOCdevkit/VOC2012/Annotations/a.xml disagree" in errors
    assert "out/yolo/labels/b.txt can't be read. Line 1" in errors
    assert (LABELS / "a.txt").read_text() == EDIT and (VOC / "Annotations/a.xml").read_text() == text
    assert (LABELS / "b.txt").read_text() == "0 160 120 32 24\n"
    text = write_voc("a", *BOX)
    (LABELS / "b.txt").write_text(EDIT)
    label("yolo", "voc")
    assert voc_boxes("b") == [BOX] and (VOC / "Annotations/a.xml").read_text() == text


def test_a_corrected_frame_that_the_stride_leaves_out_is_not_counted():
    write_video("clip.avi", 4)
    label("yolo", sources=["clip.avi"])
    (LABELS / "clip.avi/000001.txt").write_text(EDIT)
    assert "Reviewed: 1" not in label("yolo", "--stride=2", "--only-reviewed", sources=["clip.avi"])
    assert "Reviewed: 1. Not reviewed: 3." in label("yolo", "--only-reviewed", sources=["clip.avi"])


def test_other_line_endings_are_no_edit():
    drawings("in/a.jpg")
    label("yolo")
    (LABELS / "a.txt").write_bytes((LABELS / "a.txt").read_bytes().replace(b"\n", b"\r\n"))
    assert "Corrected" not in label("yolo")


def test_boxes_that_were_left_in_place_keep_their_polygons():
    drawings("in/a.jpg")
    label("yolo", "coco")
    polygons = [one["segmentation"] for one in in_coco("a.jpg")]
    (LABELS / "a.txt").write_text((LABELS / "a.txt").read_text() + EDIT)
    label("coco")
    assert polygons and [one["segmentation"] for one in in_coco("a.jpg")][:-1] == polygons


def test_corrections_are_renumbered_with_the_classes_and_need_theirs():
    corrected()
    assert "'red circle'" in label("yolo", classes="blue square", status=1)
    assert (LABELS / "a.txt").read_text() == EDIT
    label("yolo", classes="blue square,red circle")
    edited, *found = map(str.split, (LABELS / "a.txt").read_text().splitlines())
    assert list(map(float, edited)) == [1, 0.5, 0.5, 0.1, 0.1] and {row[0] for row in found} == {"0"}


@pytest.mark.slow
def test_a_format_made_with_other_settings_gets_the_edit_but_not_this_runs_labels():
    corrected("coco")
    (LABELS / "a.txt").unlink()
    label("yolo", "--conf=0.001")
    before = in_coco("b.jpg")
    assert len((LABELS / "b.txt").read_text().splitlines()) > len(before)
    (LABELS / "a.txt").write_text(EDIT)
    label("yolo", "--conf=0.001")
    assert coco_boxes("a.jpg") == [BOX]
    assert [row | {"id": 0} for row in in_coco("b.jpg")] == [row | {"id": 0} for row in before]


@pytest.mark.slow
def test_a_videos_frame_is_corrected_alone():
    Path("in").mkdir()
    write_video("in/v.avi", 3)
    label("yolo", "csv")
    before = (LABELS / "v.avi/000002.txt").read_text()
    (LABELS / "v.avi/000001.txt").write_text(EDIT)
    Path("in/v.avi").rename("in/w.avi")
    label("csv")
    assert [(LABELS / f"w.avi/00000{n}.txt").read_text() for n in (1, 2)] == [EDIT, before]
    label("yolo", "--stride=2")
    label("yolo")
    assert (LABELS / "w.avi/000001.txt").read_text() == EDIT and len(label_files()) == 3


def during_the_first_source(monkeypatch, action):
    write = YoloWriter._write

    def acting(self, labelled):
        if labelled.frame.source.name == "a.jpg":
            action()
        write(self, labelled)

    monkeypatch.setattr(YoloWriter, "_write", acting)


def test_an_edit_that_is_saved_during_a_run_counts(monkeypatch):
    drawings("in/a.jpg", "in/b.jpg")
    label("yolo", "voc")
    during_the_first_source(monkeypatch, lambda: (LABELS / "b.txt").write_text(EDIT))
    label("yolo", "voc", "coco")
    assert (LABELS / "b.txt").read_text() == EDIT and voc_boxes("b") == coco_boxes("b.jpg") == [BOX]


@pytest.mark.slow
@pytest.mark.parametrize("replaced", ["0.jpg", "a.jpg", "b.jpg"])
def test_a_file_replaced_during_a_run_never_gets_its_predecessors_labels(monkeypatch, replaced):
    drawings("in/0.jpg", "in/a.jpg", "in/b.jpg", "spare.jpg")
    with monkeypatch.context() as patch:
        during_the_first_source(patch, lambda: os.replace("spare.jpg", f"in/{replaced}"))  # noqa: PTH105
        assert f"in/{replaced}: {apply.CHANGED}" in label("yolo", "coco", status=1)
    assert f'"{replaced}"' not in Path("out/coco.json").read_text()
    label("yolo", "coco", "--resume")
    detect("in", "--save-dir=plain", "--imgsz=320", "--format=yolo", "--format=coco")
    assert contents("out") == contents("plain")


def test_a_source_that_cannot_be_written_is_skipped_and_leaves_no_image():
    drawings("in/a/x.jpg", "in/b.jpg")
    LABELS.mkdir(parents=True)
    (LABELS / "a").touch()
    assert "Skipped in/a/x.jpg" in label("yolo", "coco", status=1)
    assert files_in("out/yolo/images") == ["b.jpg"] and in_coco("b.jpg")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_a_source_keeps_its_side_when_folders_are_added_or_it_is_renamed(options):
    drawings(*(f"day1/{number}.jpg" for number in range(8)), "day2/new.jpg")

    def sides():
        images = Path("out/yolo/images")
        return sorted(
            (file.read_bytes(), file.relative_to(images).parts[0]) for file in images.rglob("*.jpg")
        )

    label("yolo", "--split=0.5", sources=["day1"])
    before = sides()
    for file in list(Path("day1").iterdir())[:4]:
        file.rename(file.with_stem(f"renamed {file.stem}"))
    label("yolo", "--split=0.5", *options, sources=["day1", "day2"])
    assert set(before) < set(sides()) and len(sides()) == len(label_files()) == 9


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_folders_corrections_are_read(version):
    shutil.copytree(ROOT / "tests/formats/outputs-0/photos", "in")
    shutil.copytree(ROOT / f"tests/formats/outputs-{version}", "out")
    if version == 1:
        (LABELS / "a.txt").write_text(EDIT)
    else:
        (LABELS / "a.txt").unlink()
    label("coco", "--resume")
    label("yolo")
    assert coco_boxes("a.jpg") == [BOX] and (LABELS / "a.txt").read_text() == EDIT
    assert Path("out/detections.csv").read_text().count("a.jpg") == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_a_label_file_may_be_renamed_with_its_photo(options):
    corrected("coco")
    for file in map(Path, ["in/a.jpg", "out/yolo/images/a.jpg", LABELS / "a.txt"]):
        file.rename(file.with_stem("c"))
    label("yolo", *options)
    assert label_files() == ["b.txt", "c.txt"] and (LABELS / "c.txt").read_text() == EDIT
    assert coco_boxes("c.jpg") == [BOX]


def test_a_label_file_that_no_run_wrote_is_named_and_left_alone():
    corrected()
    drawings("in/c.jpg")
    (LABELS / "c.txt").write_text(EDIT)
    assert "no earlier run wrote it" in label("yolo", status=1)
    assert (LABELS / "c.txt").read_text() == EDIT


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_twins_keep_their_own_corrections_and_sides_when_their_tree_moves(options):
    drawings("in/x/a.jpg")
    shutil.copytree("in/x", "in/y")
    label("yolo", "coco", "--split=0.5")
    next(LABELS.glob("*/y/a.txt")).write_text(EDIT)
    before = contents(LABELS)
    shutil.copytree("in", "moved")
    shutil.rmtree("in")
    for _ in range(2):
        assert "arning" not in label("yolo", "--split=0.5", *options, sources=["moved"])
        assert contents(LABELS) == before and coco_boxes("y/a.jpg") == [BOX] != coco_boxes("x/a.jpg")


@pytest.mark.parametrize("named", ["yolo", "csv"])
def test_files_moved_across_the_split_keep_their_edit_and_never_stand_on_both_sides(named):
    drawings("in/a.jpg", "in/b.jpg")
    label("yolo", "coco", "--split=0.5")
    before = files_in("out/yolo")
    next(LABELS.glob("*/a.txt")).write_text(EDIT)
    for file in list(Path("out/yolo").glob("*/*/a.*")):
        os.renames(file, file.parent.with_name("val" if file.parent.name == "train" else "train") / file.name)
    label(named, "--split=0.5", "--resume")
    assert files_in("out/yolo") == before and next(LABELS.glob("*/a.txt")).read_text() == EDIT
    assert coco_boxes("a.jpg") == [BOX]


def test_a_source_that_was_interrupted_stays_in_a_format_that_the_next_run_does_not_name(monkeypatch):
    drawings("in/a.jpg", "in/b.jpg")
    label("yolo", "coco")
    before = coco_boxes("a.jpg")
    (LABELS / "b.txt").write_text(EDIT)

    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        during_the_first_source(patch, interrupt)
        label("yolo", "coco", status=1)
    label("yolo", "--resume")
    assert coco_boxes("a.jpg") == before and coco_boxes("b.jpg") == [BOX]
