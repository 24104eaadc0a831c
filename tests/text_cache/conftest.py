import pytest
import torch

from tests.support.language import tiny
from tests.support.providers import provider
from text_cache import CachedLM, ResponseCache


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
