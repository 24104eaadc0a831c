"""Keeping an index true: second runs, moves, kills, damage and folders that aren't ours."""

import json
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from tests.support.seeded import write_encoder
from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_resuming import drawings
from yoloe_cache import Detector, PhotoIndex
from yoloe_cache.cli import main
from yoloe_cache.media.stills import outdated
from yoloe_cache.network.graph_backbone import GraphBackbone
from yoloe_cache.search import extraction, ranking, writing
from yoloe_cache.search import index as index_module
from yoloe_cache.search.folder import DamagedIndexWarning, IndexFolder
from yoloe_cache.search.writing import Update

QUERY = ["red circle"]


@pytest.fixture(autouse=True)
def short_vocabulary(monkeypatch):
    monkeypatch.setattr(index_module, "broad_names", lambda: ["red circle", "blue square"])


@pytest.fixture
def index():
    return PhotoIndex("index", "shapes")


@pytest.fixture
def frames_run(monkeypatch):
    seen, features = [], GraphBackbone.features
    monkeypatch.setattr(GraphBackbone, "features", lambda *given: seen.append(1) or features(*given))
    return seen


def run(*arguments, status=0, **options):
    done = CliRunner().invoke(main, [*arguments, "--index=index"], catch_exceptions=False, **options)
    assert done.exit_code == status, done.stderr
    return done


def found_in(index):
    matches = index.search(QUERY, None)
    return sorted((os.path.relpath(one.path), one.frame, one.detections.boxes.tolist()) for one in matches)


def paths_in(index):
    return [path for path, _, _ in found_in(index)]


def afresh(*sources, **settings):
    fresh = PhotoIndex("fresh", "shapes")
    fresh.update(sources, **settings)
    return found_in(fresh)


def files(suffix):
    return sorted(Path("index").glob(f"*/[!.]*.{suffix}"))


@pytest.mark.slow
def test_only_new_content_runs_the_network_and_the_result_equals_a_fresh_index(index, frames_run):
    drawings(*(f"in/{name}.jpg" for name in ("changed", "gone", "left", "moved", "right", "same", "touched")))
    index.update("in")
    drawings("in/new.jpg", "spare.jpg")
    Path("spare.jpg").replace("in/changed.jpg")
    Path("in/gone.jpg").unlink()
    Path("in/touched.jpg").touch()
    shutil.copy("in/same.jpg", "in/copy.jpg")
    for old, new in [("moved", "renamed"), ("left", "x"), ("right", "left"), ("x", "right")]:
        Path(f"in/{old}.jpg").rename(f"in/{new}.jpg")
    frames_run.clear()
    assert index.update("in") == Update(indexed=2, unchanged=2, moved=4, removed=1)
    assert index.update("in") == Update(unchanged=8)
    assert len(frames_run) == 2
    assert found_in(index) == afresh("in")
    assert len(files("objects")) == 1


def test_an_output_folder_inside_the_archive_is_indexed_only_if_named(index):
    drawings("in/a.jpg")
    index.update("in")
    run("search", *QUERY, "--save-dir=in/out")
    with pytest.warns(UserWarning, match="Passed over .*out: it is an output folder"):
        assert index.update("in") == Update(unchanged=1)
    assert index.update(["in", "in/out"]) == Update(indexed=1, unchanged=1)


def test_copies_do_not_enlarge_a_sample(index):
    drawings("in/a.jpg")
    index.update("in")
    shutil.copy("in/a.jpg", "in/b.jpg")
    index.update("in")
    assert index.recall(QUERY, 1).sampled == 1


def test_a_moved_archive_is_followed_and_an_unplugged_one_is_kept(index):
    drawings("in/a.jpg", "in/b.jpg", "drive/c.jpg")
    index.update(["in", "drive"])
    Path("in").rename("out")
    Path("drive").rename("unplugged")
    assert index.update("out") == Update(moved=2)
    with pytest.warns(UserWarning, match=r"Left out .*c\.jpg: changed, moved or deleted"):
        assert paths_in(index) == ["out/a.jpg", "out/b.jpg"]
    Path("unplugged").rename("drive")
    assert paths_in(index) == ["drive/c.jpg", "out/a.jpg", "out/b.jpg"]


