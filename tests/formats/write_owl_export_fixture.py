"""Writes an OWL export's fixture: `python -m tests.formats.write_owl_export_fixture FOLDER`.

The OWLv2 is seeded and very narrow. What it should find comes from plain transformers.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import cv2

from tests.support.owl import Oracle, worded, write_checkpoint
from yoloe_cache import Detector, bundled
from yoloe_cache.export.writing import export

NAMES = ["bus", "person"]

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["YOLOE_CACHE_WEIGHTS"] = scratch
        checkpoint = write_checkpoint(Path(scratch, "narrow-owlv2"), "owlv2", width=8, side=64)
        export(checkpoint, folder / "exported", cache=scratch)
        Detector(checkpoint, cache=scratch).save_prompt_embeddings(folder / "classes.npz", NAMES)
        boxes, scores = Oracle(checkpoint)(cv2.imread(str(bundled.PICTURE)), worded(NAMES))
    (folder / "expected.json").write_text(json.dumps({"boxes": boxes.tolist(), "scores": scores.tolist()}))
