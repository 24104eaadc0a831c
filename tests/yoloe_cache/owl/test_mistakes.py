"""What an OWL model can't do, and a folder that is no such model, get one line with the cause."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch

from tests.support.videos import write_video
from tests.yoloe_cache.cli.test_cli import invoke
from yoloe_cache import CachedYOLOE, Detector, bundled
from yoloe_cache.bundled import PICTURE

pytestmark = pytest.mark.slow


def refusal(model, *options, classes=("--classes", "bus")):
    done = invoke("detect", PICTURE, "--model", model, *classes, *options)
    assert done.exit_code == 1 and not done.stdout and done.stderr.count("\n") == 1, done.output
    return done.stderr


@pytest.fixture
def copy(model):
    return Path(shutil.copytree(model, "copy"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--save-dir=out", "--format=yolo-seg"], "masks"),
        (["--track", "video.avi"], "Tracking needs a YOLOE"),
        (["--encoder", bundled.ENCODER], "its own text encoder"),
        (["--no-nms"], "always needs NMS"),
        (["--imgsz=1600"], "imgsz is at most 1,536"),
    ],
)
def test_options_that_only_yoloe_has(model, options, cause):
    write_video("video.avi", 2)
    assert cause in refusal(model, *options)


def test_masks_and_cached_yoloe(model):
    with pytest.raises(ValueError, match="small-owlvit has no masks"):
        Detector(model).detect(PICTURE, ["bus"], masks=True)
    for name in (model, "someone/owl"):
        with pytest.raises(ValueError, match="For OWL-ViT and OWLv2, use Detector"):
            CachedYOLOE(name)


def test_neither_family_takes_the_others_npz(model):
    yoloe = CachedYOLOE("shapes")
    with pytest.raises(ValueError, match=r"owl\.npz was made with 'small-owlvit', not with this 'shapes'"):
        yoloe.load_prompt_embeddings(Detector(model).save_prompt_embeddings("owl.npz", ["bus"]))
    yoloe.set_classes(["red circle"])
    file = yoloe.save_prompt_embeddings("yoloe.npz")
    assert "made with 'shapes', not with this 'small-owlvit'" in refusal(
        model, classes=("--embeddings", file)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"model_type": "gpt2"}', "type 'gpt2', not an OWL-ViT"), ('{"model_ty', "damaged"), ("[]", "damaged")],
)
def test_another_kind_of_folder(text, cause):
    Path("other").mkdir()
    Path("other/config.json").write_text(text)
    assert cause in refusal("other")


def test_truncated_incomplete_or_missing_weights(copy):
    weights = safetensors.torch.load((file := copy / "model.safetensors").read_bytes())
    os.truncate(file, 1_000_000)
    assert "Can't load the model" in refusal(copy)
    del weights["box_head.dense0.bias"]
    safetensors.torch.save_file(weights, file)
    assert "its weights lack box_head.dense0.bias" in refusal(copy)
    file.unlink()
    assert "model.safetensors is missing" in refusal(copy)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "processor_config.json"])
def test_a_missing_tokenizer_or_processor(copy, file):
    (copy / file).unlink()
    assert f"{file} is missing" in refusal(copy)


def test_a_processor_that_resizes_otherwise(copy):
    settings = json.loads((file := copy / "processor_config.json").read_text())
    settings["image_processor"]["resample"] = 0
    file.write_text(json.dumps(settings))
    assert "resizes pictures otherwise" in refusal(copy)


def test_a_mistyped_path_is_not_taken_for_a_name_on_the_hub(monkeypatch):
    monkeypatch.delattr("yoloe_cache.weights.hub._snapshot")
    Path("models").mkdir()
    for path in ("models/missing", "./absent/missing", "absent/deeper/missing"):
        assert f"{path} does not exist" in refusal(path)
    assert "not a Hugging Face name, because models is here" in refusal("models/missing")


def test_an_export_with_somebodys_config_file_is_still_an_export():
    assert invoke("export", "--model", "shapes", "--output", "app", "--with-encoder").exit_code == 0
    Path("app/config.json").write_text('{"port": 8000}')
    done = invoke("detect", PICTURE, "--model", "app", "--classes", "red circle", "--save-dir", "out")
    assert done.exit_code == 0 and "red circle" in done.output, done.output


def test_a_folder_named_snapshots_is_not_taken_for_a_download(model):
    assert Detector(shutil.copytree(model, "runs/snapshots/epoch-3")).identity.name == "epoch-3"


def test_a_mistyped_export_is_named_in_the_slim_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "exprts/small is no folder on this machine" in refusal("exprts/small")
