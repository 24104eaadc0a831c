import functools
import math
import os

import pytest
import torch

from tests.support.language import tiny
from tests.support.providers import provider
from text_cache import CachedLM, ResponseCache
from text_cache.local import rates


@pytest.fixture(autouse=True)
def _same_on_every_machine(monkeypatch):
    """Tiny models compute faster than a busy disk reads, and tests compare them on the CPU."""
    monkeypatch.setattr(rates, "TOLERATED_SECONDS", math.inf)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)


@pytest.fixture
def server():
    with provider() as server:
        yield server


@pytest.fixture
def responses():
    return ResponseCache()


@pytest.fixture
def lm():
    return CachedLM(tiny(), cache="memory://")


@pytest.fixture
def two_threads():
    """Torch's pool of threads, which a forked child must not wait for."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def gguf_files(tmp_path_factory):
    """A function that gives the path of a tiny seeded model. Tests share the files, and don't edit them."""
    if not os.environ.get("REQUIRE_LLAMA"):
        pytest.importorskip("llama_cpp")
        pytest.importorskip("gguf")
    from tests.support.gguf_files import write_tiny

    folder = tmp_path_factory.mktemp("gguf")

    @functools.cache
    def path_of(kind="llama", seed=0):
        return write_tiny(folder / f"{kind}-{seed}.gguf", kind, seed)

    return path_of


@pytest.fixture(scope="session")
def gguf_file(gguf_files):
    return gguf_files()
