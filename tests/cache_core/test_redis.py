"""What is particular to a Redis server: round trips, others' keys, credentials, and outages."""

import logging
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import quote

import pytest
from redis.connection import Connection

from cache_core import Budget, BytesCodec, Cache, Namespace
from cache_core.metrics import CacheCollector
from cache_core.stores import open_store
from tests.cache_core.test_commands import run

VALUES = {str(number): bytes([number]) * 2000 for number in range(80)}
PASSWORD = "s3/cr@t?#"


def open_cache(url, kind="things", disk=None, **options):
    return Cache(Namespace(kind), BytesCodec(), url, budget=Budget(0, disk), **options)


def values_on(server):
    return server.client.keys("yoloe-cache:1:value:*")


def test_many_values_come_in_one_round_trip(redis_server, monkeypatch):
    cache = open_cache(redis_server.url)
    cache.put_many(small := dict.fromkeys(VALUES, b"x"))
    senders, send = [], Connection.send_packed_command

    def counting(*arguments, **options):
        senders.append(threading.current_thread())
        send(*arguments, **options)

    monkeypatch.setattr(Connection, "send_packed_command", counting)
    assert cache.peek_many(small)[0] == small
    assert senders.count(threading.current_thread()) == 1


@pytest.mark.filterwarnings("ignore:.*get_connection")  # redis-py 5 needs its argument.
def test_many_requests_at_once_are_no_outage(redis_server):
    cache = open_cache(redis_server.url)
    cache.put("a", b"x")
    with open_store(redis_server.url)._link.client() as client:
        busy = [client.connection_pool.get_connection("GET") for _ in range(150)]
        assert cache.get("a") == b"x"
        for connection in busy:
            client.connection_pool.release(connection)


@pytest.mark.parametrize("kind", ["redis_server", "redis_cluster"])
def test_the_script_is_sent_only_to_a_server_that_lacks_it(kind, request):
    nodes = request.getfixturevalue(kind)
    nodes = nodes if isinstance(nodes, list) else [nodes]
    cache = open_cache(nodes[0].url, disk=20_000)
    for node in nodes:
        node.client.script_flush()
        node.client.config_resetstat()
    for key, value in VALUES.items():
        cache.put(key, value)
    sent = [node.client.info("commandstats").get("cmdstat_eval", {"calls": 0})["calls"] for node in nodes]
    assert (sum(sent), sum(len(values_on(node)) for node in nodes), cache.stats.errors) == (1, 9, 0)


def test_a_missing_password_is_named_and_the_stores_size_is_unknown(servers, caplog):
    with servers.server(requirepass=PASSWORD) as server:
        metrics = {metric.name: metric for metric in CacheCollector(one=open_cache(server.url)).collect()}
    assert "needs a password" in caplog.text
    assert [sample.labels["tier"] for sample in metrics["prompt_cache_size_bytes"].samples] == ["hot"]


def test_a_cluster_spreads_values_and_serves_them_through_any_node(redis_cluster):
    open_cache(redis_cluster[0].url).put_many(VALUES)
    assert all(len(values_on(node)) > 10 for node in redis_cluster)
    assert open_cache(redis_cluster[2].url).peek_many(VALUES)[0] == VALUES


@pytest.mark.parametrize("kind", ["redis_server", "redis_cluster"])
def test_clear_touches_only_our_keys_and_prune_mends_the_ledger(kind, request):
    nodes = request.getfixturevalue(kind)
    nodes = nodes if isinstance(nodes, list) else [nodes]
    open_cache(nodes[0].url).put_many(VALUES)
    foreign = ["things", "yoloe-cache", "yoloe-cache:2:value:things:1", "session:1"]
    with open_store(nodes[0].url)._link.client() as client:
        for key in [*foreign, "yoloe-cache:1:value:things:1:0000000000000000:stray"]:
            client.set(key, "x")
        client.delete(next(key for key in values_on(nodes[0]) if b"stray" not in key))
        assert run("prune", "--cache", nodes[0].url).stdout == "Removed 2 entries.\n"
        assert run("clear", "--yes", "--cache", nodes[0].url).stdout == "Removed 79 entries.\n"
        assert all(map(client.get, foreign)) and not any(map(values_on, nodes))


def test_the_server_itself_expires_values_and_a_hit_renews_them(redis_server):
    open_cache(redis_server.url, ttl=100).put("a", b"x")
    [key] = values_on(redis_server)
    assert 90 < redis_server.client.ttl(key) <= 100
    cache = open_cache(redis_server.url, ttl=1000, sliding=True)
    cache.get("a")
    cache.flush()
    assert redis_server.client.ttl(key) > 900


def test_a_damaged_value_is_one_counted_miss(redis_server):
    cache = open_cache(redis_server.url)
    cache.put("a", b"value")
    redis_server.client.setrange(values_on(redis_server)[0], 18, "!")
    assert (cache.get("a"), cache.stats.errors, values_on(redis_server)) == (None, 1, [])
    cache.flush()


@pytest.mark.parametrize("part", ["used", "sizes", "totals"])
def test_the_budget_holds_again_after_the_server_evicted_part_of_the_ledger(redis_server, part):
    cache = open_cache(redis_server.url, disk=20_000)
    cache.put_many(VALUES)
    assert redis_server.client.delete(f"yoloe-cache:1:{{things}}:{part}")
    for key, value in VALUES.items():
        cache.put(f"new {key}", value)
    run("prune", "--cache", redis_server.url)
    assert len(values_on(redis_server)) == 9


