"""A Ray cluster on loopback that contacts nobody."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import psutil

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: or 127.0.0.1 becomes the machine's address.
}
# Not `ray start`, whose cluster reports that it was told not to report. Its GPUs are only numbers to Ray.
HEAD = """
import sys, ray
context = ray.init(
    "local", num_cpus=2, num_gpus=2, resources={"TPU": 0}, object_store_memory=200_000_000,
    include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], log_to_driver=False,
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@contextmanager
def ray_cluster():
    """Yields its address, variables to add to a driver's, and the process that all its own descend from."""
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as home:  # Short, as a socket's path must be.
        # Without this file the head asks the clouds' metadata services where it is, even with reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment = QUIET | {"HOME": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token_hex()}
        with subprocess.Popen(
            [sys.executable, "-c", HEAD, home],
            env=os.environ | environment,
            cwd=home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            process = psutil.Process(head.pid)
            assert all(host.endswith("127.0.0.1") or host == "::1" for host in _listeners(process))
            yield address, environment, process


def _listeners(head):
    for process in head.children(recursive=True):
        with suppress(psutil.Error):
            sockets = getattr(process, "net_connections", None) or process.connections  # Before psutil 6.
            yield from (one.laddr.ip for one in sockets() if one.status == psutil.CONN_LISTEN)


def workers(head):
    for process in head.children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith("ray::MapWorker"):
                yield process
