"""Real Redis servers and clusters on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")
MISSING = "redis-server is not installed"


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(redis.RedisError):
            if condition():
                return
        assert time.monotonic() < deadline, "It didn't happen in time."
        time.sleep(0.005)


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class Server:
    def __init__(self, folder, settings, program=()):
        self.port, self.second_port = free_ports(2)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=settings.get("requirepass"), retry=None, protocol=2
        )
        settings = {"bind": "127.0.0.1", "port": self.port, "dir": folder, "save": "", **settings}
        self._command = [PROGRAM, *program]
        for name, value in settings.items():
            self._command += [f"--{name.replace('_', '-')}", str(self.second_port if value is ... else value)]

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self.client.ping)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def stall(self):
        os.kill(self._process.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self._process.pid, signal.SIGCONT)


@contextmanager
def server(sentinel_lines=None, **settings):
    """A setting of ... stands for a second free port. With `sentinel_lines`, the server is a Sentinel."""
    with tempfile.TemporaryDirectory() as folder:
        program = []
        if sentinel_lines:
            file = Path(folder, "sentinel.conf")
            file.write_text("".join(f"sentinel {line}\n" for line in sentinel_lines))
            program = [file, "--sentinel"]
        one = Server(folder, settings, program)
        try:
            one.start()
            yield one
        finally:
            one.kill()


@contextmanager
def replicated(**settings):
    """A primary, and a replica that has caught up with it."""
    with server(repl_diskless_sync_delay=0, **settings) as primary, server(**settings) as replica:
        replica.client.replicaof("127.0.0.1", primary.port)
        wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
        yield primary, replica


@contextmanager
def cluster(**settings):
    """Three primaries."""
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(server(cluster_enabled="yes", cluster_port=..., **settings)) for _ in range(3)
        ]
        for number, node in enumerate(nodes):
            command = node.client.execute_command
            command("CLUSTER", "ADDSLOTSRANGE", number * 16384 // 3, (number + 1) * 16384 // 3 - 1)
            command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, nodes[0].second_port)
        wait_until(lambda: is_formed(nodes))
        yield nodes


def is_formed(nodes):
    return all(b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in nodes)
