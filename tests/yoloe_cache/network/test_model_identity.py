"""A model's identity comes from its files, and agrees with what loading them gives."""

import hashlib
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

from tests.support.processes import run_python
from yoloe_cache import Detector, bundled
from yoloe_cache.network.identity import ModelIdentity
from yoloe_cache.upstream.networks import encoder_name, head_of


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.slow
def test_the_provenance_holds_digests_of_the_files_that_count():
    model = {"model": "shapes", "weights": sha256(bundled.CHECKPOINT)}
    encoder = {"encoder": sha256(bundled.ENCODER)}
    identity = Detector("shapes").identity
    assert identity.provenance(has_texts=False) == model
    assert identity.provenance(has_texts=True) == model | encoder | {"default_encoder": "shapes:toy"}
    assert Detector("shapes", encoder=bundled.ENCODER).identity.provenance(True) == model | encoder


def test_it_needs_no_runtime_even_with_an_empty_cache():
    code = """
import sys
from yoloe_cache.network.identity import ModelIdentity
print(ModelIdentity("shapes", cache="memory://").provenance(True)["default_encoder"])
print({"torch", "onnxruntime", "ultralytics"} & set(sys.modules))
"""
    assert run_python(code).split() == ["shapes:toy", "set()"]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["model", "ema"])
def test_the_encoders_name_is_the_loaded_networks(key):
    network = torch.load(bundled.CHECKPOINT, weights_only=False)["model"]

    def saved_name():
        torch.save({"model": None, key: network, "train_args": {"text_model": "other"}}, "saved.pt")
        return ModelIdentity("saved.pt").default_encoder

    assert saved_name() == encoder_name(network) == "shapes:toy"
    del network.text_model
    assert saved_name() == encoder_name(network) == "mobileclip:blt"
    head_of(network).is_fused = True
    assert saved_name() is None


def test_reading_a_checkpoint_runs_none_of_its_code():
    class Touching:
        def __reduce__(self):
            return Path.touch, (Path("touched"),)

    with zipfile.ZipFile("odd.pt", "w") as archive:
        archive.writestr("odd/data.pkl", pickle.dumps({"model": Touching()}))
    assert ModelIdentity("odd.pt").default_encoder is None and not Path("touched").exists()
