"""`detect` over folders and videos, with its outputs read by the tools that people use."""

import csv
import json
import shutil
import signal
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.seeded import stock_yoloe
from tests.support.videos import write_video
from training.shapes import NAMES, draw_scene
from yoloe_cache.bundled import CHECKPOINT, PICTURE
from yoloe_cache.cli import main

FORMATS = [f"--format={name}" for name in ("images", "yolo", "yolo-seg", "coco", "csv", "html")]


def detect(*arguments, classes="red circle,yellow circle", status=0):
    wanted = ["--classes", classes] if classes else []
    done = CliRunner().invoke(
        main, ["detect", *arguments, *wanted, "--model", "shapes", "--json"], catch_exceptions=False
    )
    assert done.exit_code == status, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def pictures(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PICTURE, name)


def files_in(folder):
    return sorted(file.relative_to(folder).as_posix() for file in Path(folder).rglob("*") if file.is_file())


def labels_in(folder):
    return [name for name in files_in(folder) if Path(name).name != "classes.txt"]


@pytest.fixture
def scenes():
    """A nested folder of fresh drawings, and their true shapes by file name."""
    rng, truth = np.random.default_rng(2026), {}
    for number in range(24):
        name = f"{['', 'day 1/', 'day 2/images/'][number % 3]}{number}.jpg"
        scene = draw_scene(rng, NAMES, *[(640, 480), (360, 480)][number % 2])
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"photos/{name}", scene.image)
        truth[name] = scene.objects
    return truth


def test_pycocotools_scores_the_coco_file_with_the_users_ids(scenes):
    ids = {name: 3 * number + 1 for number, name in enumerate(NAMES)}
    truth = {
        "info": {},
        "categories": [{"id": id_, "name": name} for name, id_ in ids.items()],
        "annotations": [],
    }
    Path("truth.json").write_text(json.dumps(truth))
    detect("photos", "--classes-file", "truth.json", "--save-dir", "out", "--format", "coco", classes=None)
    ours = COCO("out/coco.json")
    truth["images"] = ours.dataset["images"]
    for image in truth["images"]:
        for shape in scenes.pop(image["file_name"]):
            left, top, right, bottom = map(float, shape.box)
            fields = {"image_id": image["id"], "category_id": ids[shape.name], "area": 1, "iscrowd": 0}
            outline = {
                "bbox": [left, top, right - left, bottom - top],
                "segmentation": [shape.polygon.ravel().tolist()],
            }
            truth["annotations"].append({"id": len(truth["annotations"]) + 1, **fields, **outline})
    Path("truth.json").write_text(json.dumps(truth))
    for kind in ("bbox", "segm"):
        scoring = COCOeval(COCO("truth.json"), ours, kind)
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
        assert scoring.stats[1] >= 0.9 and not scenes


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "config"), [("yolo", "yolo11n.yaml"), ("yolo-seg", "yolo11n-seg.yaml")])
def test_stock_trains_on_the_yolo_output_as_it_is(scenes, kind, config, monkeypatch):
    import ultralytics

    monkeypatch.setattr(ultralytics.data.utils, "check_font", lambda font: None)  # It would download one.
    lines, _ = detect("photos", "--save-dir", "out", "--format", kind)
    model = ultralytics.YOLO(config)
    settings = {"epochs": 1, "imgsz": 64, "workers": 0, "plots": False, "amp": False, "val": False}
    model.train(data=Path(f"out/{kind}/data.yaml").absolute(), project=Path("runs").absolute(), **settings)
    read = {Path(one["im_file"]).name: one for one in model.trainer.train_loader.dataset.labels}
    assert len(read) == 24 and any(not line["detections"] for line in lines)
    for line in lines:
        labels = read[Path(line["source"]).name]
        assert labels["cls"].ravel().tolist() == [one["class"] for one in line["detections"]]
        centres = [np.reshape(one["box"], (2, 2)).mean(0) for one in line["detections"]]
        np.testing.assert_allclose(
            labels["bboxes"][:, :2] * labels["shape"][::-1], np.reshape(centres, (-1, 2)), atol=8
        )


