"""What writers make of a person's labels, of masks, and of awkward sources."""

import csv
import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from tests.support.outputs import output_folder
from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.masks import Mask
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.readers import read_voc, read_yolo
from yoloe_cache.labelling.records import Detection
from yoloe_cache.labelling.writers.base import Dataset
from yoloe_cache.labelling.writers.pictures import annotated, encoded
from yoloe_cache.media.frames import Frame
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source

NAMES, SIZE = {0: "a", 1: "b"}, (200, 160)
BOX = Detection("b", 1, 1.0, [100, 100, 101, 140])
TRIANGLE = Detection("a", 0, 1.0, [120, 80, 180, 140], None, [120, 80, 180, 80, 180, 140])
VOC = Path("out/voc/VOCdevkit/VOC2012/Annotations")


def labelled(name="a.png", mask=None, size=SIZE, number=None, track=None):
    """A black picture, in which the model found one object."""
    shape = size[::-1]
    found = Detections(
        np.float32([[2, 2, 40, 40]]),
        np.float32([0.5]),
        np.array([0]),
        np.array(["a"], object),
        shape,
        None if mask is None else [Mask.within(mask)],
        None if track is None else np.array([track]),
    )
    source = Source(name, name, name.rpartition(".")[0])
    picture = Picture(np.zeros((*shape, 3), np.uint8), 0)
    return Labelled(Frame(source, picture, number, number and float(number), 1.0), found)


def corrected(frame, detections):
    return replace(frame, correction=frame.record._replace(detections=detections, is_corrected=True))


def write(frames, formats=FORMATS):
    with output_folder() as folder:
        for name in formats:
            module, _, kind = FORMATS[name].writer.partition(":")
            writers = import_module(f"yoloe_cache.labelling.writers.{module}")
            writer = getattr(writers, kind)(folder, Dataset(NAMES))
            for one in frames:
                with writer.source(one.frame.source) as add:
                    add(one)
            writer.finish([one.record for one in frames])


def test_every_format_holds_and_marks_a_persons_labels():
    write([labelled(), corrected(labelled("b.png"), [BOX, TRIANGLE]), corrected(labelled("c.png"), [])])
    boxes = [BOX, TRIANGLE._replace(polygon=None)]
    assert read_voc((VOC / "b.xml").read_bytes(), SIZE, NAMES) == boxes
    for kind, expected in (("yolo", boxes), ("yolo-seg", [BOX, TRIANGLE])):
        found = read_yolo(Path(f"out/{kind}/labels/b.txt").read_bytes(), SIZE, NAMES)
        for one, truth in zip(found, expected, strict=True):
            assert one[:3] == truth[:3] and bool(one.polygon) == bool(truth.polygon)
            assert one.outline == pytest.approx(truth.outline, abs=1e-3)
    marks = [ElementTree.parse(VOC / f"{stem}.xml").findtext("source/annotation") for stem in "abc"]
    assert marks == ["Model-labelled", "Corrected by a person", "Corrected by a person"]

    comments = (line[2:] for line in Path("out/yolo/data.yaml").read_text().splitlines() if line[0] == "#")
    infos = [yaml.safe_load("\n".join(comments)), yaml.safe_load(Path("out/voc/provenance.yaml").read_text())]
    for file in ("out/coco.json", "out/cvat/annotations/instances_default.json"):
        data = json.loads(Path(file).read_text())
        infos.append(data["info"])
        assert [one.get("corrected") for one in data["images"]] == [None, True, True]
        assert [(one["bbox"], one["attributes"]["source"]) for one in data["annotations"]] == [
            ([2, 2, 38, 38], "auto"),
            ([100, 100, 1, 40], "manual"),
            ([120, 80, 60, 60], "manual"),
        ]
    info = {"description": "Model-labelled, with a person's corrections", "corrected": ["b.png", "c.png"]}
    assert infos == [info] * 4
    rows = csv.reader(Path("out/detections.csv").read_text().splitlines())
    assert [row[-1] for row in rows] == ["corrected", "false", "true", "true"]


