"""`label`, which is `detect` from Python."""

import io
import os
from collections import Counter
from pathlib import Path

import cv2
import pytest

from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_labelling import detect, pictures
from tests.yoloe_cache.labelling.test_resuming import contents
from yoloe_cache import Detector, LazyDetector, label, load_prompt_embeddings
from yoloe_cache.bundled import PICTURE
from yoloe_cache.labelling.formats import FORMATS

NAMES = ["red circle", "yellow circle"]


@pytest.fixture
def detector():
    pictures("in/a.jpg", "in/day/b.jpg")
    return Detector("shapes")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        (
            "--split=0.5 --exclude=day --iou=1 --max-det=9",
            {"max_det": 9, "iou": 1, "split": 0.5, "exclude": "day"},
        ),
        ("--track --stride=2 --end=9", {"track": True, "stride": 2, "start": 0, "end": 9}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*split")
@pytest.mark.slow
def test_it_writes_the_commands_files_and_resumes_its_job(detector, flags, options):
    write_video("in/v.avi", 3)
    lines, _ = detect("in", "--save-dir=shell", *flags.split(), *(f"--format={name}" for name in FORMATS))
    seen, options = [], options | {"formats": FORMATS}
    report = label(detector, Path("in"), NAMES, save_dir="python", on_frame=seen.append, **options)
    assert contents("python") == contents("shell")
    assert report.frames == len(lines) > 2
    assert [[one.box for one in record.detections] for record in seen] == [
        [one["box"] for one in line["detections"]] for line in lines
    ]
    assert label(detector, "in", NAMES, save_dir="shell", resume=True, **options).frames == 0


def test_the_report_and_the_callbacks_name_what_was_skipped(detector):
    Path("in/c.png").write_text("damaged")
    skipped, steps = {}, []
    report = label(
        detector, "in", NAMES, on_skip=skipped.__setitem__, progress=lambda *step: steps.append(step)
    )
    assert (report.frames, list(report.skipped), report.skipped) == (2, ["in/c.png"], skipped)
    assert steps == [(1, 3), (2, 3), (3, 3)]
    assert label(detector, "in", NAMES).class_lookups[:2] == (2, 0)


def test_a_finished_job_loads_no_model(detector, monkeypatch):
    label(detector, "in", NAMES, save_dir="out")
    os.utime("in/a.jpg", (1, 1))  # So its stored digest is compared.
    monkeypatch.delattr(LazyDetector, "open")
    report = label(LazyDetector("shapes"), "in", NAMES, save_dir="out", resume=True)
    assert (report.frames, report.already_done, report.class_lookups) == (0, 2, None)


def test_a_photo_is_read_once(detector, monkeypatch):
    opened, real = Counter(), io.open
    monkeypatch.setattr(io, "open", lambda file, *a, **k: opened.update([str(file)]) or real(file, *a, **k))
    label(detector, "in", NAMES, save_dir="out", formats=FORMATS)
    assert sum(count for file, count in opened.items() if file.endswith("in/a.jpg")) == 1


@pytest.mark.slow
def test_every_kind_of_classes_is_resumed_until_it_changes(detector):
    Path("names.txt").write_text("red circle")
    saved, example = detector.save_prompt_embeddings("a.npz", NAMES), cv2.imread(str(PICTURE))
    kinds = [
        "names.txt",
        {"red circle": "blue square"},
        {"red circle": {"image": example, "boxes": [10, 10, 90, 90]}},
        {"red circle": {"image": example[::-1], "boxes": [10, 10, 90, 90]}},
        load_prompt_embeddings(saved),
        detector.vocabulary([*NAMES, "blue square"]),
    ]
    for classes in kinds:
        reports = [label(detector, "in", classes, save_dir="out", resume=True) for _ in range(2)]
        assert [report.frames for report in reports] == [2, 0]


@pytest.mark.parametrize(
    ("classes", "options", "cause"),
    [
        (NAMES, {"save_dir": None, "resume": True}, "`resume` needs `save_dir`"),
        (NAMES, {"formats": ["yolov8"]}, "no format 'yolov8'"),
        (NAMES, {"stride": 0}, "stride"),
        (NAMES, {"conf": 25}, "conf is a number"),
        (NAMES, {"confidence": 0.5}, "no argument 'confidence'"),
        (NAMES, {"track": True}, "needs a video"),
        ("red circle", {}, "given as a list"),
    ],
)
def test_a_mistake_is_named_before_a_model_loads(classes, options, cause):
    pictures("a.jpg")
    with pytest.raises((ValueError, TypeError, OSError), match=cause):
        label(LazyDetector("absent.pt"), "a.jpg", classes, **{"save_dir": "out"} | options)
    assert not Path("out").exists()