@pytest.mark.slow
def test_odd_images_give_stocks_boxes(shapes):
    Path("odd").mkdir()
    picture, upright = Image.open(PICTURE), Image.Exif()
    upright[0x0112] = 6
    picture.rotate(90, expand=True).save("odd/rotated.jpg", exif=upright)
    for mode, name in (("L", "grey.png"), ("RGBA", "alpha.png"), ("CMYK", "cmyk.jpg"), ("RGB", "写真 é.JPG")):
        picture.convert(mode).save(f"odd/{name}")
    cv2.imwrite("odd/deep.png", cv2.imread(str(PICTURE)).astype(np.uint16) * 257)
    cv2.imwrite("odd/deep.tif", cv2.imread(str(PICTURE)).astype(np.uint16) * 257)
    names = ["red circle", "blue square"]
    stock = stock_yoloe(CHECKPOINT)
    stock.set_classes(names, shapes.get_text_pe(names))
    lines, _ = detect("odd", "--conf=0.001", "--save-dir=out", *FORMATS, classes=",".join(names))
    assert len(lines) == 7
    for line in lines:
        expected = stock.predict(line["source"], conf=0.001, device="cpu")[0].boxes.xyxy
        np.testing.assert_allclose(
            np.reshape([one["box"] for one in line["detections"]], (-1, 4)), expected, atol=0.1
        )
    assert {(image["width"], image["height"]) for image in COCO("out/coco.json").imgs.values()} == {
        (640, 480)
    }


@pytest.mark.slow
def test_the_tree_is_mirrored_without_collisions():
    pictures("in/a.jpg", "in/a.png", "in/a_jpg.jpg", "in/sub/a.jpg", "other/b.jpg")
    cv2.imwrite("in/blank.jpg", np.zeros((64, 64, 3), np.uint8))
    Path("in/sub/loop").symlink_to("..")
    detect("in", "--save-dir=out", "--format=images", "--format=yolo")
    assert files_in("out/images") == ["a.jpg", "a.png", "a_jpg.jpg", "blank.jpg", "sub/a.jpg"]
    assert labels_in("out/yolo/labels") == ["a_jpg.txt", "a_jpg_.txt", "a_png.txt", "blank.txt", "sub/a.txt"]
    assert Path("out/yolo/labels/blank.txt").read_text() == ""
    detect("in/*.png", "other", "in/a.png", "--save-dir=two")
    assert files_in("two/images") == ["in/a.png", "other/b.jpg"]


def test_a_second_run_replaces_its_outputs_and_nothing_else():
    pictures("a.jpg", "gone/b.jpg")
    detect(".", "--save-dir=out", *FORMATS)
    Path("gone/b.jpg").rename("gone/b.jpg.old")
    Path("out/yolo/notes.txt").write_text("mine")
    Path("out/yolo/labels.cache").touch()
    lines, summary = detect(".", "--save-dir=out", *FORMATS, classes="blue square")
    assert [line["source"] for line in lines] == ["a.jpg"] and "Removed: 1." in summary
    assert Path("out/yolo/labels/classes.txt").read_text() == "blue square\n"
    assert labels_in("out/yolo") == ["data.yaml", "images/a.jpg", "labels/a.txt", "notes.txt"]
    assert [
        len(Path("out", name).read_text().splitlines()) for name in ("yolo/labels/a.txt", "detections.csv")
    ] == [1, 2]


def test_a_second_run_keeps_what_was_made_from_other_sources():
    pictures("in/a.jpg", "in/b.png", "in/c.jpg", "moved.jpg", "other/a.jpg")
    for source in ("in", "moved.jpg"):
        detect(source, "--save-dir=out", "--format=images", "--format=yolo")
    for name in ("moved.jpg", "in/b.png", "in/c.jpg"):
        Path(name).unlink()
    detect("in/*.jpg", "--save-dir=out", "--format=images", "--format=yolo")
    assert files_in("out/images") == ["a.jpg", "b.png", "moved.jpg"]
    assert labels_in("out/yolo/labels") == ["a.txt", "b.txt", "moved.txt"]
    assert "was made from" in detect("other", "--save-dir=out", status=1)[1]
    assert "other classes" in detect("in", "--save-dir=out", "--format=yolo", classes="sun", status=1)[1]
    Path("in/a.jpg").write_text("now damaged")
    detect("in", "--save-dir=out", status=1)
    assert files_in("out/images") == ["a.jpg", "moved.jpg"]


def test_no_input_is_written_over():
    pictures("set/images/a.jpg")
    assert "over an input" in detect("set", "--save-dir=set", status=1)[1]
    Path("set/coco.json").write_text('["red circle"]')
    arguments = "set", "--save-dir=set", "--format=coco", "--classes-file=set/coco.json"
    assert "over an input" in detect(*arguments, classes=None, status=1)[1]
    Path("out/images").mkdir(parents=True)
    Path("out/images/a.jpg").symlink_to("../../set/images/a.jpg")
    assert "link to an input" in detect("set/images", "--save-dir=out", status=1)[1]
    assert Path("set/images/a.jpg").read_bytes() == PICTURE.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["coco.json", "index.html", "images/a.jpg", "yolo/data.yaml", "yolo/labels/a.txt"]
)
def test_a_file_that_no_run_wrote_is_never_replaced(name):
    pictures("a.jpg", f"set/{name}")
    for _ in range(2):  # The refused run must not claim it either.
        assert f"set/{name} exists" in detect("a.jpg", "--save-dir=set", *FORMATS, status=1)[1]
    assert Path("set", name).read_bytes() == PICTURE.read_bytes()


