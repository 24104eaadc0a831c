"""Results in a notebook, as drawings, and as plain rows."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import yoloe_cache
from yoloe_cache import Detector, PhotoIndex
from yoloe_cache.bundled import PICTURE
from yoloe_cache.cli import main
from yoloe_cache.teaching.taught import Accuracy, Lesson, Taught

NAMES = ["red circle", "blue square"]


def pictures_in(page):
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]+)', page)]


def test_rows_and_drawings_are_the_commands():
    Image.open(PICTURE).save("a.png")
    arguments = ["detect", "a.png", "--model", "shapes", "--classes", ",".join(NAMES), "--json"]
    line = CliRunner().invoke(main, arguments).stdout
    assert CliRunner().invoke(main, [*arguments, "--save-dir", "out", "--format", "images"]).exit_code == 0
    found = Detector("shapes").detect("a.png", NAMES, masks=True)
    assert len(found) == 2 and found.to_rows() == json.loads(line)["detections"]
    saved, frame = np.array(Image.open("out/images/a.png")), cv2.imread("a.png")
    assert not np.array_equal(saved, Image.open("a.png"))
    assert np.array_equal(saved, found.draw())
    assert np.array_equal(found.draw(frame), found.draw()) and np.array_equal(frame, cv2.imread("a.png"))
    assert np.array_equal(found.drawn_on(frame)[..., ::-1], found.draw())


def test_drawing_needs_the_image_that_the_objects_are_in():
    found = Detector("shapes").detect(PICTURE.read_bytes(), NAMES)
    with pytest.raises(ValueError, match="give the image"):
        found.draw()
    with pytest.raises(ValueError, match="not 20 x 10"):
        found.draw(np.zeros((10, 20, 3), np.uint8))


def test_a_notebook_shows_the_picture_while_there_is_one_and_names_stay_text():
    found = Detector("shapes").detect(shutil.copy(PICTURE, "a.jpg"), {"<script>": "red circle"})
    page = found._repr_html_()
    assert len(pictures_in(page)) == 1 and "&lt;script&gt;" in page and "<script>" not in page
    assert "Objects: 0" in found[:0]._repr_html_()
    Path("a.jpg").unlink()
    assert not pictures_in(found._repr_html_()) and "&lt;script&gt;" in found._repr_html_()


def test_matches_are_drawn_shown_and_listed():
    path = Path(shutil.copy(PICTURE, "<b>.jpg")).absolute()
    index = PhotoIndex("index", "shapes")
    index.update(path)
    (match,) = matches = index.search(NAMES)
    place = {"source": str(path), "frame": None, "seconds": None}
    assert json.loads(json.dumps(matches.to_rows())) == [place | row for row in match.detections.to_rows()]
    assert len(matches.to_rows()) == 2 and np.array_equal(match.draw(), match.detections.draw(path))
    for page in (matches._repr_html_(), match._repr_html_()):
        assert len(pictures_in(page)) == 1 and "&lt;b&gt;.jpg" in page
    path.unlink()
    with pytest.raises(ValueError, match="Can't read"):
        match.draw()


def test_what_was_taught_prints_its_table():
    taught = Taught(["fox"], np.ones((1, 4), np.float32))
    taught.lessons = {"fox": Lesson("fit", Accuracy(0.5, 0.5), Accuracy(1, 0.75), 1.0, 4)}
    heading, row = (" ".join(line.split()) for line in str(taught).splitlines())
    assert heading == "Class Objects Precision Recall F1 Proposed New finds Kept"
    assert row == "fox 4 0.50 -> 1.00 0.50 -> 0.75 ? 1.00 0 fit" and repr(taught) == str(taught)


def test_dir_lists_the_public_names():
    assert [name for name in dir(yoloe_cache) if not name.startswith("_")] == sorted(yoloe_cache.__all__)
