"""Pools, forks and kills."""

import copy
import os
import pickle
import threading
import time
from pathlib import Path

import pytest

from cache_core import files
from cache_core.forks import ForkSafeLock, ForkSafeRLock
from tests.cache_core.test_disk import open_cache
from tests.support.processes import run_python

POOLS = """
import multiprocessing, operator, os, sys, threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from cache_core import *
from cache_core.forks import ForkSafeLock, ForkSafeRLock

cache = Cache(Namespace("things"), BytesCodec(), sys.argv[1], write_behind=True)
for method in ("fork", "spawn"):
    with multiprocessing.get_context(method).Pool(1) as pool:
        pool.starmap(cache.put, [(f"{method} {number}", b"x") for number in range(4)])
with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    pool.submit(cache.put, "executor", b"x").result()

locks, own, held = [ForkSafeLock(), ForkSafeRLock()], ForkSafeLock(), threading.Event()
def hold():
    for lock in [*locks, cache._lock, cache._stored._lock, cache._stored.backlog._draining]:
        lock.acquire()
    held.set()
    threading.Event().wait()
threading.Thread(target=hold, daemon=True).start()
held.wait()
with own:
    child = os.fork()
if not child:
    if all(lock.acquire(timeout=5) for lock in [*locks, own]):
        cache.put("child", b"x")
    os._exit(0)
os.waitpid(child, 0)
"""


@pytest.mark.slow
def test_workers_lose_no_write_and_inherit_no_held_lock(tmp_path):
    run_python(POOLS, tmp_path)
    pooled = [f"{method} {number}" for method in ("fork", "spawn") for number in range(4)]
    assert open_cache(tmp_path).keys() == ["child", "executor", *pooled]


@pytest.mark.parametrize("kind", [ForkSafeLock, ForkSafeRLock])
def test_a_copy_of_a_held_lock_is_free(kind):
    lock = kind()
    holder = threading.Thread(target=lock.acquire)
    holder.start()
    holder.join()
    assert not lock.acquire(blocking=False)
    for other in (copy.deepcopy(lock), pickle.loads(pickle.dumps(lock))):
        assert other.acquire(blocking=False)
        assert other.acquire(blocking=False) == (kind is ForkSafeRLock)


def test_only_abandoned_drafts_are_swept(monkeypatch):
    killed = """
        import os, pathlib
        from cache_core.files import replacing
        with replacing(pathlib.Path("a.npz")) as draft:
            draft.touch()
            os._exit(0)
    """
    run_python(killed)
    [dead] = Path().glob(".draft-*")
    old, fresh = Path(f".draft-{'0' * 16}.jpg"), Path(f".draft-00000000-999999999-{'1' * 16}.jpg")
    users = [Path(".draft-notes.txt"), Path(f".draft-{'0' * 16}.jpg.bak")]
    for file in (old, fresh, *users):
        file.touch()
    monkeypatch.setattr(files, "MAX_SWEEP_SHARE", float("inf"))
    with files.replacing(Path("slow.npz")) as live:
        live.touch()
        for file in (old, live, *users):
            os.utime(file, (0, time.time() - 2 * files.MAX_DRAFT_AGE_SECONDS))
        files.sweep_drafts(live.parent)
    assert not dead.exists()
    assert set(Path().iterdir()) == {fresh, *users, Path("slow.npz")}


def test_a_folder_is_not_listed_for_every_file(monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(files, "MAX_SWEEP_SHARE", 1e-9)
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(folder) or scandir(folder))
    for name in "abc":
        with files.replacing(Path(name)) as draft:
            draft.touch()
    assert len(listings) == 1
