"""A store on a Redis or Valkey server or cluster.

Each value is a key of its own, so values spread over a cluster and small ones come in one round trip. A
ledger for each kind keeps the order of use and the sizes, so that one kind's traffic doesn't evict another's
entries. A value is written before the ledger lists it, so a killed process leaves at worst a value that
`prune` sweeps.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha1
from importlib.resources import files
from itertools import islice
from typing import Any, TypeVar

from redis.exceptions import NoScriptError

from cache_core.budget import MAX_BYTES
from cache_core.keys import Namespace, make_key
from cache_core.stores.base import Record, Store, Usage
from cache_core.stores.buffers import buffers_for
from cache_core.stores.redis_link import FORMAT_KEY, FORMAT_VERSION, link_to

PREFIX = f"yoloe-cache:{FORMAT_VERSION}:"
VALUES, KINDS = f"{PREFIX}value:", f"{PREFIX}kinds"
LEDGER_PARTS = ("used", "sizes", "expiries", "added", "totals", "counters")
LEDGER_SCRIPT = (files("cache_core.stores") / "ledger.lua").read_text()
LEDGER_SHA = sha1(LEDGER_SCRIPT.encode(), usedforsecurity=False).hexdigest()

MAX_VALUE_BYTES = 512 * 2**20  # Redis's own limit.
ENTRIES_AT_ONCE = 1000  # The server serves nobody else while the script runs.
# A server copies all that was asked into its own memory before it answers, so large values come in parts.
READ_BYTES = 4 * 2**20
_SMALL_VALUE = ("GETRANGE", 0, 16 * 1024 - 1)

T = TypeVar("T")
Change = dict[str, object]  # Numbers are strings in it, because Lua would round them.


class RedisStore(Store):
    name = "redis"

    def __init__(self, url: str) -> None:
        self.location = url
        self._link = link_to(url)
        self._given_budgets: dict[str, int | None] = {}  # To set again if the server loses them.
        self._budgets: dict[str, int] = {}

    def open(self, namespace: Namespace, budget: int | None) -> None:
        self._given_budgets[namespace.kind] = budget
        self.write(namespace, {}, {})

    def read(self, namespace: Namespace, keys: Sequence[str]) -> dict[str, Record]:
        prefix, questions = VALUES + _entry_prefix(namespace), (("STRLEN",), ("PEXPIRETIME",), _SMALL_VALUE)
        records, large = {}, {}
        with self._link.client() as client:
            replies = _run(client, ((name, prefix + key, *rest) for key in keys for name, *rest in questions))
            for key, size, expiry, data in zip(keys, replies[::3], replies[1::3], replies[2::3], strict=True):
                if size and data and _is_live(expiry):
                    records[key] = Record(data, None if expiry == -1 else expiry / 1000)
                    if size > len(data):
                        large[key] = size
            buffers = dict(zip(large, buffers_for(list(large.values())), strict=True))
            for batch in _within_read_bytes(large):
                values = _run(client, (("GET", prefix + key) for key in batch))
                for key, data in zip(batch, values, strict=True):
                    expires = records.pop(key).expires
                    if data is not None and len(data) == large[key]:  # Or it has gone, or been replaced.
                        buffers[key][:] = data
                        records[key] = Record(buffers[key], expires)
        return records

    def write(self, namespace: Namespace, records: Mapping[str, Record], counts: Mapping[str, int]) -> int:
        kind, prefix, evictions = namespace.kind, _entry_prefix(namespace), 0
        settings: Change = {
            "default_budget": str(int(min(namespace.default_disk_bytes, MAX_BYTES))),
            "followed": namespace.followed,
        }
        if (budget := self._given_budgets.get(kind)) is not None:
            settings["budget"] = str(budget)
        largest = min(self._budgets.get(kind, MAX_VALUE_BYTES), MAX_VALUE_BYTES)
        with self._link.client() as client:
            for batch in list(_batches(records.items())) or [[]]:
                steps = [_step(prefix + key, record, largest) for key, record in batch]
                commands = [command for command, _ in steps]
                commands += [("SADD", KINDS, kind), ("SET", FORMAT_KEY, FORMAT_VERSION, "NX")]
                replies = _run(client, commands, may_fail=True)
                pairs = zip(steps, replies, strict=False)
                done = [change for (_, change), reply in pairs if not isinstance(reply, Exception)]
                evictions += self._settle(client, kind, done, counts, settings)[0]
                counts = {}
                _raise_any(replies)
        return evictions

    def keys(self, namespace: Namespace) -> list[str]:
        prefix = _entry_prefix(namespace)
        with self._link.client() as client:
            entries = _listed(client, namespace.kind, prefix)
            return [entry.removeprefix(prefix) for entry in entries - _without_value(client, entries)]

    def added(self, namespace: Namespace, cursor: str | None) -> tuple[list[str], str | None]:
        prefix, ledger, keys = _entry_prefix(namespace), _ledger(namespace.kind, "added"), []
        with self._link.client() as client:
            while True:
                page = client.zrangebyscore(ledger, f"({cursor or 0}", "+inf", 0, ENTRIES_AT_ONCE, True, int)
                entries = [entry.decode() for entry, _ in page]
                keys += [entry.removeprefix(prefix) for entry in entries if entry.startswith(prefix)]
                cursor = str(page[-1][1]) if page else cursor
                if len(page) < ENTRIES_AT_ONCE:
                    return keys, cursor

    def delete(self, namespace: Namespace, keys: Sequence[str] | None, *, wait: bool = True) -> None:
        prefix = _entry_prefix(namespace)
        with self._link.client() as client:
            if keys is None:
                self._remove(client, namespace.kind, _listed(client, namespace.kind, prefix))
            else:
                self._remove(client, namespace.kind, [prefix + key for key in keys])

    def usage(self) -> dict[str, Usage]:
        questions = (("ZCARD", "used"), ("HGETALL", "totals"), ("HGETALL", "counters"))
        with self._link.client() as client:
            kinds = sorted(kind.decode() for kind in client.smembers(KINDS))
            commands = ((command, _ledger(kind, part)) for kind in kinds for command, part in questions)
            replies = iter(_run(client, commands))
        usage = {}
        for kind in kinds:
            entries, totals, counters = next(replies), _numbers(next(replies)), _numbers(next(replies))
            usage[kind] = Usage(entries, totals.get("bytes", 0), totals.get("budget"), counters)
        return usage

    def prune(self, kind: str, max_bytes: int | None = None) -> int:
        with self._link.client() as client:
            # The values first, so that one written meanwhile doesn't look as if the ledger had lost it.
            found = {key.decode() for key in client.scan_iter(f"{VALUES}{kind}:*", ENTRIES_AT_ONCE)}
            listed = _listed(client, kind, f"{kind}:")
            strays = {key.removeprefix(VALUES) for key in found} - listed
            removed = self._remove(client, kind, strays | _without_value(client, listed))
            limit: Change = {} if max_bytes is None else {"max_bytes": str(max_bytes)}
            return removed + self._settle(client, kind, [], {}, limit, expire_all=True)[1]

    def clear(self, kind: str) -> int:
        removed = self.prune(kind, 0)
        with self._link.client() as client:
            removed += self._remove(client, kind, _listed(client, kind, f"{kind}:"))
            client.unlink(_ledger(kind, "counters"))
        return removed

    def _remove(self, client: Any, kind: str, entries: Iterable[str]) -> int:
        changes: Iterator[Change] = ({"entry": entry, "removed": True} for entry in entries)
        return sum(self._settle(client, kind, batch, {}, {})[1] for batch in _batches(changes))

    def _settle(
        self,
        client: Any,
        kind: str,
        changes: list[Change],
        counts: Mapping[str, int],
        settings: Change,
        *,
        expire_all: bool = False,
    ) -> tuple[int, int]:
        """Tell the ledger, and delete what it gives up. Returns the numbers evicted, and gone in all."""
        ledger, evictions, removed = [_ledger(kind, part) for part in LEDGER_PARTS], 0, 0
        while True:
            request = settings | {"changes": changes, "now": str(time.time()), "limit": ENTRIES_AT_ONCE}
            request["counts"] = {name: str(round(count)) for name, count in counts.items() if count}
            evicted, gone, budget = _run_ledger(client, len(ledger), *ledger, json.dumps(request))
            _run(client, (("UNLINK", VALUES.encode() + entry) for entry in gone))
            if budget is not None:
                self._budgets[kind] = int(budget)
            evictions, removed, changes, counts = evictions + evicted, removed + len(gone), [], {}
            # The server has dropped expired values itself, so a writer needn't wait for all their accounts.
            if len(gone) < ENTRIES_AT_ONCE or not (evicted or expire_all):
                return evictions, removed


def _entry_prefix(namespace: Namespace) -> str:
    """Hash the fingerprint into the prefix, so that it can hold neither a separator nor a pattern."""
    return f"{namespace.kind}:{namespace.version}:{make_key(namespace.fingerprint)[:16]}:"


def _ledger(kind: str, part: str) -> str:
    return f"{PREFIX}{{{kind}}}:{part}"  # The braces keep all parts in one slot of a cluster.


def _step(entry: str, record: Record, largest: int) -> tuple[tuple[Any, ...], Change]:
    """Return the command that applies a record, and the matching change to the ledger."""
    key, (data, expires) = VALUES + entry, record
    change: Change = {"entry": entry} | ({"expires": str(expires)} if expires else {})
    milliseconds = int(min(1000 * (expires or 0), 2**62))
    if data is None:
        return ("PEXPIREAT", key, milliseconds, "GT") if expires else ("TOUCH", key), change
    if len(data) > largest:
        return ("UNLINK", key), change | {"removed": True}
    command = ("SET", key, memoryview(data), *(("PXAT", milliseconds) if expires else ()))
    return command, change | {"size": str(len(data))}


def _listed(client: Any, kind: str, prefix: str) -> set[str]:
    return {e.decode() for e, _ in client.zscan_iter(_ledger(kind, "used"), f"{prefix}*", ENTRIES_AT_ONCE)}


def _without_value(client: Any, entries: set[str]) -> set[str]:
    """Return the entries that have expired, or that the server has evicted by itself."""
    missing: set[str] = set()
    for batch in _batches(entries):
        expiries = _run(client, (("PEXPIRETIME", VALUES + entry) for entry in batch))
        missing.update(entry for entry, expiry in zip(batch, expiries, strict=True) if not _is_live(expiry))
    return missing


def _is_live(expiry: int) -> bool:
    return expiry == -1 or expiry > 1000 * time.time()  # Redis says -1 for never, and -2 for no such key.


def _run(client: Any, commands: Iterable[tuple[Any, ...]], may_fail: bool = False) -> list[Any]:
    """Send commands in one round trip, or in one to each node at once."""
    with client.pipeline(transaction=False) as pipeline:
        for command in commands:
            pipeline.execute_command(*command)
        # redis-py's own error would quote the command, and with it a prompt or a response.
        replies: list[Any] = pipeline.execute(raise_on_error=False)
    _raise_any([] if may_fail else replies)
    return replies


def _run_ledger(client: Any, *arguments: object) -> Any:
    """Run the ledger's script by its hash, and send it whole only to a server that lacks it."""
    try:
        return client.evalsha(LEDGER_SHA, *arguments)
    except NoScriptError:  # EVAL teaches it to that one node, where SCRIPT LOAD would need all of a cluster.
        return client.eval(LEDGER_SCRIPT, *arguments)


def _raise_any(replies: list[Any]) -> None:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply


def _numbers(fields: Mapping[bytes, bytes]) -> dict[str, int]:
    return {name.decode(): int(value) for name, value in sorted(fields.items())}


def _within_read_bytes(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    batch, total = [], 0
    for key, size in sizes.items():
        batch.append(key)
        if (total := total + size) >= READ_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, ENTRIES_AT_ONCE)), [])
