"""A real `yoloe-cache serve` on loopback, used as its page uses it."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import httpx2


class Served:
    def __init__(self, process, greeting):
        self.process, self.greeting = process, greeting
        self.http = httpx2.Client(
            base_url=re.search(r"http://[^/ ]+", greeting)[0], timeout=120, trust_env=False
        )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def call(self, method, path, body=None, **params):
        answer = self.http.request(method, f"/api/{path}", json=body, params=params or None)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def until(self, condition, seconds=300):
        state, deadline = self.call("GET", "state"), time.monotonic() + seconds
        while not condition(state):
            assert time.monotonic() < deadline, state
            state = self.call("GET", "state", after=state["version"])
        assert not state["problem"]
        return state

    def settled(self):
        return self.until(lambda state: state["scored"] == state["total"] and not state["teaching"])

    def pictures(self, limit=None, **params):
        ids = ",".join(self.call("GET", "ids", **params)["ids"][:limit])
        while True:  # Each answer waits a while for its pictures.
            pictures = self.call("GET", "pictures", ids=ids)["pictures"]
            if all(picture["ready"] for picture in pictures):
                return pictures

    def edit(self, picture, action, **fields):
        body = {"action": action, "seen": picture["boxes"], **fields}
        return self.call("POST", f"pictures/{picture['id']}/edits", body)["picture"]

    def export(self, *formats, only_finished=False):
        self.call("POST", "export", {"formats": formats, "only_finished": only_finished})
        return self.until(lambda state: not state["export"]["running"])["export"]


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "yoloe_cache.cli", "serve", "--port=0", *arguments]
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "a") as errors:  # noqa: PTH123
        process = subprocess.Popen(command, stderr=errors)
        try:
            said = ""
            while "Ctrl+C" not in (said := said + log.read()):
                assert process.poll() is None, said + log.read()
                time.sleep(0.02)
            served = Served(process, said)
            with served.http:
                yield served
            if process.poll() is None:
                process.terminate()
                assert process.wait(60) == 0
            assert "Traceback" not in log.read()
        finally:
            process.kill()
            process.wait()
