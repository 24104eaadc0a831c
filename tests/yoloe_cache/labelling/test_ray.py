"""`detect --ray` and `index --ray` on a cluster of this machine."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.processes import run_program, run_python
from tests.support.ray_cluster import ray_cluster, workers
from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_labelling import detect
from tests.yoloe_cache.labelling.test_resuming import contents, drawings, sources_of
from yoloe_cache import PhotoIndex
from yoloe_cache.media.cluster import worker_device


@pytest.fixture(scope="module")
def cluster():
    if not find_spec("ray"):
        pytest.skip("needs ray")
    with ray_cluster() as running:
        yield running


@pytest.mark.slow
def test_a_job_that_loses_a_worker_writes_a_plain_runs_files_and_can_be_resumed(cluster):
    drawings(*(f"in/{number:02}.jpg" for number in range(40)))
    write_video("in/10.avi", 4)
    Path("in/20.png").write_text("damaged")
    Path("labels.yaml").write_text("round: [red circle, yellow circle]\nblue square:")
    job = "in", "--classes-file=labels.yaml", "--format=yolo-seg", "--format=coco", "--format=csv"
    job += ("--imgsz=320",)
    expected, _ = detect(*job, "--save-dir=plain", classes=None, status=1)
    address, environment, head = cluster
    command = [sys.executable, "-m", "yoloe_cache.cli", "detect", *job, "--model=shapes", "--save-dir=out"]
    with subprocess.Popen(
        [*command, "--ray", address], env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as driver:
        first = driver.stdout.readline()
        min(workers(head), key=lambda process: process.create_time()).kill()
        lines = [first, *driver.stdout]
    assert driver.returncode == 1 and len(lines) == len(expected) - 1
    assert contents("out") == contents("plain")
    assert sources_of(detect(*job, "--save-dir=out", "--resume", classes=None, status=1)) == ["in/20.png"]


@pytest.mark.slow
def test_a_cluster_makes_the_same_index(cluster):
    drawings("in/a.jpg", "in/b.jpg")
    write_video("in/v.avi", 2)
    PhotoIndex("plain", "shapes").update("in")  # First, so that the command finds the model converted.
    address, environment, _ = cluster
    job = "index", "in", "--index=spread", "--model=shapes", f"--ray={address}"
    assert "Indexed: 3 " in run_program("yoloe-cache", *job, env=os.environ | environment).stderr
    spread, plain = (
        {(one.path, one.frame): one.score for one in PhotoIndex(folder).search(["red circle"])}
        for folder in ("spread", "plain")
    )
    assert spread == pytest.approx(plain, abs=1e-3) and len(plain) == 4


@pytest.mark.slow
def test_a_worker_runs_on_the_device_that_ray_gave_it(cluster):
    code = """
        import os, sys, types
        from yoloe_cache.media.cluster import spread, worker_device
        def start():
            return lambda _: [(worker_device("1"), os.environ.get("CUDA_VISIBLE_DEVICES") or None)]
        for gpus in (0, 1):
            print(*next(spread(sys.argv[1], [types.SimpleNamespace(is_video=False)], start, gpus)))
    """
    address, environment, _ = cluster
    cpu, _, gpu, visible = run_python(code, address, env=os.environ | environment).split()[-4:]
    assert (cpu, gpu) == ("cpu", "cuda:0") and visible in ("0", "1")


@pytest.mark.parametrize(
    ("asked", "given", "visible", "expected"),
    [
        ("cuda:1", "3", "3", "cuda:0"),
        ("0,1", "GPU-1f", "GPU-1f", "cuda:0"),
        (0, "5", "4,5", "cuda:1"),
        (0, 2, "", "cuda:2"),
        ("mps", 0, "", "mps"),
    ],
)
def test_a_gpu_is_numbered_as_torch_sees_it(asked, given, visible, expected, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("ray"), "get_gpu_ids", lambda: [given])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert worker_device(asked) == expected


@pytest.mark.slow
@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:1"])
def test_only_a_running_cluster_is_joined(address):
    drawings("a.jpg")
    assert "HOST:PORT or auto" in detect("a.jpg", "--ray", address, status=1)[1]
