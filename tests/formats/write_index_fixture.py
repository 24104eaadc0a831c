"""Writes a new index format's fixture: `python -m tests.formats.write_index_fixture FOLDER`.

It is made with the export fixture, whose expected.json says what a search should find.
"""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from yoloe_cache import Detector, PhotoIndex, bundled
from yoloe_cache.search.folder import LOCK, IndexFolder

MODEL = Path(__file__).with_name("export-1") / "exported"

if __name__ == "__main__":
    folder, classes = IndexFolder(Path(sys.argv[1])), Detector(MODEL, cache="memory://").vocabulary()
    with patch("yoloe_cache.search.index.broad_names", list):  # That model has no encoder.
        PhotoIndex(folder.path, MODEL, cache="memory://").update(
            bundled.PICTURE, classes, imgsz=96, objects=16
        )
    manifest = replace(folder.read(), model="/models/exported", root="/photos")
    folder.write(manifest)
    for segment in folder.segments(manifest):
        segment.set_entries([replace(one, path="/photos/shapes.jpg", state="") for one in segment.entries()])
    (folder.path / LOCK).unlink(missing_ok=True)