@pytest.mark.slow
def test_the_model_settings_and_classes_are_remembered_and_new_ones_redo_what_they_change():
    drawings("in/a.jpg")
    write_video("in/v.avi", 4)
    run("index", "in", "--model=shapes", "--stride=2", "--objects=5", "--classes=green triangle")
    assert "Indexed: 0 " in run("index", "in").stderr
    assert "Indexed: 0 " in run("index", "in", "--classes=green triangle", "--runtime=torch").stderr
    assert [frame for _, frame, _ in found_in(PhotoIndex("index"))] == [None, 0, 2]
    assert "Indexed: 1 " in run("index", "in", "--stride=1").stderr
    assert "Indexed: 2 " in run("index", "in", "--classes=purple square").stderr
    assert [frame for _, frame, _ in found_in(PhotoIndex("index"))] == [None, 0, 1, 2, 3]


def test_an_index_from_when_64_was_the_default_keeps_its_photos_until_more_are_asked_for(index):
    def stored():
        (segment,) = index.folder.segments(index.folder.manifest())
        table = segment.table()
        return [(entry.settings, len(table.frame(entry.first)[1].boxes)) for entry in segment.entries()]

    drawings("in/a.jpg")
    index.update("in", objects=64)
    drawings("in/b.jpg")
    assert index.update("in") == Update(indexed=1, unchanged=1)
    assert stored() == [({}, 64)] * 2  # As earlier releases wrote it.
    assert index.update("in", objects=80) == Update(indexed=2)
    shutil.rmtree("index")
    index.update("in")
    assert stored() == [({"objects": 80}, 80)] * 2


def test_the_image_cache_spares_the_network_and_changes_nothing(frames_run):
    drawings("a.jpg")
    settings = {"imgsz": 160, "tile": 200}
    expected, index = afresh("a.jpg", **settings), PhotoIndex("index", "shapes", cache_images=True)
    index.update("a.jpg", objects=5, **settings)
    frames_run.clear()
    assert index.update("a.jpg", objects=80) == Update(indexed=1)
    assert not frames_run and found_in(index) == expected != []


def test_settings_of_other_types_are_no_change(index):
    drawings("a.jpg")
    for expected in (Update(indexed=1), Update(unchanged=1)):
        assert index.update("a.jpg", imgsz=(160, 192), objects=np.int64(5)) == expected


def test_what_was_refused_is_not_remembered(index):
    drawings("a.jpg")
    index.update("a.jpg")
    with pytest.raises(ValueError, match="imgsz"):
        index.update("a.jpg", imgsz=0)
    write_encoder(Path("other.ts"), output=64)
    assert "this model needs" in run("index", "a.jpg", "--encoder=other.ts", status=1).stderr
    assert paths_in(PhotoIndex("index")) == ["a.jpg"]


def test_unreadable_files_are_named_and_lose_their_former_objects(index):
    drawings("a.jpg", "b.jpg")
    run("index", "-", "--model=shapes", input="a.jpg\nb.jpg\n")
    Path("b.jpg").write_text("damaged")
    errors = run("index", "-", input="a.jpg\nb.jpg\nc.jpg", status=1).stderr
    assert "Skipped b.jpg: it is damaged" in errors and "Skipped c.jpg: it does not exist" in errors
    assert paths_in(index) == ["a.jpg"]


def test_ctrl_c_keeps_what_was_done_and_an_unfinished_video_is_redone(index):
    drawings("in/a.jpg", "in/b.jpg")
    write_video("in/v.avi", 4)

    def interrupt(done, total):
        assert total == 6
        if done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        index.update("in", progress=interrupt)
    assert len(found_in(index)) == 4
    assert index.update("in") == Update(indexed=1, unchanged=2)
    assert found_in(index) == afresh("in")


