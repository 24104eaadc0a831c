"""The one `kv` kind, whose location, budgets and statistics all engines share."""

import os
from typing import ClassVar, Self

import psutil

from cache_core import Budget, Cache, Codec, Namespace
from cache_core.budget import GB
from cache_core.stores.locations import LOCATION_VARIABLE, MEMORY, Location, resolve_location
from text_cache.local.runs import Run, run_bytes

DAY = 86_400
HOT_SHARE_OF_MEMORY = 0.1


class RunCodec(Codec[Run]):
    """Each engine subclasses this, with its own name and its own `encode` and `decode`."""

    engine: ClassVar[str]  # Part of the namespace, so that no engine is handed another's bytes.

    def __deepcopy__(self, memo: object) -> Self:
        return self  # As its cache is.

    def size(self, value: Run) -> int:
        return run_bytes(len(value.tokens), [part.nbytes for part in value.tensors])


def kv_location(cache: Location) -> Location:
    """Default to memory, because stored KV reveals the prompt."""
    return MEMORY if cache is None and not os.environ.get(LOCATION_VARIABLE) else cache


def hot_bytes(memory: int | None = None) -> int:
    """Return the default hot budget on a device with so much memory, by default the RAM."""
    return int(HOT_SHARE_OF_MEMORY * (memory or psutil.virtual_memory().total))


def open_kv_cache(codec: RunCodec, cache: Location, budget: Budget | None, ttl: float | None) -> Cache[Run]:
    location = resolve_location(kv_location(cache))
    # An 8B model's 32,768 tokens take up to 5 GB. A server keeps its share in memory, so it gets less.
    stored = 4 * GB if "://" in location else 8 * GB
    namespace = Namespace("kv", 1, codec.engine, default_hot_bytes=hot_bytes(), default_disk_bytes=stored)
    return Cache(namespace, codec, location, budget=budget, ttl=ttl, sliding=True, write_behind=True)