def test_a_file_name_may_start_with_a_tilde():
    pictures("~a.jpg")
    Path("labels.yaml").write_text("sun: {image: ~a.jpg, boxes: [476, 61, 584, 169]}")
    (line,), _ = detect("~a.jpg", "--classes-file=labels.yaml", classes=None)
    assert line["source"] == "~a.jpg" and line["detections"]


def test_unreadable_and_huge_files_are_named_and_the_rest_goes_on():
    pictures("in/z.jpg")
    header = b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0)
    huge = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    bad = {"cut.jpg": PICTURE.read_bytes()[:3000], "empty.png": b"", "huge.png": huge, "junk.mp4": b"junk"}
    for name, content in bad.items():
        Path("in", name).write_bytes(content)
    lines, errors = detect("in", "--save-dir=out", status=1)
    assert ["error" in line for line in lines] == [True] * 4 + [False]
    assert all(f"Skipped in/{name}" in errors for name in bad) and "50,000 x 50,000" in lines[2]["error"]
    assert files_in("out/images") == ["z.jpg"]


@pytest.mark.slow
def test_videos_are_tracked_each_from_its_start_and_never_cached():
    Path("in").mkdir()
    for name in ("a.avi", "b.avi"):
        write_video(f"in/{name}", 5)
    lines, _ = detect("in", "--track", "--conf=0.5", "--save-dir=out", *FORMATS)
    assert [line["frame"] for line in lines] == [*range(5)] * 2
    assert {tuple(sorted(one["id"] for one in line["detections"])) for line in lines} == {(1, 2, 3)}
    assert cv2.VideoCapture("out/images/b.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 5
    assert len(labels_in("out/yolo/labels/a.avi")) == 5
    assert "Image cache: 0 hits, 0 misses" in detect("in", "--cache-images")[1]


def test_cached_images_give_the_same_lines():
    pictures("a.jpg")
    assert "a second pass will get no hits" in detect("a.jpg", "--cache-images", "--image-budget=1kB")[1]
    detect("a.jpg", "--cache-images", "--image-budget=1GB", classes="blue square")
    lines, summary = detect("a.jpg", "--cache-images")
    assert lines == detect("a.jpg")[0] and "Image cache: 1 hits" in summary


def test_names_stay_text_and_ids_are_kept():
    pictures("in/=1+1.jpg")
    labels = {
        "=cmd|x": "red circle",
        "../../no": "blue square",
        "人": {"image": "in/=1+1.jpg", "boxes": [476, 61, 584, 169]},
    }
    Path("labels.yaml").write_text(yaml.safe_dump(labels, sort_keys=False))
    detect("in", "--classes-file=labels.yaml", "--save-dir=out", *FORMATS, classes=None)
    with Path("out/detections.csv").open(encoding="utf-8") as file:
        assert {(row["source"], row["name"]) for row in csv.DictReader(file)} == {
            ("'=1+1.jpg", name) for name in ("'=cmd|x", "../../no", "人")
        }
    Path("ids.yaml").write_text("names: {2: red circle}")
    detect("in", "--classes-file=ids.yaml", "--save-dir=out", "--format=yolo", classes=None)
    assert yaml.safe_load(Path("out/yolo/data.yaml").read_text())["names"][2] == "red circle"
    assert Path("out/yolo/labels/=1+1.txt").read_text().startswith("2 ")


@pytest.mark.slow
def test_ctrl_c_leaves_only_whole_files():
    pictures(*(f"in/{number}.jpg" for number in range(400)))
    command = [
        sys.executable,
        "-m",
        "yoloe_cache.cli",
        "detect",
        "in",
        "--model=shapes",
        "--classes=red circle",
    ]
    with subprocess.Popen(
        [*command, "--save-dir=out", *FORMATS],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        for _ in range(3):
            process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1] and process.returncode
    written = [name for name in files_in("out") if not name.startswith(".yoloe-cache")]
    assert 12 <= len(written) < 2000
    for name in written:
        assert Path(name).name.partition(".")[0].isdigit()
        assert Path("out", name).read_bytes().endswith(b"\xff\xd9" if name.endswith(".jpg") else b"\n")
