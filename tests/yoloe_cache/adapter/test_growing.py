"""Adding and removing classes, which leaves the others' embeddings alone."""

import json

import numpy as np
import pytest
import torch

from tests.support.detections import found
from tests.yoloe_cache.cli.test_cli import SHAPES, invoke
from yoloe_cache import CachedYOLOE, load_prompt_embeddings
from yoloe_cache.bundled import CONFIG, PICTURE

LABELS = {"round": ["red circle", "yellow circle"], "block": "blue square"}


@pytest.fixture
def saved(shapes):
    shapes.set_classes(LABELS)
    return shapes.save_prompt_embeddings("old.npz")


def test_adding_to_an_npz_encodes_only_what_is_new(saved, passes):
    model = CachedYOLOE("shapes")
    model.load_prompt_embeddings(saved)
    before = model.model.pe
    model.add_classes({"green triangle": "green triangle", "block": ["blue square", "purple square"]})
    model.add_classes(["green triangle"])
    assert passes == [["green triangle", "purple square"]]
    assert torch.equal(model.model.pe[:, :3], before) and model.model.pe.shape[1] == 5
    assert model.names == {0: "round", 1: "block", 2: "green triangle"}
    assert found(model.predict(PICTURE)[0]) == ["block"] * 2 + ["green triangle"] + ["round"] * 3
    model.remove_classes(["round"])
    assert model.names == {0: "block", 1: "green triangle"}
    assert found(model.predict(PICTURE)[0]) == ["block"] * 2 + ["green triangle"]


def test_listing_labels_as_names_warns(shapes, saved):
    with pytest.warns(UserWarning, match="add_classes would keep them"):
        shapes.set_classes([*shapes.names.values(), "green triangle"])


@pytest.mark.parametrize(
    ("method", "classes", "cause"),
    [
        ("add_classes", ["red circle"], "'round' has the same prompt"),
        ("add_classes", "pallet", "For one class"),
        ("remove_classes", ["red circle"], "not among the classes"),
        ("remove_classes", list(LABELS), "every class"),
    ],
)
def test_a_mistake_changes_nothing(shapes, saved, method, classes, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        getattr(shapes, method)(classes)
    assert list(shapes.names.values()) == list(LABELS)


def test_embed_extends_a_file_and_inspect_numbers_as_detect_does(saved):
    old = load_prompt_embeddings(saved)
    assert (
        invoke("embed", *SHAPES, "--extend", saved, "--classes", "green triangle", "-o", saved).exit_code == 0
    )
    np.testing.assert_array_equal(load_prompt_embeddings(saved).embeddings[:, :3], old.embeddings)
    line = json.loads(invoke("detect", PICTURE, *SHAPES, "--embeddings", saved, "--json").stdout)
    numbered = {f"{one['class']}  {one['name']}" for one in line["detections"]}
    assert numbered == {"0  round", "1  block", "2  green triangle"}
    assert all(row in invoke("inspect", saved).stdout for row in numbered)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"format": "torchscript"}, {"format": "onnx", "simplify": False, "nms": True}]
)
def test_ultralytics_own_exports_keep_the_labels_ids(shapes, saved, options):
    line = json.loads(invoke("detect", PICTURE, "--model", shapes.export(**options), "--json").stdout)
    assert sorted((one["class"], one["name"]) for one in line["detections"]) == [(0, "round")] * 3 + [
        (1, "block")
    ]


def test_embed_takes_a_model_that_only_ultralytics_opens():
    for options in (["--classes", "bus"], ["--classes", "van", "--extend", "both.npz"]):
        torch.manual_seed(0)  # A YAML file gives random weights.
        done = invoke("embed", "--model", CONFIG, *options, "--output", "both.npz")
        assert done.exit_code == 0, done.output
    torch.manual_seed(0)
    saved, expected = load_prompt_embeddings("both.npz"), CachedYOLOE(CONFIG).get_text_pe(["bus", "van"])
    assert saved.labels == ["bus", "van"]
    np.testing.assert_allclose(saved.embeddings, expected, atol=1e-5)
