"""Reading data sets as they come."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from yoloe_cache import Detector, label
from yoloe_cache.bundled import PICTURE
from yoloe_cache.teaching.truth import read_truth

NAMES, BOX = {7: "fire truck"}, [20, 10, 60, 30]
LINE = "1 0.4 0.4 0.4 0.4\n0 0.5 0.5 0.1 0.1\n"


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            cv2.imwrite(name, np.full((50, 100, 3), content, np.uint8))
        else:
            Path(name).write_text(content)


def voc(*marks):
    corners = "<xmin>{}</xmin><ymin>11</ymin><xmax>60</xmax><ymax>30</ymax>"
    template = (
        f"<object><name>Fire_Truck</name><difficult>{{}}</difficult><bndbox>{corners}</bndbox></object>"
    )
    objects = "".join(template.format(mark, 21 + mark) for mark in marks)
    return f"<annotation><filename>stale.jpg</filename>{objects}</annotation>"


def coco(image=(), **fields):
    return json.dumps(
        {
            "images": [{"id": 3, "file_name": "a.png", "width": 100, "height": 50, **dict(image)}],
            "categories": [{"id": 1, "name": "fire-truck"}],
            "annotations": [{"image_id": 3, "category_id": 1, "bbox": [20, 10, 40, 20], **fields}],
        }
    )


def yolo(head, images="images", labels="labels"):
    return {
        "d/data.yaml": f"{head}\nnames: [no, fire truck]",
        f"d/{images}/a.png": 0,
        f"d/{labels}/a.txt": LINE,
    }


LAYOUTS = {
    "ultralytics": ("d/data.yaml", yolo("train: images\nval:\ntest: null")),
    "a folder with data.yaml": ("d", yolo("val: [images]")),
    "another machine's path": ("d/data.yaml", yolo("path: /gone/pets\ntrain: images")),
    "roboflow": ("d/data.yaml", yolo("train: ../train/images", "train/images", "train/labels")),
    "a list": ("d/data.yaml", yolo("train: t.txt") | {"d/t.txt": "./images/a.png\n\n"}),
    "vocdevkit": ("d", {"d/V/Annotations/a.xml": voc(0), "d/V/JPEGImages/a.jpg": 0, "d/V/masks/a.png": 0}),
    "annotations": ("d/Annotations", {"d/Annotations/a.xml": voc(0), "d/JPEGImages/a.jpg": 0}),
    "labelimg": ("d", {"d/a.xml": voc(0), "d/a.png": 0, "d/._a.xml": "\0", "d/unlabelled.png": 0}),
    "coco": ("d/n/instances_val2017.json", {"d/n/instances_val2017.json": coco(), "d/val2017/a.png": 0}),
    "windows": ("d/c.json", {"d/c.json": coco({"file_name": "C:\\x\\a.png"}), "d/images/a.png": 0}),
}


@pytest.mark.parametrize(("dataset", "files"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_truth(dataset, files):
    write(files)
    (truth,) = read_truth(dataset, NAMES)
    (one,) = truth.objects
    assert (one.name, one.id, one.box) == ("fire truck", 7, pytest.approx(BOX))
    assert truth.is_complete and "masks" not in truth.path


def test_crowds_and_difficult_objects_are_ignored():
    write({"d/a.xml": voc(0, 1), "d/a.png": 0, "d/c.json": coco(iscrowd=1.0)})
    (from_voc,), (from_coco,) = read_truth("d", NAMES), read_truth("d/c.json", NAMES)
    assert [one.box[0] for one in from_voc.objects + from_voc.ignored] == [20, 21] and from_voc.ignored
    assert not from_coco.objects and from_coco.ignored[0].box == BOX


def test_splits_backgrounds_and_copies():
    write(yolo("train: images\nval: more") | {"d/more/b.png": 0, "d/more/c.png": 9, "d/more/c.txt": LINE})
    assert len(read_truth("d", NAMES)) == 1 and len(read_truth("d", NAMES, default_split="val")) == 2
    first, copy, other = read_truth("d", NAMES, "all")
    assert first.group == copy.group != other.group and not copy.objects and other.objects
    with pytest.raises(ValueError, match=r"no split 'test'. It has 'train', 'val'"):
        read_truth("d", NAMES, "test")


def test_names_that_differ_are_shown_with_the_remedy():
    write(yolo("train: images"))
    with pytest.raises(ValueError, match=r"no class 'lorry'. It has 'no', 'fire truck'.*class file"):
        read_truth("d", {0: "lorry"})
    with pytest.warns(UserWarning, match="no class 'lorry'"):
        read_truth("d", NAMES | {0: "lorry"})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"c.json": coco({"width": 50, "height": 100})}, "upright, has 100 x 50"),
        ({"c.json": coco({"file_name": "b.png"})}, "lists 'b.png'"),
        ({"c.json": coco(bbox=[0.2, 0.2, 0.4, 0.4])}, "shares"),
        ({"c.json": coco(bbox=[5, 5, -1, 4])}, "no box"),
        ({"c.json": coco(category_id=2)}, "isn't listed"),
        ({"c.json": "[]"}, "no COCO file"),
        ({"c.yaml": "names: [a]"}, "no YOLO data set"),
        ({"c.yaml": "names: [a]\nval: gone"}, "names 'gone'"),
        ({"c.yaml": "names: [a]\nval: ."}, "has a label file"),
        ({"c.yaml": "names: [a]\nval: .", "a.txt": "0 1"}, "a.txt can't be read. Line 1"),
    ],
)
def test_a_faulty_data_set_is_refused_with_the_cause(files, cause):
    write(files | {"a.png": 0})
    with pytest.raises(ValueError, match=cause):
        read_truth(next(iter(files)), NAMES)


def test_only_a_persons_work_counts_by_any_way_into_a_save_dir():
    names = {0: "red circle"}
    photos = [shutil.copy(PICTURE, name) for name in ("a.jpg", "b.jpg")]
    label(Detector("shapes"), photos, ["red circle"], save_dir="out", formats=["yolo", "voc", "coco"])
    write({"mine.yaml": "val: out/yolo/images\nnames: [red circle]"})
    ways = ["out", "out/yolo", "out/yolo/data.yaml", "out/voc", "out/coco.json", "mine.yaml"]
    for way in ways:
        with pytest.raises(ValueError, match="only a model's own labels"):
            read_truth(way, names)
    write({"out/yolo/labels/b.txt": "0 0.5 0.5 0.5 0.5\n"})
    for way in ways:
        (truth,) = read_truth(way, names)
        assert truth.path.endswith("b.jpg") and [one.box for one in truth.objects] == [[160, 120, 480, 360]]
    with pytest.warns(UserWarning, match="model-labelled"):
        read_truth(shutil.copytree("out/yolo", "copy"), names)
