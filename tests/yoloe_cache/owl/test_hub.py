"""Downloading a model by its name, from a mock of Hugging Face's hub."""

import hashlib
import http.server
import json
import os
import threading
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.support.processes import run_program
from yoloe_cache import Detector
from yoloe_cache.bundled import PICTURE

pytestmark = pytest.mark.slow
NAME, COMMIT = "someone/small-owl", "a" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        name = path.rpartition("/")[2]
        hub.requests.append((self.command, name))
        if NAME not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            files = [{"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in hub.files]
            self.answer(200, json.dumps(files).encode())
        elif path.startswith("/api/"):
            files = [{"rfilename": file} for file in hub.files]
            self.answer(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode())
        elif name in hub.refused and self.command == "GET":
            self.answer(403, b"")
        else:
            data = hub.files[name]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
            self.answer(200, data, headers, is_cut=self.command == "GET" and hub.cut.pop(name, False))

    do_HEAD = do_GET

    def answer(self, status, body, headers=None, is_cut=False):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model):
    """It serves the small model, which the test's cache has converted, so no process needs torch."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        files = {file.name: file.read_bytes() for file in model.iterdir()}
        server.hub = SimpleNamespace(files=files, requests=[], refused=set(), cut={})
        server.hub.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))},
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(Path("hub").absolute()),
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.hub
        server.shutdown()


def detect(hub, name=NAME, **variables):
    hub.requests.clear()
    arguments = "detect", PICTURE, "--model", name, "--classes", "bus", "--json"
    return run_program("yoloe-cache", *arguments, env=hub.environment | variables)


def fetched(hub):
    return {name for method, name in hub.requests if method == "GET"} & hub.files.keys()


def test_a_download_shows_progress_outlasts_a_cut_and_is_then_used_with_no_request(hub, model):
    needed, hub.cut["model.safetensors"] = set(hub.files), True
    hub.files |= {"pytorch_model.bin": b"the same again", "README.md": b"A card."}
    first, files = detect(hub, YOLO_OFFLINE="true"), fetched(hub)
    if first.returncode and version("huggingface-hub").startswith("1."):  # It leaves the retry to a new run.
        first = detect(hub, YOLO_OFFLINE="true")
    assert first.returncode == 0 and "100%" in first.stderr, first.stderr
    assert files == needed and not hub.cut
    scores = [found["confidence"] for found in json.loads(first.stdout)["detections"]]
    assert scores == pytest.approx(Detector(model).detect(PICTURE, ["bus"]).scores, abs=1e-3) and scores
    later = detect(hub)
    assert later.stdout == first.stdout and not hub.requests and later.stderr.count("\n") == 1


def test_a_download_that_failed_goes_on_with_the_files_that_it_lacks(hub):
    hub.refused = {"tokenizer.json"}
    failed = detect(hub)
    assert failed.returncode == 1 and "could not be downloaded" in failed.stderr.splitlines()[-1]
    hub.refused = set()
    assert detect(hub).returncode == 0 and fetched(hub) == {"tokenizer.json"}


def test_one_shard_is_not_taken_for_a_whole_download(hub):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    del hub.files["model.safetensors"]
    hub.files |= {name: name.encode() for name in (*shards, "model.safetensors.index.json")}
    hub.refused = {shards[1]}
    assert all("could not be downloaded" in detect(hub).stderr for _ in range(2))
    assert fetched(hub) == {shards[1]}


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    assert f"{NAME} is a model of the type 'gpt2'" in detect(hub).stderr.splitlines()[-1]
    assert fetched(hub) == {"config.json"}


def test_an_unknown_name_or_no_network_gets_one_line(hub):
    unknown, offline = detect(hub, "models/missing"), detect(hub, HF_HUB_OFFLINE="1")
    for done, cause in (unknown, "models/missing is no folder on this machine"), (offline, "HF_HUB_OFFLINE"):
        assert done.returncode == 1 and done.stderr.count("\n") == 1 and cause in done.stderr, done.stderr
    assert not hub.requests
