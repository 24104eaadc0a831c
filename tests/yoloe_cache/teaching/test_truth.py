"""Reading data sets as they come."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image

from yoloe_cache import Detector, label
from yoloe_cache.bundled import PICTURE
from yoloe_cache.teaching.datasets import voc as voc_reader
from yoloe_cache.teaching.truth import read_truth

NAMES, BOX = {7: "fire truck"}, [20, 10, 60, 30]
LINE = "1 0.4 0.4 0.4 0.4\n0 0.5 0.5 0.1 0.1\n"


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            cv2.imwrite(name, np.full((50, 100, 3), content, np.uint8))
        else:
            Path(name).write_text(content, "utf-8")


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


def in_coco(name="a.png", picture="images/a.png", **fields):
    return "d/c.json", {"d/c.json": coco({"file_name": name}, **fields), f"d/{picture}": 0}


def in_voc(**splits):
    files = {}
    for split, names in splits.items():
        files[f"d/ImageSets/Main/{split}.txt"] = "\n".join(names)
        files[f"d/ImageSets/Main/cat_{split}.txt"] = "".join(f"{name} -1\n" for name in names)
        for name in names:
            files |= {f"d/Annotations/{name}.xml": voc(0), f"d/JPEGImages/{name}.jpg": len(files)}
    return files


CLASSES, OTHER = "no\nfire truck\n", {"images/a.png": 9, "labels/a.txt": ""}
LAYOUTS = {
    "ultralytics": ("d/data.yaml", yolo("train: images\nval:\ntest: null")),
    "a folder with data.yaml": ("d", yolo("val: [images]")),
    "another machine's path": ("d/data.yaml", yolo("path: /gone/d\ntrain: images")),
    "another machine's split": ("d", yolo("train: C:\\x\\train\\images", "train/images", "train/labels")),
    "a path beside other pictures": (
        "d",
        yolo("path: e\nval: images", "../e/images", "../e/labels") | {"d/images/b.png": 0},
    ),
    "cvat": ("d", yolo("path: .\nday: day.txt") | OTHER | {"d/day.txt": "data/images/a.png"}),
    "an empty split": ("d", yolo("train: none\nval: images") | {"d/none/.keep": ""}),
    "an escaped label": (
        "d",
        {"d/classes.txt": CLASSES, "d/images/é 1.png": 0, "d/labels/0a1b2c3d-%C3%A9%201.txt": LINE},
    ),
    "ids with gaps": (
        "d",
        {
            "d/classes.txt": "fire truck",
            "d/notes.json": '{"categories": [{"id": 4, "name": "fire truck"}]}',
            "d/images/a.png": 0,
            "d/labels/a.txt": "4 .4 .4 .4 .4",
        },
    ),
    "darknet": (
        "d",
        {
            "d/obj.names": CLASSES,
            "d/obj_train_data/a.png": 0,
            "d/obj_train_data/a.txt": LINE,
            "d/obj_valid_data/b.png": 0,
        },
    ),
    "a coco folder": ("d", {"d/train/c.json": coco(), "d/train/a.png": 0, "d/valid/c.json": coco()}),
    "a subset's own name": ("d", {"d/n/instances_day_2.json": coco(), "d/images/day_2/a.png": 0}),
    "a local file's address": in_coco("/data/local-files/?d=day%5Ca%20b.png", "images/a b.png"),
    "a signed address": in_coco("https://example.com/a.png?key=x/y"),
    "an upload": in_coco("/data/upload/1/0a1b2c3d-a.png"),
    "dragged backwards": in_coco(bbox=[60, 30, -40, -20]),
    "only polygons": in_coco(bbox=[], segmentation=[[20, 10, 30, 10, 30, 20], [50, 20, 60, 30, 50, 30]]),
    "a rotated box": in_coco(bbox=[30, 0, 20, 40], attributes={"rotation": 90.0}),
    "a rotated voc box": (
        "d",
        {
            "d/a.png": 0,
            "d/a.xml": "<annotation><object><name>fire truck</name>"
            "<bndbox><xmin>31</xmin><ymin>1</ymin><xmax>50</xmax><ymax>40</ymax></bndbox>"
            "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes>"
            "</object></annotation>",
        },
    ),
    "deep xml": (
        "d",
        {"d/a.png": 0, "d/a.xml": voc(0, 1).replace("stale.jpg", "<a>" * 50_000 + "</a>" * 50_000)},
    ),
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
    assert [one.box[0] for one in from_voc.objects + from_voc.difficult] == [20, 21] and not from_voc.ignored
    assert not from_coco.objects and from_coco.ignored[0].box == BOX


def test_splits_backgrounds_and_copies():
    write(yolo("train: images\nval: more") | {"d/more/b.png": 0, "d/more/c.png": 9, "d/more/c.txt": LINE})
    assert len(read_truth("d", NAMES)) == 1 and len(read_truth("d", NAMES, default_split="val")) == 2
    first, copy, other = read_truth("d", NAMES, "all")
    assert first.group == copy.group != other.group and not copy.objects and other.objects
    with pytest.raises(ValueError, match=r"no split 'test'. It has 'train', 'val'"):
        read_truth("d", NAMES, "test")


@pytest.mark.parametrize(
    ("head", "rows"),
    [
        ("", "0 .4 .4 .4 .4\n1 .4 .4 .4 .4\n0 0.40 .4 .4 .4"),
        ("", "0 .1 .1 .5 .1 .5 .5\n0 .1 .1 .1 .5 .5 .5\n0 .1 .1 .5 .1 .5 .5"),
        ("kpt_shape: [2, 2]", "1 .4 .4 .4 .4 .3 .3 .5 .5"),
        ("kpt_shape: [2, 3]", "1 .4 .4 .4 .4 .3 .3 2 0 0 0"),
    ],
)
def test_a_yolo_set_with_links_reads_as_in_ultralytics(head, rows):
    from ultralytics.data import YOLODataset

    write(yolo(f"val: images\n{head}") | {"d/labels/a.txt": rows, "d/images/empty.png": 0})
    write({"far/b.png": 0, "d/labels/linked/b.txt": rows})
    Path("d/images/linked").symlink_to(Path("far").absolute())
    data = yaml.safe_load(Path("d/data.yaml").read_text()) | {"names": {0: "no", 1: "fire truck"}}
    stock = YOLODataset(str(Path("d/images").absolute()), data=data, augment=False).labels
    truths = read_truth("d", data["names"])
    assert [truth.path for truth in truths] == [labels["im_file"] for labels in stock] and len(stock) == 3
    for truth, labels in zip(truths, stock, strict=True):
        centres, sides = np.hsplit(labels["bboxes"] * [100, 50, 100, 50], 2)
        expected = np.hstack([labels["cls"], centres - sides / 2, centres + sides / 2]).round(2).tolist()
        assert sorted([found.id, *np.round(found.box, 2)] for found in truth.objects) == sorted(expected)


def test_a_link_back_up_adds_no_pictures():
    write(yolo("val: images") | {"d/other/b.png": 0})
    Path("d/images/up").symlink_to("..")
    assert len(read_truth("d", NAMES)) == 1


@pytest.mark.parametrize(
    ("files", "notice"),
    [
        (yolo("path: /gone/pets\nval: images"), "'/gone/pets', which isn't there"),
        (yolo("val: images\ntest: ../test/images"), "'../test/images', which isn't there"),
        (yolo("val: images") | {"d/images/b.png": 0, "d/labels/c.txt": LINE}, "c.txt"),
        (in_voc(train=["x/a"], val=["y/a"]) | {"d/ImageSets/Main/train.txt": "x/a\ny/b"}, "lists 'y/b'"),
    ],
)
def test_what_is_guessed_or_left_out_is_named(files, notice):
    write(files)
    with pytest.warns(UserWarning, match=notice):
        assert sum(len(truth.objects) for truth in read_truth("d", NAMES)) == 1


@pytest.mark.parametrize("dataset", ["d", "d/Annotations"])
def test_voc_splits_go_by_any_name_and_by_whole_paths(dataset):
    write(in_voc(Train=["x/a", "x/b c"], Validation=["y/a"], by_night=["z/a.1"]))
    for split, names in {"train": ["x/a", "x/b c"], "val": ["y/a"], "by_night": ["z/a.1"]}.items():
        paths = [Path(truth.path) for truth in read_truth(dataset, NAMES, split)]
        assert paths == [Path(f"d/JPEGImages/{name}.jpg").absolute() for name in names]


def test_a_voc_file_does_not_take_another_splits_picture():
    write(in_voc(train=["x/a"], val=["y/a"]))
    Path("d/JPEGImages/y/a.jpg").unlink()
    with pytest.raises(ValueError, match=r"Both .*y.a.xml and .*x.a.xml"):
        read_truth("d", NAMES, "val")


@pytest.mark.parametrize("layout", ["d/{n}/{kind}/a", "d/{kind}/{n}/a"])
def test_equal_names_in_many_voc_folders_are_found_without_a_search(layout, monkeypatch):
    for n in range(20):
        write({layout.format(n=n, kind="Annotations") + ".xml": voc(0)})
        write({layout.format(n=n, kind="JPEGImages") + ".jpg": 0})
    nearest, candidates = voc_reader._Index.nearest, []
    monkeypatch.setattr(
        voc_reader._Index, "nearest", lambda *given: candidates.append(nearest(*given)) or candidates[-1]
    )
    assert len({truth.path for truth in read_truth("d", NAMES)}) == sum(map(len, candidates)) == 20


def test_a_turned_photos_stored_size_will_do_only_if_its_boxes_are_surely_upright():
    exif, stored = Image.Exif(), {"width": 50, "height": 100}
    exif[0x0112] = 6
    Image.new("RGB", (50, 100)).save("a.png", exif=exif)
    size = "<size><width>50</width><height>100</height></size><object>"
    either = json.loads(coco(stored, bbox=[5, 5, 9, 9]))
    write(
        {"a.xml": voc(0).replace("<object>", size), "c.json": coco(stored), "either.json": json.dumps(either)}
    )
    write({"studio.json": json.dumps(either | {"info": {"contributor": "Label Studio"}})})
    boxes = [read_truth(dataset, NAMES)[0].objects[0].box for dataset in (".", "c.json", "studio.json")]
    assert boxes == [BOX, BOX, [5, 5, 14, 14]]
    with pytest.raises(ValueError, match="as it is stored, or as its EXIF tag turns it"):
        read_truth("either.json", NAMES)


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
        ({"c.json": coco(bbox=[5, 5, 4])}, "no bbox"),
        ({"c.json": coco(bbox=None, segmentation={"counts": "x"})}, "no polygon"),
        ({"c.json": coco(), "images/a.png": 9}, "could mean .*a.png or .*images.a.png"),
        (
            {"c.json": coco().replace("[{", '[{"id": 4, "file_name": "x/a.png"}, {', 1)},
            "'a.png'.* and .*'x/a.png'",
        ),
        ({"d/c.yaml": "names: [a]\nval: images"} | OTHER, "names 'images'"),
        ({"c.yaml": "names: [a]\ntrain: gone/images\nval: images"} | OTHER, "names 'gone/images'"),
        ({"d/c.yaml": "names: [a]\npath: e\nval: .", "d/e/a.png": 0, "e/a.png": 0}, "could mean .*d.e or e"),
        ({"c.yaml": "names: [a]\nval: t.txt", "t.txt": "val/a.png"}, "lists 'val/a.png'"),
        ({"c.yaml": "names: [a]\nval: .\nkpt_shape: [2, 3]", "a.txt": "0" + " .5" * 8}, "polygon, or a box"),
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
