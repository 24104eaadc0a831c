"""An image that the first release stored still skips the network."""

import shutil
from pathlib import Path

import pytest

from tests.support.detections import assert_equal
from yoloe_cache import Detector, bundled

VERSION_1 = Path(__file__).with_name("version-1")


@pytest.mark.slow
@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_it_hits_on_any_runtime(runtime, masks, converting_once):
    folder = shutil.copytree(VERSION_1 / "cache", "copy")
    caching, plain = (Detector("shapes", runtime, None, folder, on, device="cpu") for on in (True, False))
    call = {"classes": VERSION_1 / "classes.npz", "conf": 0.01, "masks": masks, "imgsz": 64}
    assert_equal(caching.detect(bundled.PICTURE, **call), plain.detect(bundled.PICTURE, **call))
    assert (caching.image_cache.stats.hits, caching.image_cache.stats.misses) == (1, 0)
