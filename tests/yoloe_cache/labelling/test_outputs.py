"""Data sets, as the tools that people use read them."""

import csv
import json
import os
import subprocess
import unicodedata
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from tests.support.outputs import output_folder
from tests.support.processes import ROOT
from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_labelling import detect, files_in, pictures
from yoloe_cache.bundled import PICTURE
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.splits import SUBSETS, subset_of
from yoloe_cache.labelling.writers.base import Dataset
from yoloe_cache.labelling.writers.coco import CocoWriter
from yoloe_cache.labelling.writers.image_files import flat_stem
from yoloe_cache.labelling.writers.voc import VocWriter
from yoloe_cache.media.sources import Source

DATASETS = ("yolo", "yolo-seg", "yolo-flat", "yolo-seg-flat", "coco", "cvat", "voc")
EVERY_FORMAT = [f"--format={name}" for name in (*DATASETS, "csv")]
LABELS = {"<a & 'é'>": "red circle", "unseen": "pink star", "sun": "yellow circle"}
VOC = "voc/VOCdevkit/VOC2012"
SHARE = 0.4


def source(name):
    return Source(name, name, name.rpartition(".")[0])


def write_awkward_sources(folder):
    """Each has a size of its own, by which a test knows it under any name."""
    upright, sideways = Image.open(PICTURE), Image.Exif()
    sideways[0x0112] = 6
    names = ["a.jpg", "a.png", "x/a.JPG", "x_a.jpg", "x/images/b.bmp", "# 写真 <&>.v2.webp", "c\n.jpg"]
    for number, name in enumerate([*names, "turned.jpg", "turned too.png", "deep.png", "deep too.tif"], 1):
        image, path = upright.crop((0, 0, 640 - number, 480)), folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.startswith("turned"):
            image.rotate(90, expand=True).save(path, exif=sideways)
        elif name.startswith("deep"):
            cv2.imwrite(str(path), np.asarray(image)[..., ::-1].astype(np.uint16) * 16)
        else:
            image.save(path)
    Image.new("RGB", (64, 48)).save(folder / "blank.jpg")
    write_video(folder / "x/clip.avi", 3)


@pytest.fixture(scope="module")
def job(built_once):
    """The output folder, and the frames that the command printed, by subset."""

    def build(folder):
        write_awkward_sources(folder / "in")
        (folder / "labels.json").write_text(json.dumps(LABELS))
        arguments = [f"--classes-file={folder}/labels.json", f"--cache={folder}/cache", "--conf=0.31"]
        arguments += [f"--save-dir={folder}/out", f"--split={SHARE}", *EVERY_FORMAT]
        (folder / "lines.json").write_text(json.dumps(detect(f"{folder}/in", *arguments, classes=None)[0]))

    folder, frames = built_once("data-sets", build), {subset: [] for subset in SUBSETS}
    lines = json.loads((folder / "lines.json").read_text())
    for line, image in zip(lines, COCO(folder / "out/coco.json").imgs.values(), strict=True):
        objects = [(one["name"], one["box"]) for one in line["detections"]]
        assert len(objects) == (0 if image["file_name"] == "blank.jpg" else 3)
        frames[subset_of(source(image["file_name"]), SHARE)].append(
            ((image["height"], image["width"]), objects)
        )
    assert len(lines) == 15 and all(frames.values())
    return folder / "out", frames


def in_order(frames):
    """Takes (image or its shape, [(name, box)]) in any order, and gives (shape, boxes, names)."""
    rows = []
    for image, objects in frames:
        objects = sorted((list(box), name) for name, box in objects)
        if isinstance(image, np.ndarray):
            assert image.max() > 200 or not objects  # 12 bits read as 16 would be nearly black.
            image = image.shape[:2]
        rows.append((tuple(image), [box for box, _ in objects], [name for _, name in objects]))
    return sorted(rows)


def assert_same(loaded, expected, tolerance=0.1):
    for (shape, boxes, names), truth in zip(in_order(loaded), in_order(expected), strict=True):
        assert (shape, names) == truth[::2]
        np.testing.assert_allclose(boxes, truth[1], atol=tolerance)


def corners(box):
    return [*box[:2], box[0] + box[2], box[1] + box[3]]


@pytest.mark.slow
@pytest.mark.parametrize("subset", SUBSETS)
def test_torchvision_reads_cvat_and_voc(job, subset):
    from torchvision.datasets import CocoDetection, VOCDetection

    out, frames = job
    coco = CocoDetection(out / "cvat/images" / subset, out / f"cvat/annotations/instances_{subset}.json")
    names = {id_: one["name"] for id_, one in coco.coco.cats.items()}
    assert names == dict(enumerate(LABELS, 1))
    loaded = [
        (np.asarray(image), [(names[one["category_id"]], corners(one["bbox"])) for one in objects])
        for image, objects in coco
    ]
    assert_same(loaded, frames[subset])
    loaded = []
    for image, target in VOCDetection(out / "voc", image_set=subset):
        objects = target["annotation"]["object"]
        boxes = [np.array(list(one["bndbox"].values()), int) - [1, 1, 0, 0] for one in objects]
        loaded.append((np.asarray(image), zip([one["name"] for one in objects], boxes, strict=True)))
    assert_same(loaded, frames[subset], 0.6)


