"""The `yoloe-cache` command."""

import json
import os
import re
import shutil
from pathlib import Path

import cv2
import pytest
from click.testing import CliRunner

from tests.support.processes import run_program, run_python
from tests.support.seeded import PHOTOS, stock_yoloe
from yoloe_cache.bundled import PICTURE
from yoloe_cache.cli import main

SHAPES = ("--model", "shapes")


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.slow
def test_the_demo_finds_the_prompted_shapes_three_ways_for_a_new_user():
    Path("home").mkdir()
    done = run_program(
        "yoloe-cache", "demo", env={"HOME": str(Path("home").absolute()), "YOLO_OFFLINE": "true"}
    )
    assert done.returncode == 0, done.stderr
    finds = [line for line in done.stdout.splitlines() if "Found" in line]
    assert len(finds) == 3 and len(set(finds)) == 1
    assert all(finds[0].count(name) == 1 for name in ("red circle", "blue square", "green triangle"))
    assert "0 hits, 3 misses" in done.stdout and "3 hits, 0 misses" in done.stdout
    assert (cv2.imread("runs/demo/images/shapes.jpg") != cv2.imread(str(PICTURE))).mean() > 0.05


@pytest.mark.slow
def test_a_first_run_says_what_it_converts_and_a_later_one_does_none_of_it():
    arguments = "detect", PICTURE, *SHAPES, "--classes", "red circle", "--json"
    timing_imports = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    first, later = (run_program("yoloe-cache", *arguments, env=timing_imports) for _ in range(2))
    assert first.stdout == later.stdout and json.loads(first.stdout)["detections"]
    assert "Converting the model" in first.stderr
    assert "Converting" not in later.stderr
    first_imports, later_imports = (set(re.findall(r"\| +(\w+)\n", one.stderr)) for one in (first, later))
    assert "torch" in first_imports and "onnx" not in first_imports
    assert not later_imports & {"torch", "rich", "yaml", "filelock", "ssl"}
    # A read-only copy of the folder would lack whatever is still in SQLite's log.
    assert [file.name for file in Path("default-cache").rglob("index.sqlite3*")] == ["index.sqlite3"]


@pytest.mark.slow
def test_a_full_size_model_prints_stocks_detections_and_nothing_else(in_full_size, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLOE_CACHE_WEIGHTS", str(tmp_path / "weights"))  # With no converted encoder.
    done = run_program("yoloe-cache", "detect", PHOTOS[0], "--classes", "person, fire truck", "--json")
    assert done.returncode == 0, done.stderr
    model, encoder, summary = done.stderr.splitlines()
    assert model.startswith("Converting the model") and encoder.startswith("Converting the text encoder")
    assert "0 hits, 2 misses" in summary
    stock = stock_yoloe("yoloe-11s-seg.pt")
    stock.set_classes(["person", "fire truck"])
    expected = stock.predict(PHOTOS[0])[0].boxes
    line = json.loads(done.stdout)
    assert line["source"] == str(PHOTOS[0])
    assert len(line["detections"]) == len(expected) > 0
    for ours, (*box, confidence, index) in zip(line["detections"], expected.data.tolist(), strict=True):
        assert (ours["name"], ours["class"]) == (stock.names[index], index)
        assert ours["box"] == pytest.approx(box, abs=0.1)
        assert ours["confidence"] == pytest.approx(confidence, abs=1e-4)


def test_embed_inspect_and_detect():
    assert invoke("embed", *SHAPES, "--classes", "red circle,yellow circle,", "-o", "a.npz").exit_code == 0
    assert "1  yellow circle" in invoke("inspect", "a.npz").stdout
    assert json.loads(invoke("inspect", "a.npz", "--json").stdout)["shape"] == [1, 2, 512]
    printed = invoke("detect", PICTURE, *SHAPES, "--embeddings", "a.npz").stdout
    assert "1 red circle" in printed and "2 yellow circle" in printed
    assert "nothing found" in invoke("detect", PICTURE, *SHAPES, "--embeddings", "a.npz", "--conf", 1).stdout


def test_a_folders_hidden_files_and_subfolders_are_not_images():
    Path("photos/old.jpg").mkdir(parents=True)
    Path("photos/._a.jpg").write_text("junk")
    shutil.copy(PICTURE, "photos/a.jpg")
    assert invoke("detect", "photos", *SHAPES, "--classes", "red circle").stdout == (
        "photos/a.jpg: 1 red circle\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mpo", "a.jfif", "a"])
def test_an_image_whose_suffix_cant_be_written_is_saved_as_jpeg(name):
    shutil.copy(PICTURE, name)
    assert invoke("detect", name, *SHAPES, "--classes", "red circle", "--save-dir", "out").exit_code == 0
    assert cv2.imread("out/images/a.jpg").shape == cv2.imread(str(PICTURE)).shape


def test_help_has_whole_descriptions_and_groups():
    assert "...\n" not in invoke("--help").stdout.partition("Commands:")[2]
    sections = invoke("detect", "--help").stdout.split("\n\n")
    assert any(one.startswith("Outputs:") and "--resume" in one and "--conf" not in one for one in sections)


def test_light_commands_import_no_model_library(shapes):
    shapes.set_classes(["a"])
    shapes.save_prompt_embeddings("a.npz")
    code = """
        import sys
        from yoloe_cache.cli import main
        for command in ("--help", "detect --help", "inspect a.npz", "cache stats"):
            main(command.split(), standalone_mode=False)
        assert not {"torch", "ultralytics", "transformers"} & set(sys.modules)
    """
    assert "embeddings" in run_python(code)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("detect a.jpg --model shapes", "--classes"),
        ("detect a.jpg --classes a --embeddings junk.npz", "not both"),
        ("detect absent.jpg --classes a", "absent.jpg"),
        ("detect a.jpg --classes a,,b", "blank"),
        ("detect a.jpg --classes a,a", "Duplicate"),
        ("detect a.jpg --classes a --conf 25", "--conf"),
        ("detect a.jpg --embeddings junk.npz", "not an NPZ"),
        ("detect a.jpg --classes a", "YOLO_OFFLINE"),
        ("detect a.jpg --classes a --model junk.pt", "junk.pt"),
        ("detect a.jpg --classes a --model shapes --device 99", "device=99"),
        ("detect a.jpg --classes a --format csv", "--save-dir"),
        ("detect a.jpg --classes a --track", "needs a video"),
        ("detect *.png --classes a", "matches nothing"),
        ("detect a.jpg --classes a --model shapes --cache junk.pt", "must be a folder"),
        ("detect a.jpg --classes a --overlap 0.3", "--overlap needs --tile"),
        ("search a.jpg --index absent", "use --like"),
        ("embed --classes a --output a.txt", ".npz"),
        ("inspect junk.npz", "not an NPZ"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause):
    shutil.copy(PICTURE, "a.jpg")
    for name in ("junk.npz", "junk.pt"):
        Path(name).write_text("junk")
    result = invoke(*arguments.split())
    (message,) = [line for line in result.stderr.splitlines() if not re.match(".* is a toy|Converting", line)]
    assert (result.exit_code > 0, result.stdout) == (True, "")
    assert message.startswith("Error: ") and cause in message
    assert Path("a.jpg").read_bytes() == PICTURE.read_bytes()
