"""Jobs that last: second runs, kills, edits, growing trees and lists of sources."""

import errno
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from tests.support.processes import ROOT, run_python
from tests.support.seeded import write_encoder
from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_labelling import detect, files_in, labels_in
from yoloe_cache.bundled import PICTURE
from yoloe_cache.cli import main
from yoloe_cache.detection import tiling
from yoloe_cache.labelling.journal import Journal
from yoloe_cache.media.own_files import JOURNAL
from yoloe_cache.media.sources import search

pytestmark = pytest.mark.usefixtures("converting_once")
JOB = "--save-dir=out", "--format=yolo", "--format=csv", "--imgsz=320"
EDIT = "0 0.5 0.5 0.1 0.1\n"


def drawings(*names):
    """Each name gets a picture of its own."""
    picture = cv2.resize(cv2.imread(str(PICTURE)), (320, 240), interpolation=cv2.INTER_AREA)
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        down, right = divmod(zlib.crc32(os.fsencode(name)) % 400, 20)
        Path(name).write_bytes(cv2.imencode(Path(name).suffix, np.roll(picture, (down, right), (0, 1)))[1])


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in files_in(folder) if name != JOURNAL}


def sources_of(result):
    return list(dict.fromkeys(line["source"] for line in result[0]))


def resume(*arguments, **options):
    return sources_of(detect(*JOB, *arguments, "--resume", **options))


def covered():
    return sorted({line.split(",")[0] for line in Path("out/detections.csv").read_text().splitlines()[1:]})


@pytest.mark.slow
def test_only_what_is_new_or_changed_is_done_and_the_files_equal_a_plain_runs():
    job = "in", "--format=coco", "--format=html", "--format=cvat"
    drawings(*(f"in/{name}.jpg" for name in ("changed", "gone", "holed", "same", "touched")), "spare.jpg")
    write_video("in/video.avi", 2)
    detect(*JOB, *job)
    assert resume(*job) == []
    drawings("in/a/new.jpg")
    shutil.copy("spare.jpg", "in/changed.jpg")
    Path("in/touched.jpg").touch()
    for name in ("in/gone.jpg", "out/yolo/labels/holed.txt"):
        Path(name).unlink()
    assert resume(*job) == ["in/a/new.jpg", "in/changed.jpg", "in/holed.jpg"]
    Path("out/coco.json").unlink()
    Path("out/index.html").unlink()
    assert resume(*job) == []
    detect(*JOB, *job, "--save-dir=plain")
    assert contents("out") == contents("plain")


@pytest.mark.slow
def test_other_settings_are_a_change_and_fewer_formats_are_not():
    drawings("a.jpg")
    options = ["a.jpg", "--classes-file=labels.yaml"]
    Path("labels.yaml").write_text("it: red circle")
    assert resume(*options, classes=None)
    Path("labels.yaml").write_text("it: yellow circle")
    assert resume(*options, classes=None)
    for option in ("--conf=0.4", "--class-conf=it=0.3", "--max-det=9", "--format=voc", "--format=coco"):
        options.append(option)
        assert resume(*options, classes=None) and not resume(*options, classes=None)
    assert not resume(*options[:-2], classes=None)


def test_a_model_is_known_by_its_content(tmp_path):
    drawings("a.jpg")
    main(["export", "--model=shapes", "--output=first", "--with-encoder"], standalone_mode=False)
    shutil.copytree("first", "renamed")
    command = ["detect", "a.jpg", *JOB, "--resume", "--classes=red circle", "--model"]
    printed = [CliRunner().invoke(main, [*command, name]).stdout for name in ("shapes", "first", "renamed")]
    assert [bool(text) for text in printed] == [True, True, False]


def test_a_copied_tree_is_no_change():
    drawings("in/a.jpg", "in/b.jpg", "in/c.jpg")
    resume("in")
    shutil.copytree("in", "copy")
    drawings("copy/c.jpg")
    assert resume("copy") == ["copy/c.jpg"]
    Path("copy").rename("moved")
    assert resume("moved") == [] and covered() == ["a.jpg", "b.jpg", "c.jpg"]
    drawings("other/a.jpg")
    assert "--root" in detect("other", *JOB, "--resume", status=1)[1]


def test_a_finished_job_loads_no_runtime():
    drawings("a.jpg")
    resume("a.jpg")
    code = """
        import sys
        from yoloe_cache.cli import main
        main(sys.argv[1:], standalone_mode=False)
        assert not {"torch", "onnxruntime", "ray"} & set(sys.modules)
    """
    job = "detect", "a.jpg", *JOB, "--resume", "--model=shapes", "--classes=red circle,yellow circle"
    assert run_python(code, *job) == ""


