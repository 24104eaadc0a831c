"""Nothing of ours uses the network unasked. Here every use of it is recorded, and fails."""

import json
import os
from copy import deepcopy
from pathlib import Path

import pytest

from tests.support.processes import run_python
from tests.support.videos import write_video
from yoloe_cache import bundled

pytestmark = pytest.mark.slow

WATCHED = """
import json, os, sys, threading

attempts = []

def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto"):
        attempts.append(str(arguments))
        raise OSError("no network")
    if event == "urllib.Request":
        attempts.append(arguments[0])
        raise OSError("no network")

def attempts_so_far():
    for thread in threading.enumerate():
        if "_post" in thread.name:  # Ultralytics' sender.
            thread.join()
    return attempts

sys.addaudithook(refuse)
"""

OURS_AND_THEN_THEIRS = """
from yoloe_cache import CachedYOLOE, Detector, LazyDetector, bundled, label
from yoloe_cache.cli import main

assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules
assert "YOLO_OFFLINE" not in os.environ
from ultralytics.utils import SETTINGS_FILE
settings, photo = SETTINGS_FILE.read_bytes(), str(bundled.PICTURE)

for arguments in (
    ["clip.avi", photo, "--model", "shapes", "--classes", "red circle", "--track", "--save-dir", "out"],
    [photo, "--model", "fused.pt"],
    [photo, "--model", "prompt-free.pt"],
    [photo, "--model", "fused.onnx"],
    [photo, "--model", "fused_openvino_model"],
):
    assert not main(["detect", *arguments], standalone_mode=False)
assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]
Detector("shapes", "onnx").detect(photo, {"thing": {"image": photo, "boxes": [[8, 8, 264, 264]]}})
label(LazyDetector("shapes"), ["clip.avi"], ["red circle"], track=True)
assert attempts_so_far() == [], attempts

CachedYOLOE("shapes").predict(photo, prompts=["red circle"])
assert SETTINGS_FILE.read_bytes() == settings
print(json.dumps(attempts_so_far()))
"""


def attempts_of(code, home):
    """Run as a user with default settings, in whom Ultralytics sees no test."""
    environment = {name: os.environ[name] for name in ("PATH", "PROMPT_CACHE_URL", "OMP_NUM_THREADS")}
    # CI keeps OpenVINO quiet even if a test fails.
    printed = run_python(WATCHED + code, env=environment | {"HOME": str(home), "CI": "true"})
    return json.loads(printed.splitlines()[-1])


def write_fixed_models(shapes):
    from yoloe_cache.runtimes.openvino_runtime import openvino

    names = ["red circle", "blue square"]
    prompt_free = deepcopy(shapes)
    prompt_free.get_vocab(names[:1])
    prompt_free.set_vocab(deepcopy(shapes).get_vocab(names), names)
    prompt_free.save("prompt-free.pt")
    shapes.set_classes(names)
    shapes.get_vocab(names)
    shapes.save("fused.pt")
    Path(shapes.export(format="onnx", simplify=False)).rename("fused.onnx")
    graph, folder = openvino.Core().read_model("fused.onnx"), Path("fused_openvino_model")
    openvino.save_model(graph, folder / "fused.xml")
    metadata = {"task": "segment", "names": dict(enumerate(names)), "imgsz": [160, 160], "stride": 32}
    (folder / "metadata.yaml").write_text(json.dumps(metadata))


def test_only_a_cached_yoloe_reports_its_use(shapes, tmp_path):
    write_video("clip.avi", 2)
    write_fixed_models(shapes)
    (report,) = attempts_of(OURS_AND_THEN_THEIRS, tmp_path)
    assert "google-analytics.com" in report


def test_a_cached_yoloe_reports_nothing_if_the_user_says_so(tmp_path):
    code = f"""
from yoloe_cache import CachedYOLOE
from ultralytics import settings
settings.update(sync=False)
CachedYOLOE("shapes").predict({str(bundled.PICTURE)!r}, prompts=["red circle"])
print(json.dumps(attempts_so_far()))
"""
    assert attempts_of(code, tmp_path) == []
