"""What is particular to a cache folder: other processes, damage, and files that aren't ours."""

import multiprocessing
import os
import shutil
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from cache_core import Budget, BytesCodec, Cache, Namespace, backlog
from cache_core.digests import Digests
from cache_core.stores import buffers, open_store
from cache_core.stores.base import Record
from tests.support.processes import run_python

LARGE = bytes(range(256)) * 400
OPEN = """
import sys
from cache_core import *
cache = Cache(Namespace("things"), BytesCodec(), sys.argv[1], write_behind=True, budget=Budget(0, 2_000_000))
"""


def open_cache(folder, disk=None, **options):
    return Cache(Namespace("things"), BytesCodec(), folder, budget=Budget(0, disk), **options)


def index(folder):
    return folder / "prompt-cache" / "index.sqlite3"


def value_files(folder):
    return sorted(folder.glob("prompt-cache/values/*/*"))


def sql(folder, statement):
    with closing(sqlite3.connect(index(folder))) as db, db:
        return db.execute(statement).fetchall()


def leave_an_entry(folder):
    """As another process would: no connection stays open."""
    store = open_store(folder)
    store.write(Namespace("things"), {"a": Record(LARGE, None)}, {})
    del store
    assert not Path(f"{index(Path(folder))}-wal").exists()


def test_exit_drains_writes_behind(tmp_path):
    run_python(OPEN + "cache.put('a', b'x' * 100_000)", tmp_path)
    assert open_cache(tmp_path).get("a") == b"x" * 100_000


def test_a_full_backlog_makes_the_writer_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", len(LARGE) - 1)
    open_cache(tmp_path, write_behind=True).put("a", LARGE)
    assert len(value_files(tmp_path)) == 1


def test_large_values_are_checked_on_threads_and_a_damaged_one_is_one_miss(tmp_path, monkeypatch):
    values = {str(number): bytes([number]) * 1_000_000 for number in range(20)}
    open_cache(tmp_path).put_many(values)
    damaged = next(iter(value_files(tmp_path)))
    del values[str(damaged.read_bytes()[-1])]
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"x")
    threads = set()
    monkeypatch.setattr(buffers, "READERS", 4)
    monkeypatch.setattr(
        BytesCodec, "decode", lambda _, data: threads.add(threading.get_ident()) or bytes(data)
    )
    cache = open_cache(tmp_path)
    assert cache.get_many(map(str, range(20))) == values
    assert cache.stats.errors == 1 and threading.get_ident() not in threads


def test_large_values_are_read_while_the_interpreter_exits(tmp_path):
    open_cache(tmp_path).put_many(dict.fromkeys("ab", bytes(10_000_000)))
    code = """
import atexit, cache_core.stores.buffers
cache_core.stores.buffers.READERS = 4
atexit.register(lambda: print(len(cache.get_many('ab'))))
"""
    assert run_python(OPEN.replace("2_000_000", "None") + code, tmp_path).strip() == "2"


@pytest.mark.slow
def test_processes_share_a_new_folder_under_eviction(tmp_path):
    work = """
import random
value = lambda key: key.encode() * (int(key) * 1000)
for _ in range(150):
    keys = [str(random.randrange(100)) for _ in range(3)]
    assert cache.get_or_compute_many(keys, lambda missing: map(value, missing)) == list(map(value, keys))
    cache.flush()
print(cache.stats.errors)
"""
    with ThreadPoolExecutor(4) as pool:
        errors = list(pool.map(lambda _: int(run_python(OPEN + work, tmp_path)), range(4)))
    assert errors == [0] * 4
    [(size, files)] = sql(tmp_path, "SELECT sum(size), count(file) FROM entries")
    assert files == len(value_files(tmp_path))
    assert 1_000_000 < size == open_cache(tmp_path).stats.bytes <= 2_000_000


