"""The hot tier: live objects, least recently used first out. The caller holds the lock."""

from dataclasses import dataclass
from typing import Generic

from cachetools import Cache, LRUCache

from cache_core.codecs import V


@dataclass(slots=True)
class HotValue(Generic[V]):
    value: V
    size: int
    expires: float | None

    def is_live(self, now: float) -> bool:
        return self.expires is None or now < self.expires


class HotTier(LRUCache[str, HotValue[V]]):
    def __init__(self, budget: int) -> None:
        super().__init__(budget, getsizeof=lambda entry: max(entry.size, 1))
        self.evictions = 0

    def offer(self, key: str, entry: HotValue[V]) -> None:
        """Keep an entry if it fits. Either way the key's former value goes."""
        self.pop(key, None)
        if self.getsizeof(entry) <= self.maxsize:
            self[key] = entry

    def live(self, key: str, now: float) -> HotValue[V] | None:
        entry = self.get(key)
        if entry is None or entry.is_live(now):
            return entry
        del self[key]
        return None

    def live_keys(self, now: float) -> list[str]:
        # The base class's look-up doesn't count as a use.
        return [key for key in self if Cache.__getitem__(self, key).is_live(now)]

    def popitem(self) -> tuple[str, HotValue[V]]:
        self.evictions += 1
        return super().popitem()
