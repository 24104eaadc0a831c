import os
from functools import partial

import pytest
import torch

from tests.support import seeded
from tests.support.devices import on_a_stand_in
from yoloe_cache import CachedYOLOE, Detector
from yoloe_cache.encoder.conversion import PROBES
from yoloe_cache.encoder.encoders import Encoder
from yoloe_cache.network import loading
from yoloe_cache.runtimes import sessions


@pytest.fixture(autouse=True)
def quick_graphs(converting_once, monkeypatch):
    monkeypatch.setattr(sessions, "thread_count", lambda: 1)  # As for torch.


@pytest.fixture(scope="session", autouse=True)
def _detectors_default_to_the_cpu():
    """So that a test does the same on any machine. Those for a GPU ask for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_torch_has_gpu", lambda: False)
        yield


@pytest.fixture(autouse=True)
def exact_gpu(monkeypatch):
    """Stock and `CachedYOLOE` do take a GPU, where TF32 would move scores beyond the tests' tolerances."""
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        torch.cuda.init()  # This process keeps the GPU, and its children see none.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(params=["torch", "onnx", "openvino", "stand-in", "cuda"])
def on_each_runtime(request):
    """Opens a `Detector`."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if request.param == "stand-in":
        return on_a_stand_in
    runtime, device = ("torch", 0) if request.param == "cuda" else (request.param, "cpu")
    return partial(Detector, runtime=runtime, device=device)


@pytest.fixture(scope="session")
def full_size(built_once):
    """A folder of seeded full-size checkpoints and encoders, under the published names."""

    def build(folder):
        seeded.write_full_size_encoders(folder)
        for name in seeded.CHECKPOINTS:
            seeded.write_checkpoint(folder / name)

    return built_once("full-size", build)


@pytest.fixture
def in_full_size(full_size, monkeypatch):
    """Work in that folder, where stock finds the encoders too. Each is converted once for all tests."""
    monkeypatch.chdir(full_size)
    monkeypatch.setenv("YOLOE_CACHE_WEIGHTS", str(full_size / "converted"))


@pytest.fixture(scope="session")
def nano(built_once):
    name = "yoloe-11n-seg.pt"
    return built_once("nano", lambda folder: seeded.write_checkpoint(folder / name)) / name


@pytest.fixture
def checkpoint(nano, tmp_path):
    """A small checkpoint that asks for mobileclip_blt.ts, alone in a folder."""
    path = tmp_path / "models" / nano.name
    path.parent.mkdir()
    os.link(nano, path)
    return path


@pytest.fixture
def shapes():
    return CachedYOLOE("shapes")


@pytest.fixture
def passes(monkeypatch):
    """The names in each pass that an encoder makes, but for the check of a conversion."""
    seen, encode = [], Encoder.encode

    def recording(self, names, engine):
        if names is not PROBES:
            seen.append(list(names))
        return encode(self, names, engine)

    monkeypatch.setattr(Encoder, "encode", recording)
    return seen
