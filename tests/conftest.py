import gc
import os
import sys
import time

import pytest
from filelock import FileLock

from tests.support.hashing import remembering_hashlib

# Ultralytics reads these on import.
os.environ["YOLO_OFFLINE"] = "true"
os.environ["YOLO_AUTOINSTALL"] = "false"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Two workers run at once, and OpenMP's threads stall each other when they outnumber the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The workers' malloc keeps freed tensors' memory, since new pages are dear on a virtual machine.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of many child processes compiles our code.
gc.set_threshold(100_000)  # Each full collection walks all of torch and transformers.

HASHING_WEIGHTS = (
    "cache_core.digests",
    "text_cache.local.transformers.kv.fingerprint",
    "text_cache.responses.semantic.models",
    "yoloe_cache.upstream.networks",
)


@pytest.fixture(scope="session", autouse=True)
def _hashing_weights_once():
    with pytest.MonkeyPatch.context() as patch:
        for name in sys.modules.keys() & HASHING_WEIGHTS:
            patch.setattr(sys.modules[name], "hashlib", remembering_hashlib)
        yield


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """No test sees the user's cache, weights or current folder."""
    monkeypatch.setenv("PROMPT_CACHE_URL", str(tmp_path / "default-cache"))
    monkeypatch.setenv("YOLOE_CACHE_WEIGHTS", str(tmp_path / "default-weights"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def built_once(tmp_path_factory, worker_id):
    """Gives a folder that `build` has filled, once for all workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent

    def get(name, build):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / f"{name}.done").exists():
                (shared / name).mkdir(exist_ok=True)
                build(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return get


@pytest.fixture
def converting_once(built_once, monkeypatch):
    """Each test has an empty cache, but only the first pays for a checkpoint's conversion."""
    from yoloe_cache.network import conversion
    from yoloe_cache.upstream.networks import fingerprint_of

    convert = conversion.convert

    def remembered(checkpoint, name, without_nms, location=None):
        def build(folder):
            for file, data in convert(checkpoint, name, without_nms).items():
                (folder / file).write_bytes(data)

        weights = fingerprint_of(checkpoint.network).weights
        key = f"{name}-{weights[:16]}-{without_nms}-{bool(checkpoint.classes)}"
        return {file.name: file.read_bytes() for file in built_once(key, build).iterdir()}

    monkeypatch.setattr(conversion, "convert", remembered)
    return convert


@pytest.fixture(scope="session")
def _loaded():
    return {}


@pytest.fixture
def shared_models(monkeypatch, _loaded):
    """Real text models are loaded once for all tests that ask for this, so they must not change them."""
    from text_cache.local.transformers import loading
    from text_cache.responses.semantic import matcher

    def once(load):
        def remembered(*arguments):
            if (key := repr((load, arguments))) not in _loaded:
                _loaded[key] = load(*arguments)
            return _loaded[key]

        return remembered

    for module, name in ((loading, "load"), (matcher, "Embedder"), (matcher, "EntailmentModel")):
        monkeypatch.setattr(module, name, once(getattr(module, name)))


@pytest.fixture(scope="session")
def servers():
    """The helpers that start Redis. A test that asks for them is skipped without it, but never in CI."""
    from tests.support import servers

    if not servers.PROGRAM:
        (pytest.fail if os.environ.get("REQUIRE_REDIS") else pytest.skip)(servers.MISSING)
    return servers


@pytest.fixture(scope="session")
def _redis_server(servers):
    with servers.server() as server:
        yield server


@pytest.fixture(scope="session")
def _redis_cluster(servers):
    with servers.cluster() as nodes:
        yield nodes


@pytest.fixture
def redis_server(_redis_server):
    """An empty server that tests share, and so must not stop."""
    _redis_server.client.flushall()
    return _redis_server


@pytest.fixture
def redis_cluster(_redis_cluster):
    for node in _redis_cluster:
        node.client.flushall()
    return _redis_cluster


@pytest.fixture
def advance(monkeypatch):
    """Moves the clock forward by some seconds."""
    real, skipped = time.time, []
    monkeypatch.setattr(time, "time", lambda: real() + sum(skipped))
    return skipped.append
