"""In new interpreters, because the faults fork, and this one has torch's threads."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.stress import folders, outages
from tests.support import servers
from tests.support.processes import ROOT


def survive(faults):
    names = [fault.__name__ for fault in faults]
    command = [sys.executable, "-m", "tests.stress", "--quick", *names]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert all(f"{name}: passed" in done.stdout for name in names) and not done.stderr, done.stderr


@pytest.mark.slow
def test_the_cache_survives_every_fault(request):
    """Side by side, because they mostly wait."""
    with ThreadPoolExecutor(4) as pool:
        groups = [folders.FAULTS[::2], folders.FAULTS[1::2]]
        groups += [outages.FAULTS[::2], outages.FAULTS[1::2]] if servers.PROGRAM else []
        list(pool.map(survive, groups))
    request.getfixturevalue("servers")  # Without Redis, this says that its faults were skipped.