@pytest.mark.slow
@pytest.mark.parametrize("file", ["01.avi/000001.txt", "02.jpg"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_killed_job_carries_on(file, moment):
    drawings(*(f"in/{number:02}.jpg" for number in range(4)))
    write_video("in/01.avi", 3)
    detect("in", *JOB, "--save-dir=plain")
    # It kills itself as it puts the file in place. A signal from here could arrive when the job is done.
    code = """if True:
        import os, pathlib, signal, sys
        from yoloe_cache.cli import main
        def replace(draft, target):
            is_last = str(target).endswith(sys.argv[1])
            if not is_last or sys.argv[2] == "after":
                os.replace(draft, target)
            if is_last:
                os.kill(os.getpid(), signal.SIGKILL)
        pathlib.Path.replace = replace
        main(sys.argv[3:])
    """
    job = "detect", "in", *JOB, "--model=shapes", "--classes=red circle,yellow circle"
    assert subprocess.run([sys.executable, "-c", code, file, moment, *job], check=False).returncode == -9
    done = resume("in")
    assert "in/00.jpg" not in done and "in/03.jpg" in done
    assert contents("out") == contents("plain")


@pytest.mark.slow
def test_edits_survive_new_settings_a_split_and_a_wider_root():
    drawings("in/day/a.jpg", "in/day/b.jpg")
    detect("in/day", *JOB)
    Path("out/yolo/labels/a.txt").write_text(EDIT)
    for arguments in (["in/day"], ["in/day", "--conf=0.5"], ["in/day", "--split=0.5"], ["in", "--root=."]):
        assert "Corrected by hand: 1." in detect(*arguments, *JOB, "--resume")[1]
        labels = {file.name: file.read_text() for file in Path("out/yolo/labels").rglob("*.txt")}
        assert labels["a.txt"] == EDIT != labels["b.txt"] and len(labels_in("out/yolo/labels")) == 2
    assert "edited by hand" in detect("in", *JOB, "--resume", classes="blue square", status=1)[1]
    assert resume("in", classes="red circle,yellow circle,blue square")
    rows = Path("out/yolo/labels/in/day/a.txt").read_text().splitlines()
    assert rows[0] == "0 0.500000 0.500000 0.100000 0.100000" and [row[0] for row in rows] == ["0", "2"]
    detect("in", "--root=.", *JOB, "--overwrite-edits")
    assert Path("out/yolo/labels/in/day/a.txt").read_text() != EDIT


def test_names_stay_as_folders_and_namesakes_are_added():
    drawings("in/one/a.jpg", "in/two/a.jpg")
    resume("in/one", "--root=in")
    drawings("in/one/a.png")
    assert resume("in/one") == ["in/one/a.png"]
    detect("in/two", "--root=in", *JOB)
    assert labels_in("out/yolo/labels") == ["one/a.txt", "one/a_png.txt", "two/a.txt"]
    assert covered() == ["one/a.jpg", "one/a.png", "two/a.jpg"]
    assert "not under --root" in detect("in/two", "--root=in/one", *JOB, status=1)[1]


@pytest.mark.filterwarnings("always")
def test_class_numberings_are_never_mixed():
    drawings("a.jpg", "b.jpg")
    detect("a.jpg", *JOB)
    Path("out/yolo/data.yaml").unlink()  # As after a kill.
    assert "other classes" in detect("b.jpg", *JOB, classes="blue square", status=1)[1]
    assert "leaves out 1 " in detect("b.jpg", "--save-dir=out", "--format=csv", classes="blue square")[1]
    assert covered() == ["b.jpg"]


def test_one_run_at_a_time_and_a_newer_journal_is_left_alone():
    drawings("a.jpg")
    detect("a.jpg", *JOB)
    with Journal(Path("out")):
        assert "Another run is writing to out" in detect("a.jpg", *JOB, status=1)[1]
    with closing(sqlite3.connect(f"out/{JOURNAL}")) as journal:
        journal.execute("PRAGMA user_version = 4")
    before = Path("out", JOURNAL).read_bytes()
    assert "newer" in detect("a.jpg", *JOB, status=1)[1] and Path("out", JOURNAL).read_bytes() == before


@pytest.mark.filterwarnings("always")
def test_an_unreadable_folder_is_reported_and_keeps_its_outputs(monkeypatch):
    drawings("in/a.jpg", "in/shut/b.jpg")
    resume("in")
    listdir = os.listdir

    def refusing(folder):  # Permissions wouldn't stop root.
        if Path(folder).name == "shut":
            raise PermissionError(errno.EACCES, "Permission denied")
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", refusing)
    Path("in/c.cr2").touch()
    errors = detect("in", *JOB, status=1)[1]
    assert "Skipped in/shut: Permission denied" in errors and "Passed over in/c.cr2" in errors
    assert labels_in("out/yolo/labels") == ["a.txt", "shut/b.txt"] and covered() == ["a.jpg", "shut/b.jpg"]
    assert list(search(["in/**/*.jpg"]).unreadable) == ["in/shut"]


@pytest.mark.parametrize(
    "text",
    [
        "set/a [1].jpg\nset/sub/é.jpg",
        '\ufeff"set\\a [1].jpg" \r\n\r\n# later\r\n  set\\sub\\é.jpg\r\n',
        "./a [1].jpg\0./sub\0",
    ],
)
def test_lists_as_people_save_them(text):
    drawings("set/a [1].jpg", "set/sub/é.jpg", "set/unlisted.jpg")
    Path("set/train.txt").write_bytes(text.encode())
    found = search(["set/train.txt"])
    assert [source.name for source in found.sources()] == ["a [1].jpg", "sub/é.jpg"] and not found.unreadable


def test_a_list_on_standard_input_names_what_is_missing():
    drawings("a.jpg")
    command = ["detect", "-", "--model=shapes", "--classes=red circle"]
    done = CliRunner().invoke(main, command, input="a.jpg\nb.jpg\n")
    assert done.exit_code == 1 and done.stdout.startswith("a.jpg: ")
    assert "Skipped b.jpg: it does not exist (standard input, line 2)" in done.stderr
    assert "UTF-16" in CliRunner().invoke(main, command, input="a.jpg".encode("utf-16")).stderr


@pytest.mark.parametrize("with_sources", [False, True])
def test_a_folder_from_before_the_journal_is_taken_over_with_its_edits(with_sources):
    shutil.copytree(ROOT / "tests/formats/outputs-0", ".", dirs_exist_ok=True)
    record = Path("out/.yoloe-cache-outputs")
    if with_sources:
        names = map(json.loads, record.read_text().splitlines())
        photos = {stem: str(Path(f"photos/{stem}.jpg").absolute()) for stem in "ab"}
        record.write_text("".join(json.dumps([n, photos.get(Path(n).stem)]) + "\n" for n in names) + '["cut')
    Path("out/yolo/labels/a.txt").write_text(EDIT)
    before = record.read_bytes()
    assert "other classes" in detect("photos", *JOB, "--resume", classes="blue square", status=1)[1]
    assert len(resume("photos")) == 2 and not resume("photos") and covered() == ["a.jpg", "b.jpg"]
    assert Path("out/yolo/labels/a.txt").read_text() == EDIT and record.read_bytes() == before


def test_a_stored_journal_is_resumed():
    shutil.copytree(ROOT / "tests/formats/outputs-0/photos", "photos")
    shutil.copytree(ROOT / "tests/formats/outputs-1", "out")
    table = Path("out/detections.csv").read_text()
    Path("out/detections.csv").unlink()
    assert resume("photos") == [] and Path("out/detections.csv").read_text() == table


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--runtime=torch", "--track"])
def test_a_replaced_default_encoder_is_a_change(checkpoint, option):
    write_video("v.avi", 1)
    command = ["detect", "v.avi", *JOB, "--resume", "--classes=cat", option, f"--model={checkpoint}"]

    def does_work():
        done = CliRunner().invoke(main, command, catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return bool(done.stdout)

    for seed in (1, 2):
        write_encoder(checkpoint.with_name("mobileclip_blt.ts"), "apple", seed)
        assert does_work() and not does_work()


@pytest.mark.slow
def test_placeholders_keep_their_names_and_renumbering_is_still_refused():
    drawings("a.jpg", "b.jpg")

    def label(source, *names, status=0):
        Path("names.txt").write_text("\n".join(names))
        _, errors = detect(source, *JOB, "--resume", "--classes-file=names.txt", classes=None, status=status)
        return (
            errors
            if status
            else list(yaml.safe_load(Path("out/yolo/data.yaml").read_text())["names"].values())
        )

    for source, *names in (
        ("a.jpg", "_background_", "red circle", "N/A"),
        ("a.jpg", "__background__", "red circle"),
        ("b.jpg", "_background_", "red circle", "N/A", "blue square"),
    ):
        assert label(source, *names) == names
    assert "other classes" in label("b.jpg", "red circle", "_background_", status=1)


def test_an_image_with_too_many_tiles_is_skipped(monkeypatch):
    monkeypatch.setattr(tiling, "MAX_TILES", 1)
    shutil.copy(PICTURE, "large.jpg")
    drawings("small.jpg")
    (large, small), _ = detect("large.jpg", "small.jpg", "--tile=320", status=1)
    assert "640 x 480 pixels would be 6 tiles" in large["error"] and small["detections"]


def test_sources_are_listed_in_the_order_given():
    drawings("b.jpg", "a.jpg")
    resume("b.jpg", "a.jpg", "--format=coco")
    images = json.loads(Path("out/coco.json").read_text())["images"]
    assert [image["file_name"] for image in images] == ["b.jpg", "a.jpg"]


def test_only_sources_whose_pixels_are_now_read_otherwise_are_done_again():
    drawings("in/a.jpg", "in/b.tif")
    resume("in")
    assert resume("in") == []
    with closing(sqlite3.connect(Path("out", JOURNAL))) as db, db:
        db.execute("UPDATE sources SET facts = json_set(facts, '$.pixels_version', 2)")  # As in version 1.
    assert resume("in") == ["in/b.tif"]
    assert resume("in") == []