def test_supervision_reads_cvat_voc_and_flat_yolo(job):
    from supervision import DetectionDataset

    def frames_of(dataset):
        names = dataset.classes
        return [
            (image, [(names[n], box) for n, box in zip(found.class_id, found.xyxy, strict=True)])
            for _, image, found in dataset
        ]

    out, frames = job
    for subset, expected in frames.items():
        paths = f"{out}/cvat/images/{subset}", f"{out}/cvat/annotations/instances_{subset}.json"
        assert_same(frames_of(DetectionDataset.from_coco(*paths)), expected)
        for kind, tolerance in (("yolo-flat", 0.1), ("yolo-seg-flat", 8)):
            paths = (f"{out}/{kind}/{name}" for name in (f"images/{subset}", f"labels/{subset}", "data.yaml"))
            assert_same(frames_of(DetectionDataset.from_yolo(*paths)), expected, tolerance)
    voc = DetectionDataset.from_pascal_voc(f"{out}/{VOC}/JPEGImages", f"{out}/{VOC}/Annotations")
    assert_same(frames_of(voc), frames["train"] + frames["val"], 1.6)  # Releases differ by a pixel.


def ultralytics_frames(data_file, subset, task="detect"):
    from ultralytics.data import YOLODataset, utils

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "check_font", lambda font: None)  # It would download one.
        data = utils.check_det_dataset(str(Path(data_file).absolute()))
    dataset = YOLODataset(data[subset], data=data, task=task, augment=False)
    for number, one in enumerate(dataset.labels):
        image, shape, _ = dataset.load_image(number)
        centres, sizes = np.split(one["bboxes"] * np.tile(shape[::-1], 2), 2, axis=1)
        names = [data["names"][int(n)] for n in one["cls"].ravel()]
        assert image.max() > 200 or not names
        yield shape, list(zip(names, np.hstack([centres - sizes / 2, centres + sizes / 2]), strict=True))


@pytest.mark.parametrize("kind", DATASETS[:4])
def test_ultralytics_reads_every_yolo_layout(job, kind):
    out, frames = job
    task, tolerance = ("segment", 8) if "seg" in kind else ("detect", 0.1)
    for subset, expected in frames.items():
        assert_same(ultralytics_frames(out / kind / "data.yaml", subset, task), expected, tolerance)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("DATUMARO_PYTHON"), reason="needs DATUMARO_PYTHON")
def test_datumaro_reads_cvat_and_voc(job):
    out, frames = job
    pictures("a.jpg")
    Path("labels.json").write_text(json.dumps({"#1: red": "red circle"}))
    arguments = (
        "--classes-file=labels.json",
        "--save-dir=one",
        "--split=0.001",
        "--format=voc",
        "--format=cvat",
    )
    (line,), _ = detect("a.jpg", *arguments, classes=None)
    alone = {"train": [((480, 640), [(one["name"], one["box"]) for one in line["detections"]])], "val": []}
    requests = [
        [f"{folder}/{path}", kind]
        for folder in (out, "one")
        for path, kind in (("cvat", "coco_instances"), (VOC, "voc"))
    ]
    command = [os.environ["DATUMARO_PYTHON"], "-P", ROOT / "tests/support/datumaro_reader.py"]
    datasets = json.loads(subprocess.check_output([*command, json.dumps(requests)]))
    for items, truth, tolerance in zip(datasets, [frames, frames, alone, alone], [0.1, 1.6] * 2, strict=True):
        for subset, expected in truth.items():
            loaded = [(item["shape"], item["objects"]) for item in items if item["subset"] == subset]
            assert_same(loaded, expected, tolerance)


