"""A search finds what `detect` finds."""

import csv
import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support.processes import run_python
from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_labelling import detect
from tests.yoloe_cache.labelling.test_resuming import drawings
from tests.yoloe_cache.search.test_indexing import run
from training.shapes import HELD_OUT, NAMES, draw_scene, write_dataset
from yoloe_cache import Detector, PhotoIndex, bundled
from yoloe_cache.search.objects import broad_names

QUERIES = ("red circle", "blue square", "green triangle", *HELD_OUT)


@pytest.fixture
def scenes(built_once):
    """100 scenes, indexed with LVIS's names alone. The index is copied here."""

    def build(folder):
        write_dataset(folder, 100, seed=14, names=NAMES + HELD_OUT)
        PhotoIndex(folder / "index", "shapes").update(folder / "images")

    folder = built_once("indexed-scenes", build)
    shutil.copytree(folder / "index", "index")
    return folder / "images"


def search(*arguments):
    return [json.loads(line) for line in run("search", *arguments, "--json").stdout.splitlines()]


def best_first(lines):
    found = [line | {"source": str(Path(line["source"]).absolute())} for line in lines if line["detections"]]
    return sorted(found, key=lambda line: -line["detections"][0]["confidence"])


@pytest.mark.slow
def test_unseen_texts_find_the_images_that_detect_finds(scenes):
    assert len(broad_names()) > 1000 and not set(QUERIES) & set(broad_names())
    detector, index = Detector("shapes", cache_images=True), PhotoIndex("index")
    files, wanted, found = sorted(map(str, scenes.iterdir())), set(), set()
    for text in QUERIES:
        results = zip(files, detector.stream(files, [text]), strict=True)
        wanted |= {(text, file) for file, objects in results if len(objects)}
        matches = index.search([text], None)
        assert [one.score for one in matches] == sorted((one.score for one in matches), reverse=True)
        assert [one.path for one in index.search([text], 3)] == [one.path for one in matches[:3]]
        found |= {(text, match.path) for match in matches}
    assert len(wanted) > 50 and len(found & wanted) >= 0.98 * max(len(wanted), len(found))


@pytest.mark.slow
def test_verified_results_equal_detects_and_recall_counts_them(scenes):
    expected = best_first(detect(str(scenes), classes="red circle,blue square")[0])
    assert search("red circle", "blue square", "--verify", "--all") == expected
    assert search("red circle,blue square", "--verify", "--top=4") == expected[:4]
    for conf in (0.25, 0.93):  # Near the best scores, the index misses some.
        real = {line["source"] for line in expected if line["detections"][0]["confidence"] > conf}
        asked = "red circle", "blue square", f"--conf={conf}"
        found = real & {line["source"] for line in search(*asked, "--all")}
        assert search(*asked, "--recall=500") == [
            {"sampled": 100, "detected": len(real), "found": len(found), "shortlisted": len(real)}
        ]
    assert " of 7 images" in run("search", "red circle", "--recall=7").stdout


@pytest.mark.slow
def test_video_frames_and_tiles_are_verified_as_they_were_indexed():
    Path("in").mkdir()
    write_video("in/v.avi", 8)
    cv2.imwrite("in/wide.png", draw_scene(np.random.default_rng(3), ["red circle"], 900, 500).image)
    options = "--stride=3", "--start=0.1", "--tile=500", "--imgsz=192"
    run("index", "in", "--model=shapes", *options)
    expected = best_first(detect("in", *options, classes="red circle")[0])
    assert sorted(line.get("frame", -1) for line in expected) == [-1, 1, 4, 7]
    assert search("red circle", "--verify") == expected
    rough = {line.get("frame"): line["detections"] for line in search("red circle", "--save-dir=out")}
    for line in expected:
        boxes = [
            sorted(one["box"] for one in some) for some in (rough[line.get("frame")], line["detections"])
        ]
        np.testing.assert_allclose(*boxes, atol=8)
    assert sorted(file.name for file in Path("out/images").iterdir()) == ["v.mp4", "wide.png"]