@pytest.mark.slow
def test_a_kill_at_any_write_leaves_an_index_that_answers_and_that_the_next_run_finishes(index, monkeypatch):
    drawings("in/a.jpg", "in/gone.jpg")
    index.update("in", imgsz=160)
    shutil.copytree("index", "before")
    Path("in/gone.jpg").unlink()
    write_video("in/v.avi", 2)
    expected = afresh("in", imgsz=160)
    monkeypatch.setattr(writing, "COMMIT_SECONDS", 0)

    def dying(function):
        def step(path, *arguments, **options):
            if "index" in path.parts[-3:] and next(steps) >= last:
                raise SystemExit
            return function(path, *arguments, **options)

        return step

    for last in count():  # noqa: B007
        shutil.rmtree("index")
        shutil.copytree("before", "index")
        steps, finished = count(), None
        with monkeypatch.context() as patch, suppress(SystemExit):
            patch.setattr(Path, "replace", dying(Path.replace))
            patch.setattr(Path, "unlink", dying(Path.unlink))
            finished = index.update("in")
        survivors = [json.loads(line) for line in run("search", *QUERY, "--json").stdout.splitlines()]
        assert 1 <= len(survivors) == len({(one["source"], one.get("frame")) for one in survivors})
        index.update("in")
        assert found_in(index) == expected
        assert len(files("objects")) == len(files("files")) == 1
        if finished:
            break
    assert last > 10


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["objects", "files"])
@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "delete", "swap"])
def test_a_damaged_segment_costs_only_its_own_photos(index, monkeypatch, suffix, harm):
    monkeypatch.setattr(writing, "SEGMENT_OBJECTS", 1)
    drawings("in/a.jpg", "in/b.jpg")
    index.update("in", imgsz=160)
    file, other = files(suffix)
    data = file.read_bytes()
    spoilt = {
        "flip": data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
        "cut": data[:50],
        "swap": other.read_bytes(),
    }
    file.unlink() if harm == "delete" else file.write_bytes(spoilt.get(harm, b""))
    done = run("search", *QUERY, status=1)
    assert file.name in done.stderr and "b.jpg" in done.stdout and "a.jpg" not in done.stdout
    with pytest.warns(DamagedIndexWarning, match=file.name):
        assert index.update("in") == Update(indexed=1, unchanged=1)
    assert paths_in(index) == ["in/a.jpg", "in/b.jpg"]


@pytest.mark.parametrize("text", [None, "", '{"format": "yoloe-cache index", "version": 1}'])
def test_a_damaged_manifest_costs_no_photo(index, text):
    drawings("a.jpg")
    index.update("a.jpg")
    Path("index/index.json").unlink() if text is None else Path("index/index.json").write_text(text)
    assert "index.json is missing or damaged" in run("search", *QUERY, status=1).stderr
    assert index.update("a.jpg") == Update(unchanged=1)
    assert paths_in(PhotoIndex("index")) == ["a.jpg"]


