"""Searching by example, and handing the matches on."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.videos import write_video
from tests.yoloe_cache.search.test_indexing import run, short_vocabulary  # noqa: F401
from tests.yoloe_cache.search.test_search import search
from training.shapes import HELD_OUT, NAMES, draw_scene
from yoloe_cache import Detector, PhotoIndex, bundled
from yoloe_cache.cli import main

TARGETS = NAMES + HELD_OUT
SQUARE = [255, 60, 415, 220]


def command(*arguments, **options):
    done = CliRunner().invoke(main, [*arguments, "--model=shapes"], catch_exceptions=False, **options)
    assert done.exit_code == 0, done.stderr
    return done


@pytest.fixture
def index():
    """One indexed picture, and a crop of its blue square."""
    shutil.copy(bundled.PICTURE, "scene.jpg")
    cv2.imwrite("crop.png", cv2.imread("scene.jpg")[60:220, 255:415])
    index = PhotoIndex("index", "shapes")
    index.update("scene.jpg")
    return index


@pytest.mark.slow
def test_a_crop_finds_its_kind_about_as_well_as_a_box_in_its_scene():
    """The crop's sizes and ground were chosen on other scenes, with the other half of the targets."""
    rng, shown = np.random.default_rng(23), {}
    for number in range(60):
        scene = draw_scene(rng, TARGETS)
        cv2.imwrite(path := str(Path(f"{number}.jpg").absolute()), scene.image)
        shown[path] = {one.name for one in scene.objects}
    index = PhotoIndex("index", "shapes")
    index.update(list(shown), list(TARGETS))
    scores = {"in its scene": [], "boxed crop": [], "crop": []}
    for target in TARGETS[1::2] * 4:
        scene = draw_scene(rng, [target])
        left, top, right, bottom = box = [round(side) for side in scene.objects[0].box]
        crop = scene.image[top:bottom, left:right]
        whole = [0, 0, right - left, bottom - top]
        examples = {"image": scene.image, "boxes": box}, {"image": crop, "boxes": whole}, {"image": crop}
        wanted = {path for path, names in shown.items() if target in names}
        for f1, example in zip(scores.values(), examples, strict=True):
            found = {match.path for match in index.search({"it": example}, None)}
            f1.append(2 * len(found & wanted) / (len(found) + len(wanted)))
    means = {way: round(float(np.mean(f1)), 2) for way, f1 in scores.items()}
    print("Mean F1:", means, "Above 0.8:", {way: sum(one > 0.8 for one in f1) for way, f1 in scores.items()})
    assert means["crop"] >= max(0.9, means["in its scene"] - 0.05, means["boxed crop"] + 0.2)


