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
