"""`detect --ray` on a cluster of this machine."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.ray_cluster import ray_cluster, workers
from tests.support.videos import write_video
from tests.yoloe_cache.test_labelling import detect
from tests.yoloe_cache.test_resuming import contents, drawings, sources_of


@pytest.mark.skipif(not find_spec("ray"), reason="needs ray")
def test_a_job_that_loses_a_worker_writes_a_plain_runs_files_and_can_be_resumed():
    drawings(*(f"in/{number:02}.jpg" for number in range(40)))
    write_video("in/10.avi", 4)
    Path("in/20.png").write_text("damaged")
    Path("labels.yaml").write_text("round: [red circle, yellow circle]\nblue square:")
    job = "in", "--classes-file=labels.yaml", "--format=yolo-seg", "--format=coco", "--format=csv"
    job += ("--imgsz=320",)
    expected, _ = detect(*job, "--save-dir=plain", classes=None, status=1)
    with ray_cluster() as (address, environment, head):
        command = [
            sys.executable,
            "-m",
            "yoloe_cache.cli",
            "detect",
            *job,
            "--model=shapes",
            "--save-dir=out",
        ]
        with subprocess.Popen(
            [*command, "--ray", address], env=environment, stdout=subprocess.PIPE, text=True
        ) as driver:
            first = driver.stdout.readline()
            min(workers(head), key=lambda process: process.create_time()).kill()
            lines = [first, *driver.stdout]
    assert driver.returncode == 1 and len(lines) == len(expected) - 1
    assert contents("out") == contents("plain")
    assert sources_of(detect(*job, "--save-dir=out", "--resume", classes=None, status=1)) == ["in/20.png"]


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:1"])
def test_only_a_running_cluster_is_joined(address):
    drawings("a.jpg")
    assert "HOST:PORT or auto" in detect("a.jpg", "--ray", address, status=1)[1]