def test_other_weights_are_refused_even_without_the_manifest(index):
    drawings("a.jpg")
    index.update("a.jpg")
    other = f"--model={Path(__file__).parents[2] / 'formats/export-1/exported'}"
    assert "other weights" in run("search", *QUERY, other, status=1).stderr
    assert "other weights" in run("index", "a.jpg", other, status=1).stderr
    Path("index/index.json").unlink()
    assert "other weights" in run("index", "a.jpg", other, status=1).stderr


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("notes.txt", "mine", "not an index"),
        ("index.json", '{"version": 1}', "not an index"),
        ("index.json", '{"format": "yoloe-cache index", "version": 3}', "newer"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(name, text, cause):
    drawings("a.jpg")
    assert "There is no index" in run("search", *QUERY, status=1).stderr
    Path("index").mkdir()
    Path("index", name).write_text(text)
    assert cause in run("index", "a.jpg", "--model=shapes", status=1).stderr
    assert {file.name: file.read_text() for file in Path("index").iterdir()} == {name: text}


def test_there_is_one_writer_and_a_search_survives_its_merge(index, monkeypatch):
    drawings("in/a.jpg")
    index.update("in")
    with IndexFolder(Path("index")).locked():
        assert "Another run" in run("index", "in", status=1).stderr
        assert paths_in(index) == ["in/a.jpg"]
    resolved = ranking.Ranking._resolved

    def after_a_merge(*arguments):
        drawings("in/b.jpg")
        index.update("in")
        return resolved(*arguments)

    monkeypatch.setattr(ranking.Ranking, "_resolved", after_a_merge)
    assert paths_in(index) == ["in/a.jpg", "in/b.jpg"]


@pytest.mark.slow
def test_without_ultralytics_list_the_classes_are_needed(index, monkeypatch):
    monkeypatch.setattr(index_module, "broad_names", list)
    drawings("a.jpg")
    assert "--classes" in run("index", "a.jpg", "--model=shapes", status=1).stderr
    index.update("a.jpg", ["yellow circle", "red square"])
    assert paths_in(index) == ["a.jpg"]


def test_what_is_excluded_stops_matching(index):
    drawings("in/a.jpg", "in/drafts/b.jpg", "in/c.jpg", "other/c.jpg")
    index.update(["in", "other"])
    assert index.update("in", exclude=["drafts", "c.*"]) == Update(unchanged=1, removed=2)
    assert paths_in(index) == ["in/a.jpg", "other/c.jpg"]


def test_an_empty_index_says_so(index):
    Path("a.jpg").write_text("no photo")
    index.update("a.jpg")
    said = run("search", *QUERY).stderr
    assert "is empty" in said and "Nothing matches" not in said
    drawings("a.jpg")
    index.update("a.jpg")
    said = run("search", *QUERY, "--conf=1").stderr
    assert "is empty" not in said and "Nothing matches" in said


@pytest.mark.slow
def test_only_files_that_an_earlier_release_may_have_misread_are_done_again(index, monkeypatch):
    drawings("in/a.jpg", "in/b.png", "in/c.tif", "in/d.tif")
    Image.open("in/a.jpg").convert("RGBA").save("in/clear.jpg", "PNG")
    write_video("in/v.avi", 2)
    with monkeypatch.context() as patch:
        patch.setattr(extraction, "PIXELS_VERSION", 2)
        index.update("in")
    with pytest.warns(UserWarning, match=r"earlier release.*c\.tif and 3 more"):
        assert len(paths_in(index)) == 7
    Path("in/c.tif").rename("in/moved.tif")
    read = Detector.read

    def refusing(detector, path):
        if path.endswith("d.tif") and not path.endswith("moved.tif"):
            raise ValueError("refused")
        return read(detector, path)

    monkeypatch.setattr(Detector, "read", refusing)
    assert index.update("in") == Update(indexed=3, unchanged=2, skipped={"in/d.tif": "refused"})
    Path("in/d.tif").rename("d.tif")
    monkeypatch.setattr(outdated, "header_of", None)
    assert paths_in(index) == ["in/a.jpg", "in/b.png", "in/clear.jpg", "in/moved.tif", "in/v.avi", "in/v.avi"]
    assert index.update("in") == Update(unchanged=5)


@pytest.mark.slow
@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.parametrize("suffix", ["jpg", "avi"])
def test_a_file_that_is_replaced_while_it_is_read_shares_no_objects(index, monkeypatch, suffix, is_before):
    Path("in").mkdir()
    first, second, read_frames = f"in/a.{suffix}", f"b.{suffix}", extraction.read_frames
    drawings(first, second) if suffix == "jpg" else (write_video(first, 2), write_video(second, 3))

    def replacing(*given):
        frames = [] if is_before else list(read_frames(*given))
        Path(first).rename(f"kept.{suffix}")
        Path(second).rename(first)
        return frames or read_frames(*given)

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "read_frames", replacing)
        index.update("in")
    Path(f"kept.{suffix}").rename(f"in/kept.{suffix}")
    index.update("in")
    assert found_in(index) == afresh("in")


def test_a_merge_works_where_an_open_file_cannot_be_deleted(index, monkeypatch):
    being_read, unlink = set(), Path.unlink

    def unlink_as_windows_does(file, **options):
        if file.name in being_read:
            raise PermissionError(file)
        unlink(file, **options)

    monkeypatch.setattr(Path, "unlink", unlink_as_windows_does)
    drawings("a.jpg", "b.jpg", "c.jpg")
    index.update("a.jpg")
    index.update("b.jpg")
    (only,) = files("objects")
    being_read.add(only.name)
    index.update("c.jpg")
    assert paths_in(index) == ["a.jpg", "b.jpg", "c.jpg"] and len(files("objects")) == 2
    being_read.clear()
    index.update("c.jpg")
    assert len(files("objects")) == 1


def test_sources_need_no_common_root(index, monkeypatch):
    def on_two_drives(paths):
        raise ValueError("Paths don't have the same drive")

    drawings("c/a.jpg", "d/a.jpg")
    index.update("c")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "commonpath", on_two_drives)
        index.update("d")
    assert paths_in(index) == ["c/a.jpg", "d/a.jpg"]
