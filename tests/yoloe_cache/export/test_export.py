"""`yoloe-cache export`, and the folder that it writes."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.detections import assert_equal
from tests.support.owl import EVERY_PATCH, assert_equals_patches
from tests.support.processes import ROOT, run_python
from tests.support.seeded import PHOTOS
from yoloe_cache import Detector
from yoloe_cache.bundled import PICTURE
from yoloe_cache.cli import main
from yoloe_cache.export import quantization
from yoloe_cache.export.writing import export
from yoloe_cache.media.sources import find_sources
from yoloe_cache.network import package

SHAPES = ["red circle", "blue square", "green triangle"]
VERSION_1, VERSION_2 = (ROOT / "tests" / "formats" / f"export-{version}" for version in (1, 2))
RUNTIMES = pytest.mark.parametrize("runtime", ["onnx", "openvino"])

pytestmark = pytest.mark.filterwarnings("ignore:.*(results are approximate|than max_det)")


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def manifest_of(folder):
    return package.Manifest.parse(Path(folder, package.MANIFEST).read_bytes(), folder)


@pytest.fixture
def int8(built_once):
    def build(folder):
        export("shapes", folder / "toy", with_encoder=True, int8_photos=[str(PICTURE)])

    return built_once("int8", build) / "toy"


@pytest.mark.slow
@RUNTIMES
def test_a_moved_export_encodes_new_names_and_equals_its_checkpoint(runtime):
    done = run("export", "--model", "shapes", "--output", "new/exported", "--with-encoder", "--imgsz", 200)
    assert done.exit_code == 0 and done.stdout.startswith("Exported shapes to new/exported")
    detector = Detector(Path("new/exported").rename("moved"), runtime, cache="empty")
    expected = Detector("shapes", "torch").detect(PICTURE, SHAPES, masks=True, imgsz=224)
    assert_equal(detector.detect(PICTURE, SHAPES, masks=True), expected)


def test_without_the_encoder_classes_come_from_the_cache_or_an_npz():
    export("shapes", "exported")
    original = Detector("shapes", "torch")
    expected = original.detect(PICTURE, SHAPES)
    assert_equal(Detector("exported").detect(PICTURE, SHAPES), expected)
    elsewhere = Detector("exported", cache="empty")
    assert_equal(elsewhere.detect(PICTURE, original.save_prompt_embeddings("a.npz", SHAPES)), expected)


def test_the_documented_example_equals_the_detector():
    export("shapes", "exported")
    Path("assets").symlink_to(ROOT / "assets")
    detector = Detector("exported")
    found = detector.detect(PICTURE, detector.save_prompt_embeddings("classes.npz", SHAPES))
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    assert "yoloe_cache" not in example
    exec(example, values := {})
    kept = values["kept"]
    assert values["class_ids"][kept].tolist() == found.class_ids.tolist() != []
    np.testing.assert_allclose(values["scores"][kept], found.scores, atol=1e-4)
    np.testing.assert_allclose(values["boxes"][kept], found.boxes, atol=0.05)


@pytest.mark.slow
def test_no_file_names_a_path_of_this_machine(int8):
    for name, data in contents(int8).items():
        for path in (ROOT, f"{tempfile.gettempdir()}/", "site-packages"):
            assert str(path).encode() not in data, name


def test_an_earlier_export_is_replaced_whole_even_if_damaged(int8):
    folder = shutil.copytree(int8, Path("exported"))
    (folder / package.MANIFEST).write_text("{")
    export("shapes", folder)
    export("shapes", "fresh")
    assert contents(folder) == contents("fresh")
    assert not list(Path().glob(".draft*"))


@pytest.mark.parametrize(
    ("is_export", "name", "text", "message"),
    [
        (True, "classes.npz", "mine", "holds classes.npz"),
        (True, "encoder/notes.txt", "mine", "holds encoder/notes.txt"),
        (True, package.MANIFEST, '{"format": 3}', "Upgrade"),
        (False, package.MANIFEST, "{}", "holds detector.json"),
        (False, package.FEATURES_GRAPH, "mine", "holds features.onnx"),
    ],
)
def test_other_files_are_never_replaced(is_export, name, text, message):
    if is_export:
        shutil.copytree(VERSION_1 / "exported", "out")
    Path("out", name).parent.mkdir(exist_ok=True)
    Path("out", name).write_text(text)
    before = contents("out")
    done = run("export", "--model", "shapes", "--output", "out")
    assert done.exit_code == 1 and message in done.stderr
    assert contents("out") == before


def test_the_next_export_deletes_a_killed_ones_draft():
    killed = """
        import os, yoloe_cache.export.writing as module
        module.TextVectors.export_encoder = lambda *_: os._exit(0)
        module.export("shapes", "out")
    """
    Detector("shapes", "onnx")  # The child finds it converted.
    run_python(killed)
    assert len(list(Path().glob(".draft*"))) == 1
    export("shapes", "out")
    assert not list(Path().glob(".draft*"))


def test_a_failure_leaves_the_earlier_export():
    before = contents(shutil.copytree(VERSION_1 / "exported", "out"))
    Path("bad.jpg").write_text("no image")
    done = run("export", "--model", "shapes", "--output", "out", "--int8", "bad.jpg")
    assert done.exit_code == 1 and "Skipped 'bad.jpg'" in done.stderr and "None of the photos" in done.stderr
    assert contents("out") == before and not list(Path().glob(".draft*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "."], "Give one inside"),
        (["--output", "out", "--int8", "absent"], "absent does not exist"),
        (["--output", "out", "--model", VERSION_1 / "exported"], "already an export"),
    ],
)
def test_mistakes_get_one_line(arguments, message):
    done = run("export", "--model", "shapes", *arguments)
    assert done.exit_code == 1 and message in done.stderr and done.stderr.count("\n") == 1
    assert not Path("out").exists()


def test_a_detector_never_mixes_two_exports(int8):
    export("shapes", "exported")
    detector = Detector("exported")
    vocabulary = detector.vocabulary(SHAPES)
    shutil.rmtree("exported")
    shutil.copytree(int8, "exported")
    with pytest.raises(ValueError, match="changed since it was opened"):
        detector.detect(PICTURE, vocabulary)


@pytest.mark.slow
@RUNTIMES
def test_int8_is_close_to_float_and_says_that_it_is_approximate(int8, runtime):
    expected = Detector("shapes", "torch").detect(PICTURE, SHAPES, masks=True)
    with pytest.warns(UserWarning, match="approximate"):
        found = Detector(int8, runtime).detect(PICTURE, SHAPES, masks=True)
    found, expected = (one[np.argsort(one.class_ids)] for one in (found, expected))
    assert found.names.tolist() == SHAPES
    assert 1e-3 < np.abs(found.boxes - expected.boxes).max() < 4
    assert (found.masks != expected.masks).sum() < 0.05 * expected.masks.sum()


@pytest.mark.slow
def test_int8_features_serve_no_other_model(int8):
    for model in (int8, "shapes"):
        detector = Detector(model, cache_images=True)
        detector.detect(PICTURE, SHAPES)
        detector.image_cache.flush()
        assert (detector.image_cache.stats.hits, detector.image_cache.stats.misses) == (0, 1)
    manifest = manifest_of(int8)
    assert manifest.identity_on("onnx") != manifest.identity_on("openvino")


@pytest.mark.slow
def test_the_runtimes_agree_on_a_network_with_attention_in_int8(checkpoint):
    """A wrong choice of nodes makes OpenVINO's features differ by more than their spread."""
    export(checkpoint, "exported", imgsz=160, int8_photos=[str(PHOTOS[0])])
    image = cv2.resize(cv2.imread(str(PHOTOS[0])), (128, 160))[None]
    one, other = (Detector("exported", name)._backbone.features(image)[0] for name in ("onnx", "openvino"))
    for ours, theirs in zip(one.levels, other.levels, strict=True):
        assert (ours - theirs).std() < 0.3 * ours.std()


