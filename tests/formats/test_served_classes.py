"""The class file that `serve` keeps in an output folder."""

import json
import shutil
from pathlib import Path

from yoloe_cache import Detector, read_classes
from yoloe_cache.server.classes import CLASS_FILE, ClassFile
from yoloe_cache.server.engine import Engine

STORED = Path(__file__).with_name("served-classes-1.json")


def test_it_opens_whole_in_the_server_and_as_a_class_file(tmp_path):
    shutil.copy(STORED, tmp_path / CLASS_FILE)
    for classes in (ClassFile(Engine(Detector("shapes")), tmp_path).load().classes, read_classes(STORED)):
        assert classes.prompts == {"ball": ["red circle", "blue circle"], "sun": ["yellow circle"]}
        assert (classes.ids, classes.thresholds) == ([0, 3], {"ball": 0.4})
    assert json.loads((tmp_path / CLASS_FILE).read_text()) == json.loads(STORED.read_text())