def test_a_persons_labels_are_drawn_in_place_of_the_models_and_without_a_score():
    frame = labelled()
    drawn = annotated(corrected(frame, [TRIANGLE]))
    assert not drawn[:50].any() and drawn[95, 170].any() and not drawn[130, 130].any()
    same_box = annotated(corrected(frame, [Detection("a", 0, 1.0, [2, 2, 40, 40])]))
    assert 0 < (same_box.min(2) > 150).sum() < (annotated(frame).min(2) > 150).sum() / 2  # White ink.


def mask_of(*regions):
    mask = np.zeros(SIZE[::-1], bool)
    for region in regions:
        mask[region] = True
    return mask


@pytest.mark.parametrize(
    "mask",
    [
        mask_of(np.s_[5:15, 5:15]),
        mask_of(np.s_[0, 0]),
        mask_of(np.s_[-1, :]),
        mask_of(np.s_[5:30, 5], np.s_[29, 5:30], np.s_[5:30, 7]),
        mask_of(np.s_[5:15, 5:15], np.s_[40:43, 60:70], np.s_[90, 2]),
        np.eye(*SIZE[::-1], dtype=bool),
    ],
    ids=["square", "pixel", "row", "fork", "parts", "diagonal"],
)
def test_a_polygon_covers_just_its_masks_pixels(mask):
    write([frame := labelled(mask=mask)], ["coco", "yolo-seg"])
    coco = COCO("out/coco.json")
    assert coco.anns[1]["area"] == mask.sum()
    np.testing.assert_array_equal(coco.annToMask(coco.anns[1]), mask)
    shares = np.loadtxt("out/yolo-seg/labels/a.txt")[1:].reshape(-1, 2)
    assert (shares * SIZE).ravel() == pytest.approx(frame.record.detections[0].polygon, abs=1e-3)


def test_a_round_mask_keeps_its_area_with_few_points():
    mask = cv2.circle(np.zeros(SIZE[::-1], np.uint8), (90, 80), 60, 1, cv2.FILLED).view(bool)
    write([labelled(mask=mask)], ["coco"])
    coco = COCO("out/coco.json")
    (annotation,) = coco.anns.values()
    assert annotation["area"] == pytest.approx(mask.sum(), rel=0.005)
    assert (coco.annToMask(annotation) != mask).sum() < 0.015 * mask.sum()
    assert len(annotation["segmentation"][0]) < 2 * 80


def test_cvat_gets_tracks_that_stay_within_their_video():
    frames = [("a.mp4", 0, 2), ("a.mp4", 1, 1), ("b.mp4", 0, 1), ("b.mp4", 1, 1)]
    write([labelled(name, number=number, track=track) for name, number, track in frames], ["cvat"])
    annotations = COCO("out/cvat/annotations/instances_default.json").anns.values()
    assert [one["track_id"] for one in annotations] == [2, 1, 1, 1]
    assert [one["attributes"] for one in annotations] == [
        {"source": "auto", "track_id": track, "keyframe": True} for track in (2, 1, 3, 3)
    ]


def test_the_longest_names_are_written_in_every_format():
    names = [f"{'a' * 250}{end}.png" for end in "xy"] + [f"{'写' * 82}.png"]
    write([*map(labelled, names), labelled(f"{'v' * 252}.dv", number=0)])
    for pattern in ("images/*", "review/*nails/*", "yolo/labels/**/*.txt", "cvat/images/**/*.*g"):
        assert len(list(Path("out").glob(pattern))) == 4
    assert Path("out/index.html").read_text().count("data:image/jpeg") == 4


def test_a_picture_too_long_for_jpeg_fails_only_where_nothing_else_will_do():
    frames = [labelled("a.ppm", size=(66_000, 4))]
    write(frames, ["images", "yolo", "html"])
    for file in ("out/images/a.png", "out/yolo/images/a.png"):
        assert cv2.imread(file).shape == (4, 66_000, 3)
    with pytest.raises(ValueError, match=r"66,000 x 4 pixels can't be saved as \.jpg, which holds 65,500"):
        write(frames, ["voc"])
    with pytest.raises(ValueError, match=r"can't be saved as \.webp"):
        encoded(frames[0].frame.picture.pixels, ".webp")
