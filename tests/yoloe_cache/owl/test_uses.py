"""All that a `Detector` does, it does with an OWL checkpoint."""

import json
import pickle
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from tests.support.detections import assert_equal
from tests.support.owl import EVERY_PATCH, assert_equals_patches, worded
from tests.support.processes import run_python
from tests.test_slim import run_commands
from tests.yoloe_cache.cli.test_cli import invoke
from training.shapes import write_dataset
from yoloe_cache import Detector, LazyDetector, PhotoIndex, evaluate, label, load_prompt_embeddings, teach
from yoloe_cache.bundled import PICTURE
from yoloe_cache.families import FAMILIES
from yoloe_cache.labelling.records import Detection
from yoloe_cache.network.graph_backbone import GraphBackbone
from yoloe_cache.teaching.truth import Truth
from yoloe_cache.vocabulary.vocabulary import unit_rows

pytestmark = pytest.mark.slow
BOTH_FAMILIES = pytest.mark.parametrize("family", ["owlvit", "owlv2"])
NAMES = ["bus", "person", "fire truck"]
PIXELS = cv2.imread(str(PICTURE))


@pytest.fixture
def detector(model):
    return Detector(model, device="cpu")


def scenes(count):
    write_dataset("data", count, seed=3)
    return sorted(map(str, Path("data/images").absolute().iterdir()))


def test_names_get_the_familys_template_unless_another_is_given(detector, oracle, passes):
    for template, texts in [
        (None, worded(NAMES)),
        ("{}", NAMES),
        ("my {}", [f"my {name}" for name in NAMES]),
    ]:
        found = detector.detect(PIXELS, NAMES, template=template, **EVERY_PATCH)
        assert_equals_patches(found, *oracle(PIXELS, texts))
        assert set(found.names) <= set(NAMES) and passes.pop() == texts
    detector.vocabulary(["bus", "a photo of a person", "A photo of the Alps"])
    assert passes == [["A photo of the Alps"]]


def test_a_label_scores_as_its_best_prompt_and_survives_an_npz(detector, oracle):
    classes = {"vehicle": ["bus", "fire truck"], "person": "person"}
    boxes, scores = oracle(PIXELS, worded(NAMES))
    by_label = np.column_stack([scores[:, [0, 2]].max(1), scores[:, 1]])
    file = detector.save_prompt_embeddings("classes.npz", classes)
    assert load_prompt_embeddings(file).model == "small-owlvit"
    for given in (classes, file):
        assert_equals_patches(detector.detect(PIXELS, given, **EVERY_PATCH), boxes, by_label)


def test_by_default_a_box_suppresses_only_those_of_its_class(detector, oracle, family):
    (features, *_), defaults = detector.features(PIXELS), FAMILIES[family]
    scores, labels = torch.from_numpy(oracle(PIXELS, worded(NAMES))[1]).max(1)
    kept = batched_nms(torch.from_numpy(features.features.boxes), scores, labels, 0.02)
    kept = kept[scores[kept] > defaults.conf]
    found = detector.detect(PIXELS, NAMES, iou=0.02)
    np.testing.assert_allclose(found.scores, scores[kept], atol=1e-3)
    assert len(detector.detect(PIXELS, NAMES, iou=0.02, agnostic_nms=True)) < len(found)


def test_other_classes_on_a_seen_picture_skip_the_network(model, oracle, monkeypatch):
    first = Detector(model, cache_images=True, device="cpu")
    first.detect(PICTURE, ["dog"])
    first.image_cache.flush()
    monkeypatch.setattr(GraphBackbone, "features", None)
    found = Detector(model, cache_images=True, device="cpu").detect(PICTURE, NAMES, **EVERY_PATCH)
    assert_equals_patches(found, *oracle(PIXELS, worded(NAMES)))


def test_the_same_weights_with_other_settings_share_no_features(model):
    settings = Path(shutil.copytree(model, "other"), "processor_config.json")
    content = json.loads(settings.read_text())
    content["image_processor"]["image_mean"] = [0, 0, 0]
    settings.write_text(json.dumps(content))
    first = Detector(model, "torch", cache_images=True)
    first.detect(PICTURE, NAMES)
    first.image_cache.flush()
    other = Detector("other", "torch", cache_images=True)
    found, other.image_cache = other.detect(PICTURE, NAMES), None
    assert_equal(found, other.detect(PICTURE, NAMES))


