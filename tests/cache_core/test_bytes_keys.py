"""A folder in which an earlier release stored keys that are bytes."""

import sqlite3
from contextlib import closing

import pytest

from cache_core import BytesCodec, Cache, Namespace
from cache_core.stores import open_store
from tests.cache_core.test_disk import index


@pytest.mark.parametrize("removal", ["prune", "clear the kind", "clear the namespace"])
def test_they_are_not_listed_and_can_be_removed(tmp_path, removal):
    things = Namespace("things", followed=True)
    Cache(things, BytesCodec(), tmp_path).put_many({"a": b"kept", "small": b"x", "large": bytes(100_000)})
    with closing(sqlite3.connect(index(tmp_path))) as db, db:
        db.execute("UPDATE entries SET key = CAST(x'ff' || key AS BLOB) WHERE key != 'a'")
    cache, store = Cache(things, BytesCodec(), tmp_path), open_store(tmp_path)
    assert (cache.keys(), cache.added(None)[0], cache.added("0")[0]) == (["a"], ["a"], ["a"])
    assert (cache.get("a"), store.usage()["things"].entries) == (b"kept", 3)
    if removal == "prune":
        store.prune("things", 0)
    elif removal == "clear the kind":
        store.clear("things")
    else:
        cache.clear()
    assert (store.usage()["things"].entries, cache.stats.errors) == (0, 0)
