"""Label files, as tools and people save them."""

import pytest

from yoloe_cache.labelling import readers
from yoloe_cache.labelling.readers import read_voc, read_yolo
from yoloe_cache.labelling.records import Detection

SIZE, NAMES = (640, 480), {0: "cat", 3: "Crème brûlée"}
CAT = Detection("cat", 0, 1.0, [240, 60, 400, 180])


def yolo(text):
    return read_yolo(text.encode(), SIZE, NAMES)


def voc_object(name="cat", box=(241, 61, 400, 180), more=""):
    corners = "".join(f"<{tag}>{n}</{tag}>" for tag, n in zip(readers.VOC_CORNERS, box, strict=False))
    return f"<object>{more}<name>{name}</name><bndbox>{corners}</bndbox></object>"


def voc_file(*objects, size=SIZE):
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{sides}{''.join(objects)}</annotation>"


def voc(text, names=NAMES):
    return read_voc(text.encode(), SIZE, names)


@pytest.mark.parametrize(
    "text",
    [
        "0 0.5 0.25 0.25 0.25",
        "\ufeff0 0.5 0.25 0.25 0.25\r\n\r\n",
        "\r 0.0\t.5\xa0 2.5e-1 0.25 0.25 \r",
        "# Checked\n0 0.5 0.25 0.25 0.25 # A tabby",
        "0 0.5 0.25 0.25 0.25 0.87",
        "0 0.5 0.25 0.25 0.25 12",
        "0 0.375 0.125 0.625 0.125 0.625 0.375 0.375 0.375 0",
        "0, 0.5, 0.25, 0.25, 0.25,,\n,,,,,,",
        "0;0,5;0,25;0,25;0,250\n;;;;",
        '"0","0,5","0,25","0,25","0,25"',
        "0 0.375 0.125 0.625 0.125 0.625 0.375 0.375 0.375",
        "0 0.5 0.25 0.25 0.25\n0 0.5 0.5 0 0.1",
    ],
)
def test_a_yolo_box_reads_the_same_however_it_is_spelled(text):
    assert yolo(text) == [CAT]


def test_a_yolo_polygon_keeps_its_points():
    triangle = Detection(NAMES[3], 3, 1.0, [0, 0, 320, 480], None, [0, 0, 320, 0, 320, 480])
    assert yolo("3 0 0 0.5 0 0.5 1.002") == [triangle]


def test_a_box_is_cut_at_the_edge():
    assert yolo("0 0 0.5 0.5 1.01")[0].box == [0, 0, 160, 480]
    assert voc(voc_file(voc_object(box=(0, -2, 641, 480))))[0].box == [0, 0, 640, 480]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0.5 0.5 0.1 0.1", "no class 1. The classes are 0 'cat', 3 "),
        ("0.5 0.5 0.5 0.1 0.1", "no class 0.5"),
        ("0 320 240 64 48", "not pixels"),
        ("0 0.5 0.5 0.1", "has 4 numbers"),
        ("0 0.5 0.5 0.1 0.1 7.5", "has 6 numbers"),
        ("0 0.5 0.5 0.1 0.1 0.5 0.5 2", "a polygon, or a box with keypoints"),
        ("0 0 0 0.5 0 0.5 0.5 0.1", "has 8 numbers"),
        ("0 0.5 0.5 -0.1 0.1", "negative"),
        ("0 1.08 0.5 0.1 0.1", "outside the picture"),
        ("0 nan 0.5 0.1 0.1", "'nan' is not"),
        ("#REF!\t0.5\t0.5\t0.1\t0.1", "'#REF!' is not"),
        ("0,,0.5,0.1,0.1,0.9", "cells is empty"),
        ("cat 0.5 0.5 0.1 0.1", "'cat' is not"),
    ],
)
def test_a_bad_yolo_line_is_named_with_its_cause(line, cause):
    with pytest.raises(ValueError, match=f"^Line 3: .*{cause}"):
        yolo(f"0 0.5 0.5 0.1 0.1\n\n{line}\n")


@pytest.mark.parametrize(
    "text",
    [
        voc_file(voc_object()),
        voc_file(voc_object(box=(400, 180, 241, 61))),
        '\ufeff\r\n<?xml version="1.0" encoding="utf-8"?>\r\n' + voc_file(voc_object()),
        voc_file(voc_object("\n Cat ", ("241.0", " 61 ", "400,0", 180)), size=(0, "")),
        voc_file(voc_object(more=voc_object("head", (1, 1, 9, 9)).replace("object", "part"))),
        voc_file(voc_object()).replace("<annotation>", '<annotation xmlns="urn:a" verified="yes">'),
        voc_file(voc_object(), voc_object(box=(5, 5, 5, 5)), voc_object(box=(5, 5, 5, 90))),
    ],
)
def test_a_voc_box_reads_the_same_however_it_is_spelled(text):
    assert voc(text) == [CAT]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_voc_follows_the_encoding_that_it_declares(encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc_file(voc_object(NAMES[3]))
    assert [one.id for one in read_voc(text.encode(encoding), SIZE, NAMES)] == [3]


def test_voc_classes_are_numbered_as_they_appear_if_none_are_given():
    found = voc(voc_file(*map(voc_object, ["dog", "cat", " dog "])), None)
    assert [(one.name, one.id) for one in found] == [("dog", 0), ("cat", 1), ("dog", 0)]


def test_case_counts_where_it_tells_classes_apart():
    names = {0: "cat", 1: "CAT"}
    assert voc(voc_file(voc_object("CAT")), names)[0].id == 1
    with pytest.raises(ValueError, match="several classes are called 'Cat'"):
        voc(voc_file(voc_object("Cat")), names)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (voc_file(voc_object(), voc_object("dog")), "Object 2: there is no class 'dog'"),
        (voc_file(voc_object(" ")), "no <name>"),
        (voc_file(voc_object(box=(1, 2, 3))), "no <ymax>"),
        (voc_file("<object><name>cat</name></object>"), "one <bndbox>"),
        (voc_file(voc_object(box=(0.1, 0.1, 0.5, 0.5))), "Give pixels"),
        (voc_file(voc_object(box=(1, 1, 1200, 5))), "<xmax>, 1200, is far outside"),
        (voc_file(voc_object(box=(1, 1, "1,200", 5))), "'1,200' is not"),
        (voc_file(voc_object(more=voc_object())), "inside another"),
        (voc_file(size=(480, 640)), "480 x 640 pixels, but this one, upright, has 640 x 480"),
        (voc_file(voc_object())[:-4], "not valid XML: .*line 1"),
        ("<annotations><image/></annotations>", "not Pascal VOC"),
    ],
)
def test_a_bad_voc_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        voc(text)


@pytest.mark.parametrize("read", [read_yolo, read_voc])
def test_an_empty_file_has_no_objects_and_other_files_are_refused(read, monkeypatch):
    assert read(b"", SIZE, NAMES) == read(b"\xef\xbb\xbf \r\n", SIZE, NAMES) == []
    with pytest.raises(ValueError, match=r"not UTF-8|not valid XML"):
        read(b"\xff\xd8\xff\xe0", SIZE, NAMES)
    monkeypatch.setattr(readers, "MAX_LABEL_BYTES", 2**20)
    with pytest.raises(ValueError, match="larger than 1 MiB"):
        read(b"\n" * (2**20 + 1), SIZE, NAMES)
