"""Every runtime keeps to the user's thread limit, and to a container's CPU quota."""

import os

import pytest

from tests.support.processes import run_python
from yoloe_cache.runtimes import threads

UNSET = {name: value for name, value in os.environ.items() if name != threads.VARIABLE}
MANY_CORES = "import os, psutil; psutil.cpu_count = lambda **_: 6; os.sched_getaffinity = lambda _: range(6)"
REPORT = """
import torch
from ultralytics.utils import torch_utils
from yoloe_cache import CachedYOLOE
from yoloe_cache.runtimes.threads import thread_count
print(thread_count(), torch.get_num_threads(), torch_utils.NUM_THREADS)
"""


def counts_after(code, **variables):
    """Return the threads of the graph runtimes, of torch, and of torch once Ultralytics chooses a device."""
    printed = run_python(f"{MANY_CORES}\n{code}\n{REPORT}", env=UNSET | variables)
    return [int(count) for count in printed.split()[-3:]]


@pytest.mark.slow
def test_a_limit_of_one_holds_if_ultralytics_came_first():
    assert counts_after("import ultralytics", OMP_NUM_THREADS="1") == [1, 1, 1]


@pytest.mark.slow
def test_a_limit_that_is_set_at_run_time_holds_as_in_a_ray_worker():
    code = "import yoloe_cache.detection.detector; os.environ['OMP_NUM_THREADS'] = '1'"
    code += "; import yoloe_cache.upstream"
    assert counts_after(code) == [1, 1, 1]


@pytest.mark.slow
def test_ultralytics_own_limit_is_not_taken_for_the_users():
    assert counts_after("import ultralytics")[:2] == [6, 6]


@pytest.mark.slow
def test_a_quota_limits_torch_too():
    code = """
import torch; torch.set_num_threads(6)
from yoloe_cache.runtimes import threads; threads.cpu_quota = lambda: 1
import yoloe_cache.upstream
"""
    assert counts_after(code) == [1, 1, 1]


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/a:b", {"pod/cpu.max": "300000 100000\n", "pod/a:b/cpu.max": "800000 100000\n"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/", version_1(".", 400000), 4),
        ("1:cpu:/job", version_1(".", -1) | version_1("job", 150000), 2),
        ("1:cpu:/", version_1(".", -1), 64),
        (None, {}, 64),
    ],
)
def test_a_quota_limits_the_default_and_not_a_request(groups, files, expected, tmp_path, monkeypatch):
    for name, text in (files | ({"own": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(threads, "GROUPS_FOLDER", tmp_path)
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    for given, count in {"": expected, "0": expected, "many": expected, "5": 5, " 5,2": 5}.items():
        monkeypatch.setenv(threads.VARIABLE, given)
        assert threads.thread_count() == count
