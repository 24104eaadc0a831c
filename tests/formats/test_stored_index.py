"""An index of each format version still opens."""

import json
import shutil
from pathlib import Path

import pytest

from yoloe_cache import PhotoIndex, bundled

HERE = Path(__file__).parent


def test_version_1_follows_its_photo_without_the_network_and_finds_stocks_best_object():
    shutil.copytree(HERE / "index-1", "index")
    with pytest.raises(ValueError, match="/models/exported, which is gone"):
        PhotoIndex("index").search("index/classes.npz")
    index = PhotoIndex("index", HERE / "export-1/exported")
    update = index.update(shutil.copy(bundled.PICTURE, "moved.jpg"))
    assert (update.moved, update.indexed) == (1, 0)
    (match,) = index.search("index/classes.npz")
    *box, score, class_id = json.loads((HERE / "export-1/expected.json").read_text())["rows"][0]
    assert match.detections.boxes[0].tolist() == pytest.approx(box, abs=0.05)
    assert (match.score, match.detections.class_ids[0]) == (pytest.approx(score, abs=0.01), class_id)


def test_version_2_knows_that_its_tiff_was_read_as_today():
    shutil.copytree(HERE / "index-2", "index")
    index = PhotoIndex("index", HERE / "export-1/exported")
    update = index.update(shutil.copy(HERE / "index-2.tif", "moved.tif"))
    assert (update.moved, update.indexed) == (1, 0)
    (stored,), (verified,) = (index.search("index/classes.npz", verify=verify) for verify in (False, True))
    assert stored.detections.boxes[0] == pytest.approx(verified.detections.boxes[0], abs=0.05)
    assert stored.score == pytest.approx(verified.score, abs=0.01)
