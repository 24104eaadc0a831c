import pytest
import torch

from tests.support.language import tiny
from tests.support.providers import provider
from text_cache import CachedLM, ResponseCache, loading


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
def _loaded():
    return {}


@pytest.fixture
def shared_models(monkeypatch, _loaded):
    """A real model in float32 is loaded once for all tests that ask for this, so they must not change it."""
    load = loading.load

    def load_once(name, options):
        if options != {"dtype": "float32"}:
            return load(name, options)
        if name not in _loaded:
            _loaded[name] = load(name, options)
        return _loaded[name]

    monkeypatch.setattr(loading, "load", load_once)
