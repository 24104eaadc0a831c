"""Redis servers that refuse, stop, or hand over to another."""

import logging
import socket

import pytest

from cache_core import Namespace
from cache_core.stores import open_store
from tests.cache_core.test_commands import run
from tests.cache_core.test_redis import open_cache, values_on


def test_a_refused_overwrite_takes_the_former_value_with_it(servers):
    with servers.server() as server:
        cache = open_cache(server.url)
        cache.put_many({"a": b"former", "b": b"kept"})
        server.client.config_set("maxmemory", 1)
        cache.put("a", b"new")
        assert open_store(server.url).keys(Namespace("things")) == ["b"]


def test_changes_during_an_outage_leave_no_former_value(servers):
    with servers.server() as server:
        cache, cleared = open_cache(server.url), open_cache(server.url, "others")
        cache.put_many(dict.fromkeys("abc", b"former"))
        cleared.put("a", b"former")
        server.client.save()
        server.kill()
        cache.put("a", b"new")
        cache.delete("b")
        cleared.clear()
        server.start()
        servers.wait_until(lambda: cache.peek_many("c")[0])
        assert open_cache(server.url).peek_many("abc")[0] == {"c": b"former"}
        servers.wait_until(lambda: len(values_on(server)) == 1)  # With no further call.


def test_writes_follow_an_address_that_moves_to_the_new_primary(servers, monkeypatch):
    with servers.server() as old, servers.server() as new:
        ports, resolve = [old.port], socket.getaddrinfo

        def resolving(host, port, *rest):
            return resolve("127.0.0.1", ports[-1] if host == "localhost" else port, *rest)

        monkeypatch.setattr(socket, "getaddrinfo", resolving)
        cache = open_cache("redis://localhost")
        cache.put("a", b"former")
        old.client.replicaof("127.0.0.1", new.port)
        ports.append(new.port)
        cache.put("a", b"refused")
        assert cache.get("a") is None
        cache.put("b", b"x")
        assert len(values_on(new)) == 1


@pytest.mark.slow
def test_sentinels_lead_to_the_primary_before_and_after_a_failover(servers, caplog):
    caplog.set_level(logging.DEBUG)
    with servers.replicated(requirepass="s3data", masterauth="s3data") as (primary, replica):
        lines = [f"monitor main 127.0.0.1 {primary.port} 1", "auth-pass main s3data"]
        with servers.server(lines, requirepass="s3watch") as sentinel:
            [unused] = servers.free_ports(1)
            hosts = f"127.0.0.1:{unused},127.0.0.1:{sentinel.port}"
            url = f"redis+sentinel://:s3data@{hosts}/main?sentinel_password=s3watch"
            cache = open_cache(url)
            cache.put("a", b"x")
            servers.wait_until(lambda: values_on(replica))
            servers.wait_until(lambda: sentinel.client.execute_command("SENTINEL", "FAILOVER", "main"))
            ask = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")
            servers.wait_until(lambda: int(sentinel.client.execute_command(*ask)[1]) == replica.port)
            primary.kill()
            servers.wait_until(lambda: cache.put("b", b"y") or cache.get("b"))
            assert cache.get("a") == b"x" and len(values_on(replica)) == 2
            shown = [run("stats", "--cache", one).output for one in (url, url.replace("main", "typo"))]
    assert "things" in shown[0] and "no Sentinel names a primary" in shown[1]
    assert "s3" not in repr([shown, caplog.text])
