"""The connection to a Redis or Valkey server or cluster, which is not waited for while it is down."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary, ref

import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from cache_core.forks import ResetOnFork
from cache_core.stores.base import NewerFormatError, StoreError
from cache_core.stores.locations import shown
from cache_core.stores.redis_address import parse_address

FORMAT_KEY, FORMAT_VERSION = "yoloe-cache:format", 1
TIMEOUT_SECONDS = 0.5  # Of silence, so a large value may take longer. The URL's own settings win.
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 2.0

# Older versions of redis-py raise a RuntimeError when two threads find a cluster's node down at once.
_FAILURES = (redis.RedisError, RedisClusterException, OSError, RuntimeError)
_links: WeakValueDictionary[str, "Link"] = WeakValueDictionary()
_inherited_clients: list[Any] = []  # Closing one could wait for a lock that a vanished thread holds.


def link_to(url: str) -> "Link":
    """Return the link that a process's caches share, so that only one waits to find a server down."""
    return _links.get(url) or _links.setdefault(url, Link(url))


class Link(ResetOnFork):
    """After a failure every call fails at once, until a thread of its own has reached the server again."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._address = parse_address(url)
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._client: Any = None
        self._outage: str | None = None

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            _inherited_clients.append(self._client)
            self._reset()

    @contextmanager
    def client(self) -> Iterator[Any]:
        """Yield the client. Errors are raised without their causes, whose text may repeat the password."""
        with self._lock:
            if self._outage is None and self._client is None:
                try:
                    self._client = self._checked(self._connect())
                except _FAILURES as error:
                    self._back_off(self._describe(error))
            problem, client = self._outage, self._client
        if problem is None:
            try:
                yield client
                return
            except _FAILURES as error:
                problem = self._describe(error)
                if not _is_refusal(error):
                    self._back_off(problem)
                elif isinstance(error, redis.ReadOnlyError) and isinstance(client, redis.Redis):
                    # After a failover, only a new connection follows the address to the new primary.
                    client.connection_pool.disconnect(inuse_connections=False)
        raise StoreError(problem)

    def _connect(self) -> Any:
        # redis-py's greeting stays on: without one, it takes a TLS session ticket for a stray reply.
        options: dict[str, Any] = {
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
            "socket_read_size": 2**18,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            "max_connections": 10_000,  # With the default of 100, a busy process would see an outage.
        }
        if self._address.sentinels:
            return self._address.primary(options)
        client: Any = redis.Redis.from_url(self._url, **options)
        if b"cluster" not in client.execute_command("HELLO"):
            return client
        client.close()
        return redis.RedisCluster.from_url(self._url, **options)

    def _checked(self, client: Any) -> Any:
        version = client.get(FORMAT_KEY) or b""
        if version.isdigit() and int(version) > FORMAT_VERSION:
            raise NewerFormatError(
                f"The cache at {shown(self._url)} has format {int(version)}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade yoloe-cache, or choose another server."
            )
        return client

    def _describe(self, error: Exception) -> str:
        if isinstance(error, redis.AuthenticationError) and not self._address.passwords:
            return f"{shown(self._url)}: the server needs a password, as in redis://:password@host"
        if isinstance(error, MasterNotFoundError):  # Its own text lists every option of every connection.
            return (
                f"{shown(self._url)}: no Sentinel names a primary for this service. "
                "Check its name, that a Sentinel is up, and any sentinel_password"
            )
        text = str(error)
        for password in self._address.passwords:
            text = text.replace(password, "***")
        return f"{shown(self._url)}: {text}"

    def _back_off(self, outage: str) -> None:
        with self._lock:
            if self._outage is None:
                with suppress(RuntimeError):  # No thread can start while the interpreter exits.
                    threading.Thread(target=_await_return, args=[ref(self)], daemon=True).start()
                self._outage = outage

    def _is_back(self) -> bool:
        try:
            # A cluster's client stays, because it knows more nodes than the URL does.
            client = self._client or self._connect()
            is_cluster = isinstance(client, redis.RedisCluster)
            client.ping(**({"target_nodes": redis.RedisCluster.PRIMARIES} if is_cluster else {}))
            self._checked(client)
        except (*_FAILURES, NewerFormatError):
            return False
        with self._lock:
            self._client, self._outage = client, None
        return True


def _await_return(weak_link: "ref[Link]") -> None:
    pause = MIN_PAUSE_SECONDS
    while True:
        time.sleep(pause)
        if (link := weak_link()) is None or link._is_back():
            return
        del link
        pause = min(2 * pause, MAX_PAUSE_SECONDS)


def _is_refusal(error: Exception) -> bool:
    """Tell whether the server refused a write, as a full or read-only one does while it serves hits."""
    return isinstance(error, redis.ResponseError) and not isinstance(error, redis.exceptions.ClusterError)
