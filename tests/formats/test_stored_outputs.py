"""Output folders that a release wrote keep every correction."""

import json
import shutil
from pathlib import Path

import pytest

from tests.formats import write_outputs_fixture as fixture
from tests.support.processes import ROOT
from yoloe_cache import LazyDetector, label
from yoloe_cache.labelling.project import judged_frames

NAMES = [fixture.RED, fixture.YELLOW]


@pytest.fixture(params=["outputs-2-corrected", "outputs-3"])
def stored(request):
    fixture.write_photos()
    shutil.copytree(ROOT / "tests/formats" / request.param, "out", copy_function=shutil.copy)
    return ROOT / "tests/formats" / request.param


def run(*formats):
    return label(LazyDetector("shapes"), "in", NAMES, save_dir="out", formats=formats, resume=True)


def test_every_format_is_written_again_as_it_was_with_no_model(stored):
    Path("out/detections.csv").unlink(), Path("out/coco.json").unlink()
    Path("out/yolo/labels/edited.txt").unlink(), Path("out/yolo/labels/judged.txt").unlink()
    report = run("csv", "coco")
    assert (report.frames, report.corrected, report.reviewed, report.skipped) == (0, 4, 3, {})
    for file in [*stored.glob("yolo/labels/*"), stored / "detections.csv", stored / "coco.json"]:
        assert Path("out", file.relative_to(stored)).read_bytes() == file.read_bytes()


def test_decisions_can_still_be_undone_down_to_a_label_files_edit(stored):
    run("csv")
    fixture.save(
        *(fixture.decision(f"{name}.jpg") | {"time": 2} for name in ("confirmed", "judged", "layered"))
    )
    assert run("csv").corrected == 2
    assert Path("out/yolo/labels/layered.txt").read_text() == fixture.EDIT
    assert (
        Path("out/yolo/labels/judged.txt").read_text() == (stored / "yolo/labels/untouched.txt").read_text()
    )


def test_edits_that_no_run_has_read_are_taken_in(stored):
    coco = json.loads(Path("out/coco.json").read_text())
    coco["annotations"].pop()
    Path("out/coco.json").write_text(json.dumps(coco))
    Path("out/yolo/labels/edited.txt").write_text("")
    run("csv")
    counts = {record.source.name: len(record.detections) for record in judged_frames("out")}
    assert counts == {
        "confirmed.jpg": 1,
        "edited.jpg": 0,
        "judged.jpg": 1,
        "layered.jpg": 1,
        "untouched.jpg": 2,
    }
