"""Reading the address of a Redis server, or of the Sentinels that know it."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.connection import parse_url

SENTINEL_PORT = 26379
_CREDENTIALS = ("username", "password")


@dataclass(frozen=True)
class Address:
    options: dict[str, Any] = field(repr=False)
    sentinel_credentials: dict[str, str] = field(repr=False)
    sentinels: list[tuple[str, int]]
    service: str

    @property
    def passwords(self) -> list[str]:
        return [
            login["password"] for login in (self.options, self.sentinel_credentials) if login.get("password")
        ]

    def primary(self, defaults: dict[str, Any]) -> Any:
        """Return a client that asks the Sentinels for the primary whenever it connects."""
        options = defaults | self.options
        del options["host"]
        options["ssl"] = options.pop("connection_class", None) is not None
        shared = {name: value for name, value in options.items() if name.startswith(("ssl", "protocol"))}
        shared |= {name: options[name] for name in ("socket_timeout", "socket_connect_timeout", "retry")}
        sentinel: Any = redis.Sentinel(self.sentinels, sentinel_kwargs=shared | self.sentinel_credentials)
        return sentinel.master_for(self.service, **options)


def parse_address(url: str) -> Address:
    """Check an address here, because redis-py's own errors would quote parts of it."""
    is_sentinel = url.partition("://")[0].endswith("+sentinel")
    try:
        return _parsed(*_without_sentinels(url)) if is_sentinel else _parsed(url, [], "")
    except (ValueError, TypeError, redis.RedisError):
        pass
    form = "redis://user:password@host:6379/0"
    if is_sentinel:
        form = "redis+sentinel://user:password@host:26379,other:26379/service/0"
    raise ValueError(
        f"This Redis address can't be read. Write it as {form}, with any of "
        "/ ? # @ [ ] in the password percent-encoded, and after a ? only redis-py's options, "
        "other than decode_responses and protocol."
    )


def _without_sentinels(url: str) -> tuple[str, list[tuple[str, int]], str]:
    """Return a plain address with the primary's credentials and options, the Sentinels, and the service."""
    scheme, _, rest = url.partition("+sentinel://")
    authority, _, rest = rest.partition("/")
    credentials, at, hosts = authority.rpartition("@")
    path, _, query = rest.partition("?")
    service, _, database = path.partition("/")
    places = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    if not service or "@" in service or not all(place.hostname for place in places):
        raise ValueError
    sentinels = [(str(place.hostname), place.port or SENTINEL_PORT) for place in places]
    return f"{scheme}://{credentials}{at}primary/{database}?{query}", sentinels, unquote(service)


def _parsed(url: str, sentinels: list[tuple[str, int]], service: str) -> Address:
    parts, options = urlsplit(url), parse_url(url)  # type: ignore[no-untyped-call]
    is_whole = "@" not in parts.path + parts.query + parts.fragment
    has_place = parts.hostname and (parts.path.strip("/") or "0").isdecimal()
    if not (is_whole and has_place) or options.keys() & {"decode_responses", "protocol"}:
        raise ValueError
    given = [name for name in _CREDENTIALS if sentinels and f"sentinel_{name}" in options]
    credentials = {name: options.pop(f"sentinel_{name}") for name in given}
    redis.ConnectionPool(**options).make_connection()  # It tries the options, and connects to nothing.
    return Address(options, credentials, sentinels, service)
