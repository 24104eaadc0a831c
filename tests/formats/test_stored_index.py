"""An index of each format version still opens."""

import json
import shutil
from pathlib import Path

import pytest

from yoloe_cache import PhotoIndex, bundled
from yoloe_cache.search.writing import IndexWriter

HERE = Path(__file__).parent


def test_version_1_follows_its_photo_without_the_network_and_finds_stocks_best_object(monkeypatch):
    shutil.copytree(HERE / "index-1", "index")
    with pytest.raises(ValueError, match="/models/exported, which is gone"):
        PhotoIndex("index").search("index/classes.npz")
    index = PhotoIndex("index", HERE / "export-1/exported")
    with monkeypatch.context() as patch:  # First it is searched in the layout that it came in.
        patch.setattr(IndexWriter, "upgrade", lambda _: None)
        update = index.update(shutil.copy(bundled.PICTURE, "moved.jpg"))
    assert (update.moved, update.indexed) == (1, 0)
    (match,) = index.search("index/classes.npz")
    *box, score, class_id = json.loads((HERE / "export-1/expected.json").read_text())["rows"][0]
    assert match.detections.boxes[0].tolist() == pytest.approx(box, abs=0.05)
    assert (match.score, match.detections.class_ids[0]) == (pytest.approx(score, abs=0.01), class_id)
    assert index.update("moved.jpg").unchanged == 1
    assert all(one.table().is_in_blocks for one in index.folder.segments(index.folder.manifest()))
    (converted,) = index.search("index/classes.npz")
    assert converted.detections.boxes.tolist() == match.detections.boxes.tolist()
    assert converted.detections.scores.tolist() == match.detections.scores.tolist()


def test_version_2_knows_that_its_tiff_was_read_as_today():
    shutil.copytree(HERE / "index-2", "index")
    index = PhotoIndex("index", HERE / "export-1/exported")
    update = index.update(shutil.copy(HERE / "index-2.tif", "moved.tif"))
    assert (update.moved, update.indexed) == (1, 0)
    (stored,), (verified,) = (index.search("index/classes.npz", verify=verify) for verify in (False, True))
    assert stored.detections.boxes[0] == pytest.approx(verified.detections.boxes[0], abs=0.05)
    assert stored.score == pytest.approx(verified.score, abs=0.01)