def test_coco_and_csv_are_split_alike(job):
    out, frames = job
    with (out / "detections.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    for subset, expected in frames.items():
        coco = COCO(out / f"coco_{subset}.json")
        loaded = [
            (
                (image["height"], image["width"]),
                [(coco.cats[one["category_id"]]["name"], corners(one["bbox"])) for one in coco.imgToAnns[n]],
            )
            for n, image in coco.imgs.items()
        ]
        assert_same(loaded, expected)
        assert {row["source"] for row in rows if row["subset"] == subset} == {
            coco.imgs[one["image_id"]]["file_name"] for one in coco.anns.values()
        }


def test_every_data_set_says_what_made_it(job):
    out, _ = job
    infos = [yaml.safe_load((out / "voc/provenance.yaml").read_bytes())]
    infos += [json.loads(file.read_text())["info"] for file in out.rglob("*.json")]
    for file in out.glob("*/data.yaml"):
        lines = file.read_text("utf-8").splitlines(keepends=True)
        infos.append(yaml.safe_load("".join(line[2:] for line in lines if line.startswith("# "))))
    info = infos[0]
    assert infos == [info] * 10 and str(out.parent) not in str(info)
    assert (info["description"], info["conf"], info["split"]) == ("Model-labelled", 0.31, SHARE)
    assert "shapes" in info["model"] and "yellow circle" in info["prompts"]["sun"]


def test_a_sources_side_depends_on_its_name_alone():
    sources = [source(f"day/{number}.jpg") for number in range(2000)]
    tenth, fifth = ({one for one in sources if subset_of(one, share) == "val"} for share in (0.1, 0.2))
    assert tenth < fifth and 350 < len(fifth) < 450
    # The first bytes of the SHA-256 of "abc" are ba 78, and 0xba78 / 0x10000 is 0.7284.
    assert [subset_of(source("abc"), share) for share in (0.728, 0.729)] == ["train", "val"]
    for name in (f"é{number}.jpg" for number in range(20)):
        assert subset_of(source(name), 0.5) == subset_of(source(unicodedata.normalize("NFD", name)), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("share", "side"), [(0.001, "validation"), (0.999, "training")])
def test_an_empty_side_is_reported_and_still_loads(share, side):
    from supervision import DetectionDataset
    from torchvision.datasets import VOCDetection

    pictures("a.jpg")
    errors = detect("a.jpg", "--save-dir=out", f"--split={share}", *EVERY_FORMAT)[1]
    assert f"the {side} set empty" in errors
    for subset in SUBSETS:
        count = int(not side.startswith(subset))
        assert len(list(ultralytics_frames("out/yolo/data.yaml", subset))) == 1
        assert len(VOCDetection("out/voc", image_set=subset)) == count
        paths = f"out/cvat/images/{subset}", f"out/cvat/annotations/instances_{subset}.json"
        assert len(DetectionDataset.from_coco(*paths)) == count


def test_another_split_leaves_nothing_of_the_last():
    pictures("in/a.jpg", "in/b.jpg")
    detect("in", "--save-dir=out", "--split=0.999", *EVERY_FORMAT)
    for folder in ("out", "fresh"):
        detect("in", f"--save-dir={folder}", *EVERY_FORMAT)
    ours, fresh = ([name for name in files_in(folder) if name[0] != "."] for folder in ("out", "fresh"))
    assert ours == fresh and "cvat/annotations/instances_default.json" in ours
    for name in ours:
        if name.endswith("a.jpg"):
            assert Path("out", name).read_bytes() == PICTURE.read_bytes()
    names = {0: "red circle", 1: "yellow circle"}
    data = yaml.safe_load(Path("out/yolo/data.yaml").read_text())
    assert data == {"train": "images", "val": "images", "names": names}


def test_flat_names_are_short_words_that_never_collide():
    names = ["a/b.jpg", "a_b.jpg", "a b.jpg", "a--000001.jpg", ".a.jpg", "\udcff.jpg", "-.jpg", "a-.jpg"]
    names += [f"{start}/{'𠀀' * 60}.jpg" for start in "xy"]
    records = [Record(source(name), None, None, 1, 1, []) for name in names]
    records.append(Record(source(f"{flat_stem(records[0])}.jpg"), None, None, 1, 1, []))
    records += [Record(source("a.mp4"), number, 0, 1, 1, []) for number in (0, 1)]
    stems = list(map(flat_stem, records))
    assert len(set(stems)) == len(records) and stems[1] == "a_b"
    assert all(len(stem.encode()) < 240 and stem.split() == [stem] and stem[0] not in ".-" for stem in stems)


def test_cvat_keeps_ids_that_start_above_zero():
    pictures("a.jpg")
    Path("ids.yaml").write_text("names: {3: red circle, 7: yellow circle}")
    detect("a.jpg", "--classes-file=ids.yaml", "--save-dir=out", "--format=cvat", classes=None)
    coco = COCO("out/cvat/annotations/instances_default.json")
    assert sorted(one["category_id"] for one in coco.anns.values()) == [3, 7, 7]


@pytest.fixture
def folder():
    with output_folder() as folder:
        yield folder


def test_an_object_without_a_mask_gets_its_box(folder):
    speck, triangle = (
        Detection("a", 0, 1, [2, 2, 3, 3]),
        Detection("a", 0, 1, [0, 0, 8, 8], None, [0, 0, 8, 0, 0, 8]),
    )
    CocoWriter(folder, Dataset({0: "a"})).finish(
        [Record(source("a.jpg"), None, None, 9, 9, [speck, triangle])]
    )
    coco = COCO("out/coco.json")
    assert np.argwhere(coco.annToMask(coco.anns[1])).tolist() == [[2, 2]]


def test_voc_refuses_a_name_that_xml_cannot_hold(folder):
    with pytest.raises(ValueError, match="XML can't hold"):
        VocWriter(folder, Dataset({0: "a\uffff"}))
