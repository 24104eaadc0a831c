"""A missing package's remedy suits the install at hand."""

import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from cache_core.installs import needing_extra
from yoloe_cache.cli import main


@pytest.mark.parametrize(
    ("is_slim", "extra", "remedy"),
    [
        (False, "openvino", 'extra: pip install ".[openvino]"'),
        (True, "openvino", 'extra: pip install "./slim[openvino]"'),
        (True, "semantic", 'pip uninstall yoloe-cache-slim, then pip install ".[semantic]"'),
    ],
)
def test_an_extra_is_added_to_the_install_at_hand(is_slim, extra, remedy, monkeypatch):
    if is_slim:
        Path("yoloe_cache_slim-1.dist-info").mkdir()
        Path("yoloe_cache_slim-1.dist-info/METADATA").write_text(
            "Name: yoloe-cache-slim\nProvides-Extra: openvino"
        )
        monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(ValueError) as raised, needing_extra(extra, "This"):
        raise ModuleNotFoundError(name="that")
    assert str(raised.value).startswith("This: that is not installed.") and remedy in str(raised.value)


def test_the_demo_names_the_full_install_before_it_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    done = CliRunner().invoke(main, ["demo"], catch_exceptions=False)
    assert done.exit_code == 1 and not done.stdout
    assert done.stderr.startswith("Error: The demo: ultralytics") and "yoloe-cache itself" in done.stderr
