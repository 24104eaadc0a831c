"""What an earlier release stored opens whole. If one of these fails, migrate: never rewrite a fixture."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from cache_core import BytesCodec, Cache, Namespace
from cache_core.stores import open_store
from tests.support.language import tiny
from tests.support.questions import asking
from text_cache import CachedLM, ResponseCache
from yoloe_cache import CachedYOLOE, bundled, load_prompt_embeddings
from yoloe_cache.encoder.encoders import Encoder

VERSION_1 = Path(__file__).with_name("version-1")
PROMPTS = {"round": ["red circle", "yellow circle"], "\u65b9": "blue square"}
ENTRIES = {
    "digests": 2,
    "embeddings": 3,
    "encoders": 1,
    "images": 1,
    "kv": 4,
    "own": 1,
    "reports": 2,
    "responses": 2,
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1 / "cache", tmp_path / "copy")


def test_every_entry_is_still_listed_and_large_values_are_read(folder):
    assert Cache(Namespace("own"), BytesCodec(), folder).get("large") == bytes(range(256)) * 300
    entries = {kind: usage.entries for kind, usage in open_store(folder).usage().items()}
    assert entries == ENTRIES


def test_embeddings_need_no_encoder_and_equal_the_npz(folder, monkeypatch):
    monkeypatch.delattr(Encoder, "encode")
    monkeypatch.setattr(bundled, "ENCODER", Path("absent.safetensors"))
    model = CachedYOLOE("shapes", cache=folder)
    model.set_classes(PROMPTS)
    now = load_prompt_embeddings(model.save_prompt_embeddings("now.npz"))
    then = load_prompt_embeddings(VERSION_1 / "classes.npz")
    assert (then.names, then.merged) == (["round", "round", "\u65b9"], True)
    assert then.fingerprint == now.fingerprint
    np.testing.assert_allclose(then.embeddings, now.embeddings, atol=1e-5)


def test_the_npz_detects():
    model = CachedYOLOE("shapes")
    model.load_prompt_embeddings(VERSION_1 / "classes.npz")
    (result,) = model.predict(bundled.PICTURE)
    assert {result.names[int(number)] for number in result.boxes.cls} == set(PROMPTS)


def test_images_and_kv_decode(folder):
    """Their keys follow the versions of the libraries that computed them, so a hit is not promised."""
    images = CachedYOLOE("shapes", cache=folder, cache_images=True).image_cache
    (features,) = images.get_many(images.keys()).values()
    assert max(features.size) == 64 and np.isfinite(features.boxes).all() and features.masks
    kv = CachedLM(tiny(), cache=folder).cache
    runs = kv.get_many(kv.keys()).values()
    tokens = [[], list(range(3, 35)), list(range(35, 43)), list(range(50, 58))]
    assert sorted(run.tokens.tolist() for run in runs) == tokens
    assert all(tensor.dtype == torch.float32 and tensor.any() for run in runs for tensor in run.tensors)


@pytest.mark.slow
def test_responses_hit_exactly_and_by_meaning_and_reports_hold(folder, monkeypatch):
    """Vectors belong to the model as sentence-transformers describes it, which its versions change."""
    description = VERSION_1.with_name("version-1-embedder.txt").read_text()
    monkeypatch.setattr("sentence_transformers.SentenceTransformer.__str__", lambda _: description)
    responses = ResponseCache(folder, semantic=True)
    assert responses.get(asking("How do I reset my password?"), salt="tenant").response == {
        "text": "Under Settings."
    }
    assert responses.get(asking("Calculate the sum of two and two")).response == "4"
    assert responses.get(asking("Steps to reset my password"), salt="tenant") is None
    assert responses.cache.stats.counters["refused: reported"] == 1
