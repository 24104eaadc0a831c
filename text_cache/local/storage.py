"""The one `kv` kind, whose location, budgets and statistics all engines share."""

import os
from typing import ClassVar, Self

import psutil

from cache_core import Budget, Cache, Codec, Namespace
from cache_core.budget import GB
from cache_core.stores.locations import LOCATION_VARIABLE, MEMORY, Location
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


def open_kv_cache(
    codec: RunCodec, cache: Location, budget: Budget | None, ttl: float | None, memory: int | None = None
) -> Cache[Run]:
    """Open an engine's runs. `memory` is the bytes of the device that holds them, by default the RAM."""
    hot_bytes = int(HOT_SHARE_OF_MEMORY * (memory or psutil.virtual_memory().total))
    namespace = Namespace(
        "kv", fingerprint=codec.engine, default_hot_bytes=hot_bytes, default_disk_bytes=4 * GB
    )
    location = kv_location(cache)
    return Cache(namespace, codec, location, budget=budget, ttl=ttl, sliding=True, write_behind=True)