def test_a_forked_child_uses_its_parents_cache(tmp_path):
    cache = open_cache(tmp_path, write_behind=True)
    cache.put("parent", LARGE)
    cache.flush()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: cache.put("child", cache.get("parent"))
    )
    child.start()
    child.join(30)
    assert cache.get("child") == LARGE


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + b"!", lambda data: data[:9], lambda data: b""])
def test_a_damaged_file_is_one_counted_miss(tmp_path, caplog, damage):
    cache = open_cache(tmp_path)
    cache.put("a", LARGE)
    [file] = value_files(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    assert [cache.get("a"), cache.get("a")] == [None, None]
    assert cache.stats.errors == 1
    assert "checksum" in caplog.text
    assert value_files(tmp_path) == []


def test_a_value_under_the_wrong_key_is_a_miss(tmp_path):
    cache = open_cache(tmp_path)
    cache.put("a", b"for a")
    sql(tmp_path, "UPDATE entries SET key = 'b'")
    assert cache.get("b") is None


@pytest.mark.parametrize("content", [b"", b"no database" * 5000, None], ids=["empty", "garbled", "deleted"])
def test_a_lost_index_is_rebuilt(tmp_path, content):
    leave_an_entry(tmp_path)
    index(tmp_path).unlink()
    if content is not None:
        index(tmp_path).write_bytes(content)
    cache = open_cache(tmp_path)
    assert cache.get("a") is None
    cache.put("b", LARGE)
    assert open_cache(tmp_path).get("b") == LARGE
    assert len(value_files(tmp_path)) == 1


def test_a_deleted_folder_returns_for_a_write_but_not_for_a_read(tmp_path):
    cache = open_cache(tmp_path / "cache")
    cache.put("a", b"x")
    shutil.rmtree(tmp_path / "cache")
    assert cache.get("a") is None
    cache.flush()
    assert not (tmp_path / "cache").exists()
    cache.put("b", LARGE)
    assert open_cache(tmp_path / "cache").get("b") == LARGE
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700


def test_a_nearly_full_disk_gets_no_writes_but_serves_hits(tmp_path, monkeypatch, caplog):
    cache = open_cache(tmp_path)
    cache.put("a", b"x")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert cache.get_or_compute_many(["a", "b"], lambda keys: [LARGE]) == [b"x", LARGE]
    assert (cache.keys(), cache.stats.errors) == (["a"], 1)
    assert "nearly full" in caplog.text


def test_a_damaged_total_is_mended(tmp_path):
    cache = open_cache(tmp_path)
    cache.put("a", b"x")
    sql(tmp_path, "UPDATE kinds SET bytes = bytes + (1 << 40)")
    for key in "bc":
        cache.put(key, b"x")
    assert cache.get("c") == b"x"
    sql(tmp_path, "UPDATE kinds SET bytes = -1000")
    open_store(tmp_path).prune("things")
    assert cache.stats.bytes == 17


def test_clear_makes_room_on_a_disk_too_full_for_the_index(tmp_path):
    leave_an_entry(tmp_path)
    code = """
        import resource, shutil, sys, types
        from cache_core.stores import open_store
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        shutil.disk_usage = lambda path: types.SimpleNamespace(free=0)
        try:
            open_store(sys.argv[1]).clear("things")
        except OSError as error:
            print(error)
    """
    assert "disk I/O error" in run_python(code, tmp_path)
    assert value_files(tmp_path) == []
    assert open_cache(tmp_path).get("a") is None


def test_expired_entries_are_deleted_on_opening(tmp_path, advance):
    open_cache(tmp_path, ttl=10).put("a", LARGE)
    advance(11)
    assert open_cache(tmp_path).stats.tiers["disk"].entries == 0
    assert value_files(tmp_path) == []


def test_a_folder_remembers_its_budget(tmp_path):
    open_cache(tmp_path, disk="20GB")
    assert open_cache(tmp_path).stats.tiers["disk"].budget == 20 * 10**9


def test_a_newer_format_is_left_untouched(tmp_path):
    leave_an_entry(tmp_path)
    sql(tmp_path, "PRAGMA user_version = 99")
    before = index(tmp_path).read_bytes()
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        open_cache(tmp_path)
    assert index(tmp_path).read_bytes() == before


@pytest.mark.parametrize("name", ["a?b#c%20d", "größe 人"])
def test_a_folder_may_have_any_name(tmp_path, name):
    open_cache(tmp_path / name).put("a", b"x")
    assert index(tmp_path / name).exists()
    assert open_cache(name).get("a") == b"x"


def test_a_location_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        open_cache(tmp_path / "file")
    with pytest.raises(ValueError, match="not a ftp:// address"):
        open_cache("ftp://user:secret@127.0.0.1")


def test_a_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    file = tmp_path / "weights"
    file.write_bytes(b"first")
    digest, before = Digests(tmp_path).of_file(file), file.stat()
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert Digests(tmp_path).of_file(file) == digest
    (tmp_path / "new").write_bytes(b"other")
    os.utime(tmp_path / "new", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "new").replace(file)
    assert Digests(tmp_path).of_file(file) != digest
