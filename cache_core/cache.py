"""`Cache[V]`: the one interface to every kind of cached value."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Generic, Self

from cache_core.backlog import Change
from cache_core.budget import Budget
from cache_core.checks import check_cursor, checked_count, checked_counts, checked_keys, checked_ttl
from cache_core.codecs import Codec, V
from cache_core.flights import Flights
from cache_core.forks import ForkAware
from cache_core.hot import HotTier, HotValue
from cache_core.keys import Namespace
from cache_core.stats import Stats, TierStats
from cache_core.stored import StoredTier
from cache_core.stores import open_store
from cache_core.stores.locations import Location, resolve_location

# What `Cache._open` makes. A pickle leaves these out.
_LIVE_PARTS = {"_hot", "_stored", "_flights", "_lock", "_counts", "_hot_hits", "_revision"}


class Cache(ForkAware, Generic[V]):
    """Values under string keys, in memory and in a store that other processes share.

    A cache may lose an entry but never changes one: a damaged entry or a failing store is a counted, logged
    miss. All methods are safe from several threads. None can't be a value, because it means a miss.

    A copy is the same object. A pickle holds the location and the settings, and reopens them with an empty
    hot tier.

    Args:
        namespace: Which values these are.
        codec: How they become bytes.
        cache: A folder, "memory://" or "redis://…". By default `PROMPT_CACHE_URL`, or else the
            user's cache folder.
        budget: Byte limits. The least recently used entries go first.
        ttl: Seconds that an entry lives, or 0 or None for no limit.
        sliding: Whether a hit or a touch starts the `ttl` again. It never shortens a life.
        write_behind: Whether `put` may return before the store has the value. Reads see it at once, and
            `flush` and exit wait for it. A worker process may be ended at any time, so there `put` waits.
    """

    def __init__(
        self,
        namespace: Namespace,
        codec: Codec[V],
        cache: Location = None,
        *,
        budget: Budget | None = None,
        ttl: float | None = None,
        sliding: bool = False,
        write_behind: bool = False,
    ) -> None:
        if not isinstance(budget, Budget | None):
            raise TypeError(f"A budget is given as Budget(hot='64MB', disk='1GB'), not as {budget!r}.")
        if not isinstance(namespace, Namespace):
            raise TypeError(f"A namespace is given as Namespace('notes'), not as {type(namespace).__name__}.")
        self.namespace = namespace
        self._codec = codec
        self._ttl = checked_ttl(ttl)
        self._sliding = sliding
        self._write_behind = write_behind
        self._budget = budget or Budget()
        self._location = resolve_location(cache)
        self._open()

    def _open(self) -> None:
        namespace, budget = self.namespace, self._budget
        self._hot = HotTier[V](namespace.default_hot_bytes if budget.hot is None else budget.hot)
        store = open_store(self._location)
        self._stored = StoredTier(store, namespace, self._codec, budget.disk) if store else None
        self._flights = Flights[V]()
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._hot_hits = 0
        self._revision = 0  # Tells a reader that what it fetched from the store may be outdated.
        self.watch_forks()

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return {name: value for name, value in vars(self).items() if name not in _LIVE_PARTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def after_fork(self, in_child: bool) -> None:
        if in_child and self._lock.locked():  # A vanished thread was changing the hot tier.
            self._lock = threading.Lock()
            self._hot = HotTier(int(self._hot.maxsize))

    def get(self, key: str) -> V | None:
        return self.get_many([key]).get(key)

    def get_many(self, keys: Iterable[str]) -> dict[str, V]:
        """Return the values of those keys that have one, with one read of the store at most."""
        wanted = list(dict.fromkeys(checked_keys(keys)))
        found, fetched = self._peek(wanted)
        self._record(
            found, {"hits": len(found), "misses": len(wanted) - len(found)}, len(found) - len(fetched)
        )
        return found

    def peek_many(self, keys: Iterable[str], *, from_store: bool = True) -> tuple[dict[str, V], set[str]]:
        """Read keys that may prove useless, as `get_many` does, but count nothing and renew no TTL.

        Also tells which of the values had to be fetched from the store.
        """
        return self._peek(checked_keys(keys), from_store)

    def _peek(self, keys: list[str], from_store: bool = True) -> tuple[dict[str, V], set[str]]:
        now = time.time()
        with self._lock:
            entries = {key: entry for key in keys if (entry := self._in_memory(key, now))}
            revision = self._revision
        fetched = {}
        if from_store and self._stored and len(entries) < len(keys):
            fetched = self._stored.read([key for key in keys if key not in entries])
            with self._lock:
                if revision == self._revision:
                    for key, entry in fetched.items():
                        self._hot.offer(key, entry)
            entries |= fetched
        return {key: entries[key].value for key in keys if key in entries}, set(fetched)

    def put(self, key: str, value: V) -> None:
        self._put(dict.fromkeys(checked_keys([key]), value))

    def put_many(self, values: Mapping[str, V], *, ttl: float | None = None) -> None:
        """Store values, for `ttl` seconds if that is given. The last counts as the most recently used."""
        if not hasattr(values, "items"):
            raise TypeError(f"Give a mapping of keys to values, not {type(values).__name__}.")
        values = dict(values.items())
        checked_keys(values)
        self._put(values, checked_ttl(ttl))

    def get_or_compute_many(
        self, keys: Sequence[str], compute_missing: Callable[[list[str]], Iterable[V]]
    ) -> list[V]:
        """Return each key's value. `compute_missing` gets all misses at once, and returns theirs in order.

        A key that another thread is computing is awaited, and counts as a hit. If that thread fails, only it
        sees the error, and this one computes the key itself.
        """
        values: dict[str, V] = {}
        keys = checked_keys(keys)
        wanted = list(dict.fromkeys(keys))
        while wanted:
            with self._flights.claim(wanted) as (own, others):
                own.values.update(self.get_many(own.keys))
                if missing := [key for key in own.keys if key not in own.values]:
                    computed = list(compute_missing(list(missing)))
                    if len(computed) != len(missing):
                        raise ValueError(f"Got {len(computed)} values for {len(missing)} missing keys.")
                    own.values.update(self._put(dict(zip(missing, computed, strict=True))))
            for flight in others.values():
                flight.landed.wait()
            shared = {key: flight.values[key] for key, flight in others.items() if key in flight.values}
            self._record((), {"hits": len(shared)}, len(shared))
            values |= own.values | shared
            wanted = [key for key in others if key not in shared]
        return [values[key] for key in keys]

    def touch(self, keys: Iterable[str]) -> None:
        """Mark keys as used in every tier, the last as the most recent."""
        self._record(checked_keys(keys), {})

    def count(self, counts: Mapping[str, int], hot_hits: int = 0) -> None:
        """Add to the counters that `stats` shows and the store sums over processes.

        A caller that peeks counts its own "hits" and "misses", and says how many hits needed no store.
        """
        self._record((), checked_counts(counts), checked_count(hot_hits))

    def keys(self) -> list[str]:
        """Return every live key of the namespace."""
        now = time.time()
        with self._lock:
            hot = self._hot.live_keys(now)
        return sorted({*hot, *(self._stored.keys() if self._stored else ())})

    def added(self, cursor: str | None) -> tuple[list[str], str | None]:
        """Return the keys that any process has stored since the cursor, and the next cursor. Start with None.

        For an index over a `followed` namespace. Without a store there are none.
        """
        check_cursor(cursor)
        return self._stored.added(cursor) if self._stored else ([], None)

    def delete(self, key: str) -> None:
        self.delete_many([key])

    def delete_many(self, keys: Iterable[str]) -> None:
        self._remove(checked_keys(keys))

    def clear(self) -> None:
        """Delete every entry of this namespace. Other `Cache` objects keep their hot tiers."""
        self._remove(None)

    def flush(self) -> None:
        """Wait until the store has all writes, uses and counts."""
        if self._stored:
            self._stored.flush()

    def can_write_behind(self, size: int) -> bool:
        """Tell whether the backlog has room for so many bytes. Beyond it, `put` waits for the store."""
        return not self._stored or size <= self._stored.backlog.room(self._hot.maxsize)

    def set_default_hot_bytes(self, size: int) -> None:
        """Resize the hot tier, unless its budget was given."""
        with self._lock:
            self.namespace = replace(self.namespace, default_hot_bytes=size)
            if self._budget.hot is None and size != self._hot.maxsize:
                former, self._hot = self._hot, HotTier(size)
                self._hot.evictions = former.evictions
                while former:
                    self._hot.offer(*former.popitem())

    def shared_counters(self) -> dict[str, int]:
        """Return the counters of this kind, summed over all processes that have used the store."""
        self.flush()
        return self._stored.usage().counters if self._stored else self.stats.counters

    @property
    def capacity(self) -> float:
        """Return the bytes that the roomiest tier may hold.

        A scan larger than this gets no hits the next time.
        """
        return max(math.inf if tier.budget is None else tier.budget for tier in self.stats.tiers.values())

    @property
    def stats(self) -> Stats:
        with self._lock:
            counts, hot = self._counts.copy(), self._hot
            tiers = {
                "hot": TierStats(self._hot_hits, hot.evictions, len(hot), int(hot.currsize), int(hot.maxsize))
            }
        hits, misses, errors = counts.pop("hits", 0), counts.pop("misses", 0), 0
        if stored := self._stored:
            usage = stored.usage()
            errors = stored.counts["errors"]
            tiers[stored.store.name] = TierStats(
                hits - tiers["hot"].hits, stored.counts["evictions"], usage.entries, usage.bytes, usage.budget
            )
        return Stats(hits, misses, errors, tiers, dict(counts))

    def _in_memory(self, key: str, now: float) -> HotValue[V] | None:
        entry = self._hot.live(key, now) or (self._stored.backlog.pending(key) if self._stored else None)
        return entry if entry and entry.is_live(now) else None

    def _put(self, values: Mapping[str, V], ttl: float | None = None) -> dict[str, V]:
        ttl = self._ttl if ttl is None else ttl
        expires = time.time() + ttl if ttl else None
        if any(value is None for value in values.values()):
            raise TypeError("None can't be a value, because it means a miss.")
        snapshots = {key: self._codec.snapshot(value) for key, value in values.items()}
        entries = {
            key: HotValue(value, int(self._codec.size(value)), expires) for key, value in snapshots.items()
        }
        with self._lock:
            self._revision += 1
            for key, entry in entries.items():
                self._hot.offer(key, entry)
            if self._stored:
                self._stored.backlog.add(entries.items(), {})
        if self._stored and (not self._write_behind or self._stored.backlog.must_drain(self._hot.maxsize)):
            self.flush()
        return snapshots

    def _record(self, used: Iterable[str], counts: Mapping[str, int], hot_hits: int = 0) -> None:
        now = time.time()
        renewed = now + self._ttl if self._ttl and self._sliding else None
        uses: list[tuple[str, Change[V]]] = [(key, renewed) for key in used]
        with self._lock:
            self._counts.update(counts)
            self._hot_hits += hot_hits
            for key, _ in uses:
                if (entry := self._hot.live(key, now)) and renewed and entry.expires:
                    entry.expires = max(entry.expires, renewed)
            if self._stored and (uses or any(counts.values())):
                self._stored.backlog.add(uses, counts)

    def _remove(self, keys: list[str] | None) -> None:
        # The store hides them first, or a reader could put a deleted value back into the hot tier.
        with self._stored.deleting(keys) if self._stored else nullcontext(), self._lock:
            self._revision += 1
            for key in list(self._hot) if keys is None else keys:
                self._hot.pop(key, None)