@pytest.mark.slow
def test_like_equals_the_same_example_in_python_and_in_a_class_file(index):
    shutil.copy("crop.png", "at 10:30,1,2,3.png")
    shutil.copy("scene.jpg", "a:b.jpg")
    for typed, label, example in [
        ("crop.png", "like crop", {"image": "crop.png"}),
        ("at 10:30,1,2,3.png", "like at 10:30,1,2,3", {"image": "crop.png"}),
        ("a:b.jpg:255, 60, 415.0, 220", "like a:b", {"image": "scene.jpg", "boxes": SQUARE}),
    ]:
        (line,) = search("--like", typed, "--save-dir=out")
        (match,) = index.search({label: example})
        assert match.detections.boxes[0] == pytest.approx(SQUARE, abs=15)
        assert line["detections"][0]["confidence"] == pytest.approx(match.score, abs=1e-3)
        Path("like.yaml").write_text(json.dumps({label: example}))
        assert search("--classes-file=like.yaml", "--save-dir=out") == [line]
    said = run("search", "green triangle", "--like=crop.png", "--verify").stdout
    assert "green triangle" in said and "like crop" in said


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 8), (8, 3000), (3000, 9)])
@pytest.mark.parametrize("imgsz", [32, (96, 160)])
def test_a_crop_of_any_shape_is_seen(shape, imgsz):
    crops = {str(level): {"image": np.full((*shape, 3), level, np.uint8)} for level in (0, 255)}
    black, white = rows = Detector("shapes").vocabulary(crops, imgsz=imgsz).embeddings
    assert np.linalg.norm(rows, axis=1) == pytest.approx(1, abs=1e-4)
    assert not np.allclose(black, white, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--like=gone.jpg"], 2, "gone.jpg does not exist"),
        (["--like=gone.jpg:1,2,30,40"], 2, "gone.jpg does not exist"),
        (["--like=scene.jpg:1,2,3"], 2, "four numbers"),
        (["--like=scene.jpg:"], 2, "four numbers"),
        (["--like=scene.jpg:1,2,nan,90"], 1, "four numbers"),
        (["--like=scene.jpg:90,90,10,10"], 1, "inverted"),
        (["--like=scene.jpg:0,0,900,90"], 1, "outside the image"),
        (["--like=dot.png"], 1, "too small"),
        (["--like=index"], 1, "folder"),
        (["--like=crop.png", "--embeddings=crop.png"], 2, "one of"),
        (["crop.png"], 2, "use --like"),
        (["scene.jpg:1,2,30,40"], 2, "use --like"),
        (["a", "--paths", "--json"], 2, "paths alone"),
    ],
)
def test_mistakes_are_named(index, arguments, status, cause):
    cv2.imwrite("dot.png", np.zeros((4, 4, 3), np.uint8))
    assert cause in run("search", *arguments, status=status).stderr


@pytest.mark.slow
@pytest.mark.parametrize("odd", ["plain", "two\nlines", "re\rturn"])
def test_detect_reads_the_paths_whatever_the_names(odd):
    Path("in").mkdir()
    for name in (odd, " '#a' ", "[*]", "back\\slash", "\x1b[31m", "\ufeff三", os.fsdecode(b"caf\xe9")):
        shutil.copy(bundled.PICTURE, f"in/{name}.jpg")
    write_video("in/v.avi", 2)
    PhotoIndex("index", "shapes").update("in")
    paths = run("search", "red circle", "--paths").stdout_bytes
    assert paths.count(b"v.avi") == 1 and (b"\0" in paths) == (odd != "plain")
    lines = command("detect", "-", "--classes=red circle", "--json", input=paths).stdout.splitlines()
    assert {json.loads(line)["source"] for line in lines} == set(map(str, Path("in").absolute().iterdir()))
    assert run("search", "red circle", "--paths", "--conf=1").stdout == ""


def test_an_npz_row_searches_an_index_that_was_built_before_it(index):
    """The row is no prompt's embedding, and is saved as Ultralytics does it, as a fitted one might be."""
    stored = {file: file.read_bytes() for file in Path("index").rglob("*") if file.is_file()}
    detector = Detector("shapes")
    mixed = detector.vocabulary(["blue square", "blue circle"]).embeddings.T @ np.float32([1, 0.2])
    np.savez("row.npz", names=["mine"], embeddings=mixed[None, None], model=detector.model.head.name)
    expected, (match,) = detector.detect("scene.jpg", "row.npz"), index.search("row.npz")
    assert list(match.detections.names) == list(expected.names) == ["mine"]
    assert match.detections.boxes == pytest.approx(expected.boxes, abs=8)
    assert match.score == pytest.approx(expected.scores[0], abs=0.1)
    assert {file: file.read_bytes() for file in stored} == stored


def test_embed_says_when_ultralytics_will_number_a_labels_rows_apart():
    assert "number them" not in command("embed", "--classes=red circle,blue square", "-o", "a.npz").stderr
    Path("more.yaml").write_text("red circle: yellow circle")
    said = command("embed", "--classes-file=more.yaml", "--extend=a.npz", "-o", "a.npz").stderr
    assert "several rows for 'red circle'." in said and "Ultralytics will number them apart" in said