@BOTH_FAMILIES
def test_an_example_box_stands_for_the_patch_that_finds_it_on_any_runtime(model, detector, oracle):
    (view,), patch = detector.features(PICTURE), 14
    vectors = unit_rows(view.features.levels[0][:, :-1])
    classes = {"it": {"image": PICTURE, "boxes": [oracle(PIXELS, NAMES)[0][patch].tolist()]}}
    (embedding,) = detector.vocabulary(classes).embeddings
    assert (unit_rows(vectors - vectors.mean(0)) @ embedding).argmax() == patch
    on_torch = Detector(model, "torch", cache="memory://").vocabulary(classes)
    np.testing.assert_allclose(on_torch.embeddings[0], embedding, atol=1e-4)


@BOTH_FAMILIES
def test_a_tiles_boxes_are_those_of_its_crop(detector, oracle):
    pixels = PIXELS[:200, :300]
    views = list(detector.features(pixels, tile=200))
    assert [view.tile for view in views] == [None, 0, 1]
    shifted = oracle(pixels[:, 100:], NAMES)[0] + [100, 0, 100, 0]
    np.testing.assert_allclose(views[2].boxes, shifted, atol=1)
    found = detector.detect(pixels, NAMES, tile=200)
    assert (np.abs(found.boxes[:, None] - shifted).max(2) < 1).any()


def test_labelling_records_the_familys_defaults_and_resumes_without_the_model(
    model, detector, family, monkeypatch
):
    photos, seen, defaults = scenes(2), [], FAMILIES[family]
    options = {"save_dir": "out", "formats": ["coco", "yolo"], "resume": True}
    label(detector, photos, NAMES, on_frame=seen.append, **options)
    scores = [found.confidence for found in seen[0].detections]
    assert scores == pytest.approx(detector.detect(photos[0], NAMES).scores, abs=1e-3) and scores
    info = json.loads(Path("out/coco.json").read_text())["info"]
    expected = {
        "model": model.name,
        "conf": defaults.conf,
        "iou": defaults.iou,
        "template": defaults.template,
    }
    assert expected.items() <= info.items()
    with monkeypatch.context() as patch:
        patch.delattr(LazyDetector, "open")
        report = label(LazyDetector(model), photos, NAMES, **options)
    assert (report.frames, report.already_done) == (0, 2)
    assert label(detector, photos, NAMES, template="{}", **options).frames == 2


def truths_from(detector, photos, text, conf):
    """What the model finds for a text, as the labels of the class "part"."""
    results = detector.stream(photos, [text], conf=conf)
    parts = ([Detection("part", 0, 1, box) for box in found.boxes.tolist()] for found in results)
    return [Truth(path, None, path, part, [], True, []) for path, part in zip(photos, parts, strict=True)]


def test_evaluating_and_teaching(detector, family):
    conf = FAMILIES[family].conf
    truths = truths_from(detector, scenes(12), "bus", conf)
    right = evaluate(detector, truths, {"part": "bus"})["part"]
    assert (right.ap50, right.f1) == pytest.approx((1, 1), abs=0.01)
    wrong = {"part": "person"}
    taught = teach(detector, truths[:8], wrong)
    file = detector.save_prompt_embeddings("taught.npz", taught)
    before, after = (evaluate(detector, truths[8:], classes)["part"] for classes in (wrong, file))
    assert after.f1 > before.f1 + 0.05, (before, after)


@BOTH_FAMILIES
def test_a_search_finds_what_detect_finds(model, detector, monkeypatch):
    monkeypatch.setattr("yoloe_cache.search.index.broad_names", lambda: ["cat", "dog"])
    photos = scenes(4)
    assert PhotoIndex("index", model).update(photos).indexed == 4
    for verify in (False, True):
        matches = PhotoIndex("index").search(["bus"], verify=verify)
        assert sorted(match.path for match in matches) == photos
        for match in matches:
            expected = detector.detect(match.path, ["bus"])
            assert match.score == pytest.approx(expected.scores[0], abs=0.01)
            assert np.abs(expected.boxes - match.detections.boxes[0]).max(1).min() < 1


