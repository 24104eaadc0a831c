import pytest

from tests.support.language import tiny
from text_cache import CachedLM


@pytest.fixture
def lm():
    return CachedLM(tiny(), cache="memory://")
