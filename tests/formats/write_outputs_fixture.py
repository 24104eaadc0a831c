"""Write an output folder with every kind of correction: python write_outputs_fixture.py FOLDER.

It uses only commands and files, so an earlier release can run it too.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from blake3 import blake3

PHOTOS = Path(__file__).absolute().with_name("outputs-0") / "photos"
RED, YELLOW = "red circle", "yellow circle"
EDIT, BOX = "0 0.5 0.5 0.1 0.1\n1 0.1 0.9 0.1 0.1\n", [144, 108, 176, 132]
OPTIONS = "in", f"--classes={RED},{YELLOW}", "--save-dir=out"


def write_photos():
    """Each has the same pixels, and other bytes."""
    Path("in").mkdir()
    for name in ("confirmed", "edited", "judged", "layered", "untouched"):
        Path(f"in/{name}.jpg").write_bytes((PHOTOS / "a.jpg").read_bytes() + name.encode())


def detect():
    formats = [f"--format={name}" for name in ("yolo", "coco", "csv")]
    command = [sys.executable, "-m", "yoloe_cache.cli", "detect", *OPTIONS, *formats, "--json"]
    printed = subprocess.check_output([*command, "--model=shapes", "--imgsz=320"])
    return json.loads(printed.splitlines()[0])["detections"]


def decision(name, *verdicts, confirmed=False):
    digest = blake3(Path("in", name).read_bytes()).hexdigest()
    objects = [{"box": box, "class": now, "was": was} for box, was, now in verdicts]
    place = {"source": name, "digest": digest, "frame": None, "width": 320, "height": 240}
    return place | {"time": 1, "confirmed": confirmed, "objects": objects}


def save(*frames):
    content = {"format": "yoloe-cache corrections", "version": 1, "frames": frames}
    Path("out/corrections.json").write_text(json.dumps(content))


def main(target):
    write_photos()
    boxes = {found["name"]: found["box"] for found in detect()}
    for name in ("edited", "layered"):
        Path(f"out/yolo/labels/{name}.txt").write_text(EDIT)
    detect()
    save(
        decision("confirmed.jpg", (boxes[RED], RED, RED), confirmed=True),
        decision("judged.jpg", (boxes[RED], RED, YELLOW), (boxes[YELLOW], YELLOW, None)),
        decision("layered.jpg", (BOX, RED, None)),
    )
    detect()
    shutil.copytree("out", target, ignore=shutil.ignore_patterns("*.jpg", "corrections.json", "*-lock"))


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main(folder)
