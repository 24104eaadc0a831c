"""ONNX Runtime's optimised graphs in the cache give what a fresh session does."""

import gc
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from yoloe_cache import Detector
from yoloe_cache.bundled import PICTURE
from yoloe_cache.network.graph_backbone import GraphBackbone
from yoloe_cache.runtimes import onnx_runtime

IMAGE = cv2.resize(cv2.imread(str(PICTURE)), (160, 96))[None]


@pytest.fixture
def package(converting_once):
    return Detector("shapes", "onnx").model.package


@pytest.fixture
def optimised(monkeypatch, package):
    """The graphs that are optimised from now on."""
    graphs, optimise = [], onnx_runtime.optimise
    monkeypatch.setattr(onnx_runtime, "optimise", lambda graph: graphs.append(graph) or optimise(graph))
    return graphs


def outputs(backbone):
    features = backbone.with_masks(backbone.features(IMAGE)[0])
    return [features.boxes, *features.levels, *features.masks]


def assert_like_a_fresh_session(package, backbone=None):
    kept = outputs(backbone or GraphBackbone(package, "onnx", "kept"))
    for actual, expected in zip(kept, outputs(GraphBackbone(package, "onnx")), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_each_graph_is_optimised_once(package, optimised):
    assert_like_a_fresh_session(package)
    assert_like_a_fresh_session(package)
    assert len(optimised) == 2


def test_the_weights_live_as_long_as_the_session(package):
    outputs(GraphBackbone(package, "onnx", "kept"))
    outputs(backbone := GraphBackbone(package, "onnx", "kept"))
    gc.collect()
    _litter = [np.full(len(package.read("features.onnx")), 255, np.uint8) for _ in range(8)]
    assert_like_a_fresh_session(package, backbone)


def test_another_processor_or_release_optimises_for_itself(package, optimised, monkeypatch):
    assert_like_a_fresh_session(package)
    has_wide_vectors = onnx_runtime.__cpu_features__["AVX512F"]
    monkeypatch.setitem(onnx_runtime.__cpu_features__, "AVX512F", not has_wide_vectors)
    assert_like_a_fresh_session(package)
    monkeypatch.setattr(onnx_runtime.onnxruntime, "__version__", "99")
    assert_like_a_fresh_session(package)
    assert len(optimised) == 6


def test_a_damaged_graph_is_optimised_again(package, optimised):
    assert_like_a_fresh_session(package)
    largest = max(Path("kept").rglob("*.bin"), key=lambda file: file.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[-1000] ^= 1
    largest.write_bytes(data)
    assert_like_a_fresh_session(package)
    assert len(optimised) == 3


def test_it_runs_with_no_room_for_temporary_files(package, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "missing")
    assert_like_a_fresh_session(package)
    assert not list(Path("kept").rglob("*.bin"))
