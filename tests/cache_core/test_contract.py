"""What a `Cache` promises, over every store and both ways of writing."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from cache_core import ArrayCodec, Budget, BytesCodec, Cache, Namespace, make_key
from cache_core.stores import open_store
from cache_core.stores.base import Usage

THINGS = Namespace("things")
SETUPS = ["memory", "disk", "disk alone", "disk behind", "disk alone behind"]
SETUPS += ["redis", "redis alone", "redis alone behind", "cluster alone", "cluster behind"]


@pytest.fixture(params=SETUPS)
def setup(request):
    return request.param


@pytest.fixture
def location(setup, tmp_path, request):
    if "redis" in setup:
        return request.getfixturevalue("redis_server").url
    if "cluster" in setup:
        return request.getfixturevalue("redis_cluster")[0].url
    return "memory://" if setup == "memory" else tmp_path / "cache"


@pytest.fixture
def open_cache(setup, location):
    """Opens a cache. With "alone" there is no hot tier, so the store must do all the work."""
    opened = []

    def open_cache(namespace=THINGS, codec=None, limit=None, **options):
        budget = Budget(hot=0 if "alone" in setup else limit, disk=limit)
        options |= {"budget": budget, "write_behind": "behind" in setup}
        opened.append(Cache(namespace, codec or BytesCodec(), location, **options))
        return opened[-1]

    yield open_cache
    for cache in opened:  # Or their last uses would reach the server during the next test.
        cache.flush()


shared = pytest.mark.parametrize("setup", SETUPS[1:])
each_store = pytest.mark.parametrize("setup", ["disk behind", "redis alone", "cluster alone"])


@pytest.mark.slow
@pytest.mark.parametrize("value", [b"", b"small", bytes(range(256)) * 1000], ids=len)
def test_a_value_comes_back_before_and_after_flush(open_cache, value):
    cache = open_cache()
    assert cache.get("a") is None
    cache.put("a", b"former")
    cache.put("a", value)
    assert cache.get("a") == value
    cache.flush()
    assert cache.get_many(["b", "a", "a"]) == {"a": value}
    assert cache.keys() == ["a"]
    assert (cache.stats.hits, cache.stats.misses, cache.stats.hit_rate) == (2, 2, 0.5)


@pytest.mark.slow
def test_many_large_values_come_back_in_one_read(open_cache):
    values = {str(number): bytes([number]) * (1_000_000 + number) for number in range(20)}
    cache = open_cache()
    cache.put_many(values)
    cache.flush()
    assert cache.get_many(["absent", *values]) == values


def test_only_misses_are_computed_in_one_batch(open_cache):
    cache, batches = open_cache(), []

    def compute(keys):
        batches.append(keys)
        return [key.upper().encode() for key in keys]

    cache.put("b", b"cached")
    assert cache.get_or_compute_many(["c", "b", "a", "c"], compute) == [b"C", b"cached", b"A", b"C"]
    assert cache.get_or_compute_many(["a"], compute) == [b"A"]
    assert batches == [["c", "a"]]


def test_a_short_answer_stores_nothing(open_cache):
    cache = open_cache()
    with pytest.raises(ValueError, match="1 values for 2"):
        cache.get_or_compute_many(["a", "b"], lambda keys: [b"x"])
    assert cache.keys() == []


def test_concurrent_callers_compute_each_key_once(open_cache):
    cache, computed, start = open_cache(), [], threading.Barrier(8)

    def compute(keys):
        computed.extend(keys)
        threading.Event().wait(0.02)
        return [key.encode() for key in keys]

    def ask(first):
        keys = [str((first + i) % 10) for i in range(5)]
        start.wait()
        return cache.get_or_compute_many(keys, compute) == [key.encode() for key in keys]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(ask, range(8)))
    assert sorted(computed) == list("0123456789")
    assert (cache.stats.hits, cache.stats.misses) == (30, 10)


def test_a_waiter_survives_the_failure_of_the_one_it_waited_for(open_cache):
    cache, computing = open_cache(), threading.Event()

    def fail(keys):
        computing.set()
        threading.Event().wait(0.02)
        raise KeyError("broken")

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(cache.get_or_compute_many, ["a"], fail)
        computing.wait()
        assert cache.get_or_compute_many(["a"], lambda keys: [b"mine"]) == [b"mine"]
    assert isinstance(first.exception(), KeyError)


def test_a_computation_that_needs_its_own_key_fails_rather_than_hangs(open_cache):
    cache = open_cache()
    with pytest.raises(RuntimeError, match="key that it is computing"):
        cache.get_or_compute_many(["a"], lambda keys: cache.get_or_compute_many(keys, list))


@pytest.mark.parametrize("use", ["get_many", "touch"])
def test_the_least_recently_used_entry_goes_first(open_cache, use):
    cache = open_cache(limit=3500)
    cache.put_many(dict.fromkeys("abc", bytes(1000)))
    cache.flush()
    getattr(cache, use)(["a"])
    cache.put("d", bytes(1000))
    assert cache.keys() == ["a", "c", "d"]
    assert cache.stats.evictions >= 1
    assert 3000 <= cache.stats.bytes <= 3500


def test_an_oversized_value_displaces_only_its_own_key(open_cache):
    cache = open_cache(limit=1000)
    cache.put_many({"a": b"kept", "b": b"former"})
    cache.put("b", bytes(100_000))
    cache.flush()
    assert cache.get_many("ab") == {"a": b"kept"}


def test_a_use_never_shortens_a_life(open_cache, advance):
    cache = open_cache(ttl=100, sliding=True)
    cache.put_many({"a": b"x"}, ttl=1000)
    assert cache.get("a") == b"x"
    cache.flush()
    advance(500)
    assert cache.get("a") == b"x"


@pytest.mark.parametrize("sliding", [False, True])
def test_only_a_sliding_ttl_is_renewed_by_hits(open_cache, advance, sliding):
    cache = open_cache(ttl=100, sliding=sliding)
    cache.put("a", b"x")
    cache.flush()
    advance(60)
    assert cache.get("a") == b"x"
    cache.flush()
    advance(60)
    assert cache.get("a") == (b"x" if sliding else None)
    cache.flush()
    advance(101)
    cache.touch(["a"])
    cache.flush()
    assert cache.get("a") is None
    assert cache.keys() == []


def test_delete_and_clear_also_cancel_pending_writes(open_cache):
    cache = open_cache()
    cache.put_many({"a": b"1", "b": bytes(100_000), "c": b"3"})
    cache.delete("a")
    assert cache.keys() == ["b", "c"]
    cache.put("d", b"4")
    cache.clear()
    cache.flush()
    assert cache.get_many("abcd") == {}
    assert cache.stats.bytes == 0


def test_nobody_can_change_a_cached_array(open_cache):
    cache, array = open_cache(codec=ArrayCodec()), np.arange(4, dtype=np.float32)
    cache.put("a", array)
    array[:] = 9
    cache.flush()
    assert cache.get("a").tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):
        cache.get("a")[0] = 9


@shared
def test_namespaces_are_apart_and_kinds_have_their_own_budgets(open_cache):
    namespaces = [THINGS, Namespace("things", 2), Namespace("things", 1, "other weights")]
    for number, namespace in enumerate(namespaces):
        cache = open_cache(namespace)
        assert cache.get("a") is None
        cache.put("a", bytes([number]))
        cache.flush()
    cache.clear()
    flood = open_cache(Namespace("flood"), limit=5000)
    flood.put_many({str(i): bytes(1000) for i in range(50)})
    flood.flush()
    assert [open_cache(namespace).get("a") for namespace in namespaces] == [b"\0", b"\1", None]


@shared
def test_a_stored_entry_keeps_its_expiry_in_another_hot_tier(open_cache, advance):
    writer = open_cache(ttl=100)
    writer.put("a", b"x")
    writer.flush()
    advance(60)
    reader = open_cache(ttl=100)
    assert reader.get("a") == b"x"
    assert reader.stats.tiers["hot"].hits == 0
    advance(60)
    assert reader.get("a") is None


@each_store
def test_a_follower_is_told_of_each_new_key_once(open_cache):
    followed = Namespace("things", followed=True)
    writer, follower, other = (open_cache(one) for one in (followed, followed, replace(followed, version=2)))
    cursor = None
    for keys in ([], [str(number) for number in range(1100)], ["7", "new"], []):
        for cache, values in ((writer, dict.fromkeys(keys, b"x")), (other, {"other": b"x"})):
            cache.put_many(values)
            cache.touch(["1"])
            cache.flush()
        added, cursor = follower.added(cursor)
        assert sorted(added) == sorted(keys)


@pytest.mark.slow
@each_store
def test_a_store_counts_for_all_and_prunes_and_clears_by_kind(open_cache, location):
    for kind in ("things", "things", "others"):
        cache = open_cache(Namespace(kind))
        cache.get_or_compute_many([str(n) for n in range(1100)], lambda keys: [bytes(84)] * len(keys))
        cache.flush()
    store = open_store(location)
    assert store.usage()["things"] == Usage(1100, 110_000, 512_000_000, {"hits": 1100, "misses": 1100})
    assert (store.prune("things", 1000), store.clear("things")) == (1090, 10)
    assert (store.usage()["things"], store.usage()["others"].entries) == (Usage(0, 0, 512_000_000), 1100)


VERBS = [
    lambda cache, key: cache.put(key, b"x"),
    lambda cache, key: cache.get(key),
    lambda cache, key: cache.peek_many(["kept", key]),
    lambda cache, key: cache.get_or_compute_many([key], lambda keys: [b"x"]),
    lambda cache, key: cache.touch([key]),
    lambda cache, key: cache.delete(key),
    lambda cache, key: cache.get_many(["kept", key]),
    lambda cache, key: cache.delete_many(["kept", key]),
]


def test_a_mistake_is_named_and_costs_no_entry(open_cache):
    cache = open_cache()
    cache.put("kept", b"1")
    for key in (None, ["a"], {"k" * 100_000: 1}):
        for verb in VERBS:
            with pytest.raises(TypeError, match=r"^A key .{,150}$"):
                verb(cache, key)
    for counts in ({None: 1}, {"hits": None}, {"hits": "1"}, {"hits": 2**64}, {"hits": float("nan")}, None):
        with pytest.raises((TypeError, ValueError), match="count"):
            cache.count(counts)
    for cursor in (["1"], "soon", "9" * 30):
        with pytest.raises(ValueError, match="A cursor"):
            cache.added(cursor)
    for value in (None, "text"):
        with pytest.raises(TypeError, match=r"None|bytes"):
            cache.put_many({"new": b"2", "kept": value})
    cache.count({"numpy": np.int64(2)})
    assert (cache.keys(), cache.get("kept"), cache.stats.errors) == (["kept"], b"1", 0)


def test_only_valid_text_is_a_key_or_a_counters_name(open_cache):
    cache = open_cache()
    cache.put_many(kept := {"7": b"text", "kept": b"1"})
    verbs = [
        *VERBS,
        lambda cache, key: cache.put_many({"kept": b"2", key: b"x"}),
        lambda cache, name: cache.count({"7": 1, name: 1}),
    ]
    for verb in verbs:
        for key in (7, np.int64(7), 7.0, True, b"7", ("7",), object()):
            with pytest.raises(TypeError, match=f"is a string, not {type(key).__name__}"):
                verb(cache, key)
        for key, cause in (("\udc80", "surrogate"), ("k" * (2**24 + 1), "at most")):
            with pytest.raises(ValueError, match=cause):
                verb(cache, key)
    stats = cache.stats
    assert (stats.hits, stats.misses, stats.errors, stats.counters) == (0, 0, 0, {})
    assert cache.get_many(cache.keys()) == kept
    assert cache.get(np.str_("7")) == b"text"


@each_store
def test_a_count_may_be_a_fraction(open_cache, location):
    writer = open_cache()
    writer.count({"seconds": np.float32(1.75)})
    assert writer.stats.counters == {"seconds": 1.75}
    assert writer.shared_counters() == {"seconds": 2 if "://" in str(location) else 1.75}


@each_store
def test_any_text_is_a_key_and_any_size_a_budget(open_cache):
    values = {key: key[-1:].encode() for key in ("", "a\0b", "a\0c", "*{", "k" * 1_000_000)}
    namespace = Namespace("things", fingerprint="caf\udce9.pt")
    cache = open_cache(namespace, limit=10**30)
    cache.put_many(values)
    assert cache.keys() == sorted(values)
    assert open_cache(namespace).get_many(values) == values


class Picky(BytesCodec):
    def encode(self, value):
        if value == b"refused":
            raise ValueError("k" * 1_000_000)
        return None if value == b"garbled" else value


@shared
def test_a_value_that_cant_be_encoded_takes_the_former_one_with_it(open_cache, location, caplog):
    cache = open_cache(codec=Picky())
    cache.put_many(dict.fromkeys("abc", b"former"))
    cache.flush()
    cache.put_many({"a": b"refused", "b": b"garbled", "c": b"new"})
    cache.flush()
    assert open_store(location).keys(THINGS) == ["c"]
    assert open_cache().get_many("abc") == {"c": b"new"}
    assert cache.stats.errors == 2 and len(caplog.text) < 2000


class Labelled(Cache):
    def __init__(self, label):
        super().__init__(THINGS, BytesCodec(), budget=Budget(hot=1234), write_behind=True)
        self.label = label


def test_a_used_cache_is_shared_by_a_copy_and_reopened_by_a_pickle(monkeypatch):
    cache = Labelled("mine")
    cache.put("a", b"x")
    assert copy.deepcopy([cache])[0] is cache is copy.copy(cache)
    monkeypatch.setenv("PROMPT_CACHE_URL", "memory://")
    other = pickle.loads(pickle.dumps(cache))
    hot = other.stats.tiers["hot"]
    assert (type(other), other.label, hot.budget, hot.entries) == (Labelled, "mine", 1234, 0)
    assert other.get("a") == b"x"


def test_keys_are_stable_and_keep_parts_apart():
    assert make_key("ab", "c") != make_key("a", "bc")
    assert make_key("é") == make_key("é".encode())
    assert make_key("") == "af5570f5a1810b7af78caf4bc70a660f0df51e42baf91d4de5b2328de0e83dfc"


@pytest.mark.parametrize(("text", "size"), [(7, 7), ("512MB", 512e6), ("1.5 GiB", 1.5 * 2**30), ("2k", 2000)])
def test_sizes_are_read_as_typed(text, size):
    assert Budget(hot=text).hot == size


@pytest.mark.parametrize("text", [-1, "much", "1,5GB", ""])
def test_a_bad_size_is_refused(text):
    with pytest.raises(ValueError, match="not a size"):
        Budget(disk=text)