def test_an_object_across_tiles_is_one_box():
    image = np.full((900, 1500, 3), 235, np.uint8)
    cv2.circle(image, (570, 560), 140, (40, 40, 220), -1)
    cv2.imwrite("wide.png", image)
    run("index", "wide.png", "--model=shapes", "--tile=600")
    ((found,),) = (line["detections"] for line in search("red circle"))
    np.testing.assert_allclose(found["box"], [430, 420, 710, 700], atol=25)


@pytest.mark.slow
def test_examples_and_npz_files_are_queries_too(scenes):
    example = {"image": str(bundled.PICTURE), "boxes": [[59, 59, 211, 211]]}
    Path("like.yaml").write_text(json.dumps({"like this": example}))
    Detector("shapes").save_prompt_embeddings("like.npz", {"like this": example})
    expected = best_first(detect(str(scenes), "--embeddings=like.npz", classes=None)[0])[:3]
    assert search("--classes-file=like.yaml", "--verify", "--top=3") == expected != []
    assert search("--embeddings=like.npz") == search("--classes-file=like.yaml")


def test_a_changed_file_gives_its_place_to_the_next_best():
    drawings("in/a.jpg", "in/b.jpg", "in/c.jpg", "in/d.jpg")
    run("index", "in", "--model=shapes")
    changed, deleted, touched, _ = (Path(line["source"]) for line in search("red circle"))
    shutil.copy(bundled.PICTURE, changed)
    deleted.unlink()
    touched.touch()
    done = run("search", "red circle", "--top=1")
    assert re.fullmatch(rf"0\.\d\d  {re.escape(str(touched))}: 1 red circle\n", done.stdout)
    assert f"Left out {changed} and 1 more" in done.stderr


def test_a_folder_shows_its_latest_search_best_first_and_keeps_edits(scenes):
    outputs = "--save-dir=out", "--format=html", "--format=csv", "--format=yolo"
    search("blue square", *outputs)
    names = [Path(line["source"]).name for line in search("red circle", "--top=5", *outputs)]
    assert re.findall(r'"name":"(\d+\.jpg)"', Path("out/index.html").read_text()) == names != sorted(names)
    rows = list(csv.reader(Path("out/detections.csv").read_text().splitlines()))[1:]
    assert list(dict.fromkeys(Path(row[0]).name for row in rows)) == names
    labels = sorted(Path("out/yolo/labels").glob("0*"))
    assert [f"{file.stem}.jpg" for file in labels] == sorted(names)
    labels[0].write_text("0 0.5 0.5 0.1 0.1\n")
    assert search("red circle", "--conf=1", *outputs) == []
    assert list(Path("out/yolo/labels").glob("0*")) == labels[:1]
    assert search("blue square", "--conf=1", *outputs) == [] and not labels[0].exists()
    search("red circle", "--top=5", *outputs)
    assert labels[0].read_text() == "0 0.5 0.5 0.1 0.1\n"


def test_verified_masks_equal_detects_whose_folder_is_never_taken(scenes):
    (best,) = search("red circle", "--top=1", "--verify", "--save-dir=ours", "--format=yolo-seg")
    detect(best["source"], "--save-dir=theirs", "--format=yolo-seg", classes="red circle")
    ours, theirs = (next(Path(name, "yolo-seg/labels").iterdir()).read_text() for name in ("ours", "theirs"))
    assert ours == theirs != ""
    assert "outputs of detect" in run("search", "red circle", "--save-dir=theirs", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Say what to look for"),
        (["a", "--top=1", "--all"], "not both"),
        (["a", "--recall=5", "--top=1"], "only measures"),
        (["a", "--save-dir=out", "--format=yolo-seg"], "needs --verify"),
    ],
)
def test_mistakes_are_named(arguments, cause):
    assert cause in run("search", *arguments, status=2).stderr


@pytest.mark.slow
def test_a_new_text_needs_no_torch_even_if_torch_made_the_index():
    drawings("a.jpg")
    run("index", "a.jpg", "--model=shapes", "--runtime=torch")
    code = """
        import sys
        sys.modules.update(torch=None, ultralytics=None)
        from yoloe_cache.cli import main
        main(["search", "green triangle", "--index=index"])
    """
    assert "a.jpg: 1 green triangle" in run_python(code)
