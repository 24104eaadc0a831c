"""A cache folder that is full, busy, forbidden or on Windows, and what stays on its disk."""

import os
import random
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path, PurePosixPath, PureWindowsPath

import psutil
import pytest

from cache_core import BytesCodec, Cache, Namespace, make_key
from cache_core.stores import disk, edits, open_store
from cache_core.stores import index as index_module
from tests.cache_core.test_commands import run
from tests.cache_core.test_disk import LARGE, index, open_cache, sql

THINGS = Namespace("things")


def bytes_on_disk(folder):
    sql(folder, "PRAGMA wal_checkpoint(TRUNCATE)")
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_an_overwrite_on_a_full_disk_takes_the_former_value_with_it(tmp_path, monkeypatch):
    cache = open_cache(tmp_path)
    cache.put_many({"a": b"former", "b": LARGE, "c": b"kept"})
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    cache.put_many({"a": b"new", "b": b"new"})
    assert sql(tmp_path, "SELECT key FROM entries") == [("c",)]


@pytest.mark.parametrize("change", [lambda cache: cache.put("a", b"new"), lambda cache: cache.delete("a")])
def test_a_change_that_a_busy_index_refuses_hides_the_former_value_from_all(tmp_path, monkeypatch, change):
    monkeypatch.setattr(index_module, "BUSY_SECONDS", 0.02)
    cache = open_cache(tmp_path)
    cache.put_many({"a": b"former", "b": b"kept"})
    with closing(sqlite3.connect(index(tmp_path))) as other:
        other.execute("BEGIN IMMEDIATE")
        change(cache)
        assert cache.get("a") is None and cache.stats.errors
        assert list(open_store(tmp_path).read(THINGS, ["a", "b"])) == ["b"]  # As another process reads.
    cache.put("a", b"newer")
    assert cache.get("a") == b"newer" and not list(tmp_path.rglob("*.deleted"))


def test_a_refused_clear_is_made_up_for(tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "BUSY_SECONDS", 0.02)
    cache = open_cache(tmp_path)
    cache.put("a", b"former")
    with closing(sqlite3.connect(index(tmp_path))) as other:
        other.execute("BEGIN IMMEDIATE")
        cache.clear()
        assert cache.get("a") is None
    cache.put("b", b"new")
    assert sql(tmp_path, "SELECT key FROM entries") == [("b",)]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["delete", "clear", "clear command", "prune command"])
def test_deleted_text_is_gone_from_the_disk(tmp_path, way):
    chance = random.Random(0)
    secrets, others = open_cache(tmp_path), Cache(Namespace("others"), BytesCodec(), tmp_path)
    for _ in range(300):  # Overwrites move rows between pages.
        key = make_key(str(chance.randrange(100)))
        secrets.put(f"private {key}", b"private" * chance.choice([5, 50, 300, 3000]))
        others.put(key, bytes(chance.randrange(2000)))
    if way == "delete":
        for key in secrets.keys():  # noqa: SIM118 (no dict)
            secrets.delete(key)
    elif way == "clear":
        secrets.clear()
    else:
        words = ["clear", "--yes"] if way == "clear command" else ["prune", "--max-size", 0]
        run(*words, "--kind", "things", "--cache", tmp_path)
    assert not [file.name for file in tmp_path.rglob("*.*") if b"private" in file.read_bytes()]
    assert len(others.keys()) > 90


@pytest.mark.slow
@pytest.mark.parametrize("size", [100, 2176, 9000])
def test_a_budget_counts_keys_indexes_and_half_empty_pages(tmp_path, size):
    cache, budget = open_cache(tmp_path, disk=2_000_000, ttl=3600), 2_000_000
    count = budget // (size + 200) // 4
    for batch in range(8):
        keys = [make_key(f"{batch} {number}") for number in range(count)]
        cache.put_many(dict.fromkeys(keys, bytes(size)))
        cache.touch(cache.keys()[::5])  # These pin their pages.
    assert 0.9 * budget < cache.stats.bytes <= budget
    assert bytes_on_disk(tmp_path) < budget + 400_000


