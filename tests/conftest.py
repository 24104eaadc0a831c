import os
import time

import pytest

# Ultralytics reads these on import.
os.environ["YOLO_OFFLINE"] = "true"
os.environ["YOLO_AUTOINSTALL"] = "false"


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """No test sees the user's cache, weights or current folder."""
    monkeypatch.setenv("PROMPT_CACHE_URL", str(tmp_path / "default-cache"))
    monkeypatch.setenv("YOLOE_CACHE_WEIGHTS", str(tmp_path / "default-weights"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def advance(monkeypatch):
    """Moves the clock forward by some seconds."""
    real, skipped = time.time, []
    monkeypatch.setattr(time, "time", lambda: real() + sum(skipped))
    return skipped.append