def test_a_full_server_serves_hits_and_can_be_cleared(servers, caplog):
    with servers.server() as server:
        cache = open_cache(server.url)
        cache.put("a", b"x")
        server.client.config_set("maxmemory", 1)
        assert cache.get_or_compute_many(["a", "b"], lambda keys: [b"private"]) == [b"x", b"private"]
        assert cache.get("a") == b"x" and cache.keys() == ["a"]
        assert "maxmemory" in caplog.text and "private" not in caplog.text
        assert run("clear", "--yes", "--cache", server.url).stdout == "Removed 1 entries.\n"


def test_a_newer_format_is_left_untouched(servers):
    with servers.server() as server:
        server.client.set("yoloe-cache:format", 2)
        with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
            open_cache(server.url)
        assert "Upgrade" in run("clear", "--yes", "--cache", server.url).stderr
        assert server.client.keys() == [b"yoloe-cache:format"]


def test_use_starts_when_a_server_that_was_down_on_opening_comes_up(servers):
    with servers.server() as server:
        server.kill()
        cache = open_cache(server.url, disk=20_000)
        assert cache.get_or_compute_many(["a"], lambda keys: [b"x"]) == [b"x"] and cache.stats.errors
        server.start()
        servers.wait_until(lambda: cache.put_many(VALUES) or cache.get("79"))
        assert len(values_on(server)) == 9


def test_a_race_inside_redis_py_is_an_outage_like_any_other(servers, monkeypatch):
    def lose_the_race(*_, **__):
        raise RuntimeError("dictionary changed size during iteration")

    with servers.server() as server:
        cache = open_cache(server.url)
        cache.put("a", b"x")
        with monkeypatch.context() as patch:
            patch.setattr("redis.client.Pipeline.execute", lose_the_race)
            assert cache.get("a") is None and cache.stats.errors
        servers.wait_until(lambda: cache.get("a") == b"x")


def test_after_one_timeout_no_cache_of_the_process_asks_a_stalled_server(servers, monkeypatch):
    with servers.server() as server:
        url = f"{server.url}?socket_timeout=0.2"
        first, second = open_cache(url), open_cache(url, "others")
        server.stall()
        assert first.get("a") is None
        with monkeypatch.context() as patch:
            patch.setattr("redis.Redis.pipeline", None)
            second.put("b", b"x")
            assert second.get("b") is None
        server.resume()
        servers.wait_until(lambda: second.put("b", b"x") or second.get("b"))


@pytest.mark.parametrize(
    "address", [":{}@127.0.0.1:{}", "default:{}@127.0.0.1:{}/1", "127.0.0.1:{1}?password={0}"]
)
def test_a_password_works_and_is_never_shown(servers, caplog, address):
    caplog.set_level(logging.DEBUG)
    with servers.server(requirepass=PASSWORD) as server:
        url, wrong = ("redis://" + address.format(quote(p, ""), server.port) for p in (PASSWORD, "s3nope"))
        cache = open_cache(url)
        cache.put("a", b"x")
        assert cache.get("a") == b"x" and open_cache(wrong).get("a") is None
        commands = (["stats"], ["stats", "--json"], ["clear"])
        shown = [run(*words, "--cache", either).output for words in commands for either in (url, wrong)]
    assert cache.get("a") is None
    assert "things" in shown[0] and "invalid username-password" in shown[1]
    assert "s3" not in repr([shown, caplog.text, cache.stats])


@pytest.mark.parametrize(
    "url",
    [
        f"redis://:{PASSWORD}@127.0.0.1:1",
        "redis://127.0.0.1:1/s3@127.0.0.1",
        "redis://:s3@127.0.0.1:port",
        "redis://:s3@127.0.0.1:1?timout=1",
        "redis://:s3@127.0.0.1:1?decode_responses=True",
        "redis://:s3@127.0.0.1:1?protocol=3",
        "redis//:s3@127.0.0.1:1",
        ":s3@127.0.0.1:1",
        "127.0.0.1:1",
        "redis://",
        "redis+sentinel://:s3@127.0.0.1:1",
        "redis+sentinel://:s3@127.0.0.1:port/main",
        "redis+sentinel://:s3/x@127.0.0.1:1/main",
        Path("redis://:s3@127.0.0.1:1"),
    ],
)
def test_a_bad_address_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="Redis address") as caught:
        open_cache(url)
    assert "s3" not in str(caught.value) and caught.value.__context__ is None


def test_tls_needs_a_certificate_that_we_trust(servers):
    key, certificate = Path("key.pem").absolute(), Path("certificate.pem").absolute()
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    settings = {"tls_port": ..., "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
    with servers.server(**settings) as server:
        url = f"rediss://127.0.0.1:{server.second_port}"
        cache = open_cache(f"{url}?ssl_ca_certs={quote(str(certificate))}&socket_timeout=5")
        cache.put_many(VALUES)
        assert cache.get_many(VALUES) == VALUES and open_cache(url).get("1") is None
        cache.flush()


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cache_core.stores.redis", None)
    with pytest.raises(ValueError, match='"redis" extra'):
        open_cache("redis://127.0.0.1:1")
