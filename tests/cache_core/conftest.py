import time

import pytest


@pytest.fixture
def advance(monkeypatch):
    """Moves the clock forward by some seconds."""
    real, skipped = time.time, []
    monkeypatch.setattr(time, "time", lambda: real() + sum(skipped))
    return skipped.append