@pytest.mark.parametrize("limit", [{"MAX_PHOTOS": 4}, {"MAX_PHOTO_BYTES": 4 * 32 * 32 * 3}])
def test_calibration_takes_a_bounded_and_even_sample(limit, monkeypatch):
    monkeypatch.setattr(quantization, *limit.copy().popitem())
    for number in range(20):
        cv2.imwrite(f"{number:02}.png", np.full((64, 64, 3), number, np.uint8))
    photos = quantization.calibration_photos(find_sources(["*.png"]), [32, 32], 32)
    assert [photo.max() for photo in photos] == [0, 5, 10, 15]


def test_calibration_names_an_unreadable_photo_and_goes_on():
    Path("bad.jpg").write_text("no image")
    sources = find_sources(["bad.jpg", str(PICTURE)])
    with pytest.warns(UserWarning, match="bad.jpg"):
        assert len(quantization.calibration_photos(sources, [32, 32], 32)) == 1


@RUNTIMES
def test_an_export_of_version_1_still_detects(runtime):
    """If this fails, migrate: never rewrite a fixture."""
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    found = Detector(VERSION_1 / "exported", runtime).detect(PICTURE, masks=True, **expected["call"])
    rows = np.array(expected["rows"])
    assert found.class_ids.tolist() == rows[:, 5].tolist() != []
    np.testing.assert_allclose(found.scores, rows[:, 4], atol=1e-3)
    np.testing.assert_allclose(found.boxes, rows[:, :4], atol=0.5)
    np.testing.assert_allclose(found.masks.sum((1, 2)), expected["areas"], rtol=0.01)


@RUNTIMES
def test_an_owl_export_of_version_2_still_detects_with_its_npz(runtime):
    """If this fails, migrate: never rewrite a fixture."""
    expected = json.loads((VERSION_2 / "expected.json").read_text())
    found = Detector(VERSION_2 / "exported", runtime).detect(
        PICTURE, VERSION_2 / "classes.npz", **EVERY_PATCH
    )
    assert_equals_patches(found, np.array(expected["boxes"]), np.array(expected["scores"]))


def test_a_yoloe_is_exported_in_version_1_which_earlier_releases_read():
    export("shapes", "out")
    now, then = (json.loads(Path(at, package.MANIFEST).read_text()) for at in ("out", VERSION_1 / "exported"))
    assert now["format"] == 1 and now.keys() == then.keys()