def test_an_export_runs_in_the_slim_install(model, detector):
    assert invoke("export", "--model", model, "--output", "whole", "--with-encoder").exit_code == 0
    assert invoke("export", "--model", model, "--output", "bare").exit_code == 0
    assert json.loads(Path("bare/detector.json").read_text())["format"] == 2
    detector.save_prompt_embeddings("classes.npz", NAMES)
    detect = ["yoloe_cache", "detect", str(PICTURE), "--json", "--cache=memory://", "--model"]
    *results, (failure, refusal), (failure_by_name, remedy) = run_commands(
        [*detect, "whole", "--classes", ",".join(NAMES)],
        [*detect, "bare", "--embeddings", "classes.npz"],
        [*detect, "bare", "--classes", "zebra"],
        [*detect, "someone/owl", "--classes", "zebra"],
    )
    expected = detector.detect(PICTURE, NAMES)
    for status, output in results:
        assert status == 0, output
        found = json.loads(output.splitlines()[0])["detections"]
        assert [row["name"] for row in found] == expected.names.tolist() != []
        np.testing.assert_allclose([row["confidence"] for row in found], expected.scores, atol=1e-3)
        np.testing.assert_allclose([row["box"] for row in found], expected.boxes, atol=0.1)
    assert failure == 1 and "--with-encoder" in refusal
    assert failure_by_name == 1 and "Install yoloe-cache itself" in remedy


def test_an_int8_export_is_near_its_checkpoint(model, detector):
    assert invoke("export", "--model", model, "--output", "small", "--int8", PICTURE).exit_code == 0
    with pytest.warns(UserWarning, match="approximate"):
        small = Detector("small")
    ours, exact = (each.detect(PICTURE, NAMES, **EVERY_PATCH).scores for each in (small, detector))
    assert 1e-4 < np.abs(ours - exact).max() < 0.1


def test_a_pickled_detector_starts_warm_and_encodes_new_names_without_torch(detector):
    Path("detector").write_bytes(pickle.dumps(detector))
    code = """
        import pickle, sys
        found = pickle.load(open("detector", "rb")).detect(sys.argv[1], sys.argv[2:])
        pickle.dump(found, open("found", "wb"))
        print(*sys.modules.keys() & {"torch", "transformers", "ultralytics", "huggingface_hub"})
    """
    assert run_python(code, PICTURE, *NAMES).split() == []
    assert_equal(pickle.loads(Path("found").read_bytes()), detector.detect(PICTURE, NAMES))


@pytest.mark.parametrize("layout", ["shards", "bin"])
def test_the_same_weights_saved_otherwise_give_the_same_and_share_an_npz(detector, oracle, layout):
    oracle.processor.save_pretrained("copy")
    if layout == "shards":
        oracle.model.save_pretrained("copy", max_shard_size="1MB")
        assert len(list(Path("copy").glob("*.safetensors"))) > 1
    else:
        oracle.model.config.save_pretrained("copy")
        torch.save(oracle.model.state_dict(), "copy/pytorch_model.bin")
    copy, expected = Detector("copy", "torch"), detector.detect(PICTURE, NAMES)
    assert_equal(copy.detect(PICTURE, detector.save_prompt_embeddings("a.npz", NAMES)), expected)
    assert_equal(detector.detect(PICTURE, copy.save_prompt_embeddings("b.npz", NAMES)), expected)


def test_a_job_is_redone_once_a_template_wraps_a_text_that_the_default_left_alone(detector):
    def frames(texts, **template):
        return label(detector, PICTURE, texts, save_dir="out", resume=True, **template).frames

    assert (frames(["bus"]), frames(["bus"], template="a photo of a {}")) == (1, 0)
    texts = ["a photo of the Alps"]
    assert (frames(texts), frames(texts, template="a photo of a {}")) == (1, 1)
