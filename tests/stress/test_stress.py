"""In a new interpreter, because the faults fork, and this one has torch's threads."""

import subprocess
import sys

import pytest

from tests.stress import folders, outages
from tests.support.processes import ROOT


@pytest.mark.parametrize("fault", folders.FAULTS + outages.FAULTS, ids=lambda fault: fault.__name__)
def test_the_cache_survives(fault, request):
    if fault in outages.FAULTS:
        request.getfixturevalue("servers")
    command = [sys.executable, "-m", "tests.stress", "--quick", fault.__name__]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert f"{fault.__name__}: passed" in done.stdout and not done.stderr, done.stderr