def test_a_folder_filled_by_values_alone_opens_whole_and_shrinks_on_a_write(tmp_path):
    open_cache(tmp_path).put_many({make_key(str(number)): bytes(84) for number in range(5000)})
    for part in ("TRIGGER footprint_insert", "TRIGGER footprint_delete", "TABLE footprints"):
        sql(tmp_path, f"DROP {part}")
    sql(tmp_path, "UPDATE kinds SET budget = bytes")
    assert open_store(tmp_path).usage()["things"].bytes == 500_000
    cache = open_cache(tmp_path, disk=500_000)
    assert len(cache.get_many(cache.keys())) == len(cache.keys()) == 5000
    open_store(tmp_path).prune("things")
    assert bytes_on_disk(tmp_path) < 900_000


@pytest.mark.parametrize("job", ["prune", "clear", "namespace", "expiry", "budget"])
def test_others_write_between_the_slices_of_a_long_deletion(tmp_path, monkeypatch, advance, job):
    cache, other = open_cache(tmp_path, ttl=100), Cache(Namespace("others"), BytesCodec(), tmp_path)
    cache.put_many({str(number): b"x" for number in range(100)})
    monkeypatch.setattr(edits, "SLICE_SECONDS", 0)
    monkeypatch.setattr(edits, "ROWS_AT_ONCE", 10)
    written = []

    def write_during_the_pause(seconds):
        if sys._getframe(1).f_globals is vars(disk):
            written.append(str(len(written)))
            other.put(written[-1], b"x")
        else:
            sleep(seconds)

    sleep = disk.time.sleep
    monkeypatch.setattr(disk.time, "sleep", write_during_the_pause)
    {
        "prune": lambda: open_store(tmp_path).prune("things", 0),
        "clear": lambda: open_store(tmp_path).clear("things"),
        "namespace": cache.clear,
        "expiry": lambda: advance(101) or open_cache(tmp_path),
        "budget": lambda: open_cache(tmp_path, disk=0),
    }[job]()
    assert cache.stats.tiers["disk"].entries == 0
    assert other.stats.tiers["disk"].entries == len(written) >= 4


@pytest.mark.parametrize("part", ["cache", "cache/prompt-cache", "cache/prompt-cache/index.sqlite3"])
def test_a_forbidden_folder_is_not_called_empty(tmp_path_factory, monkeypatch, part):
    folder = tmp_path_factory.mktemp("forbidden")
    open_store(folder / "cache").open(THINGS, None)
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    (folder / part).chmod(0)
    is_root = os.getuid() == 0
    if is_root:  # Permissions don't bind root.
        os.setresuid(65534, 65534, 0)
    try:
        result = run("stats", "--cache", folder / "cache")
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
        (folder / part).chmod(0o700)
    assert result.exit_code == 1 and "Permission denied" in result.stderr


def test_a_damaged_index_is_replaced_where_open_files_cant_be_unlinked(tmp_path, monkeypatch):
    def unlink_as_on_windows(path, missing_ok=False):
        if any(file.path == str(path) for file in psutil.Process().open_files()):
            raise PermissionError(13, "The file is being used by another process")
        unlink(path, missing_ok)

    cache, idle, unlink = open_cache(tmp_path), open_cache(tmp_path), Path.unlink
    assert cache.peek_many("a") == idle.peek_many("a")
    monkeypatch.setattr(Path, "unlink", unlink_as_on_windows)
    sql(tmp_path, "DROP TABLE counters")
    cache.put("lost", b"x")
    cache.put("a", b"x")
    assert (idle.get("a"), cache.stats.errors) == (b"x", 1)


def test_sqlite_opens_the_uri_of_a_windows_share(tmp_path):
    assert index_module.sqlite_uri(PureWindowsPath(r"C:\a b\i")) == "file:///C:/a%20b/i"
    assert index_module.sqlite_uri(PureWindowsPath(r"\\nas\share\i")) == "file:////nas/share/i"
    # Here //tmp/x is /tmp/x, so SQLite's own parser can be tried.
    share = PureWindowsPath(f"/{PurePosixPath(tmp_path)}/index")
    sqlite3.connect(index_module.sqlite_uri(share), uri=True).close()
    assert (tmp_path / "index").exists()
