import shutil
from functools import cache

import pytest

from tests.support import owl
from yoloe_cache import Detector


@pytest.fixture
def family():
    """Tests of what differs between the two families parametrize this."""
    return "owlvit"


@pytest.fixture
def model(family, built_once, tmp_path):
    """A small seeded checkpoint's folder, which the test's cache has converted. Don't change it."""

    def build(folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("YOLOE_CACHE_WEIGHTS", str(folder / "state/default-weights"))
            checkpoint = owl.write_checkpoint(folder / f"small-{family}", family)
            detector = Detector(checkpoint, "onnx", cache=folder / "open-cache")
            detector.vocabulary(["anything"])
        # SQLite deletes its log when the cache closes, which could be while another worker copies it.
        shutil.copytree(folder / "open-cache", folder / "state/default-cache")

    folder = built_once(family, build)
    shutil.copytree(folder / "state", tmp_path, dirs_exist_ok=True)
    return folder / f"small-{family}"


@pytest.fixture(scope="session")
def _oracles():
    return cache(owl.Oracle)


@pytest.fixture
def oracle(model, _oracles):
    return _oracles(model)
