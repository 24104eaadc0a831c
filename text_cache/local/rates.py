"""How long a token's KV takes to compute and to load, so that a slow store doesn't delay an answer."""

import platform

import numpy as np

from cache_core import ArrayCodec, Cache, Namespace, make_key
from cache_core.budget import MB
from cache_core.stores.locations import Location

RATES = Namespace("rates", default_hot_bytes=MB, default_disk_bytes=MB)
MIN_TIMED_TOKENS = 256  # With fewer, a pass or a read is mostly the time that any takes.
# Loading may fall this far behind computing, because a read's start is slow and its time is noisy.
TOLERATED_SHARE, TOLERATED_SECONDS = 0.05, 0.02
# A slow store is tried again after this many times as long as the last try took.
RETRY_FACTOR, MAX_RETRY_SECONDS = 100, 600


class Rates:
    """Seconds for each token, which a machine's processes share through the store."""

    def __init__(self, location: Location) -> None:
        self.model = ""  # Stands for the model and its device.
        self._cache = Cache(RATES, ArrayCodec(), location, write_behind=True)

    def note_computing(self, tokens: int, seconds: float) -> None:
        self._cache.put(self._key("computing"), np.array(seconds / tokens))

    def note_loading(self, tokens: int, seconds: float, wanted: int) -> None:
        """Remember a look-up of `wanted` tokens for a while, if its first `tokens` came too slowly."""
        if tokens >= MIN_TIMED_TOKENS and self._is_too_slow(tokens, seconds, wanted):
            rate = {self._key("loading"): np.array(seconds / tokens)}
            self._cache.put_many(rate, ttl=min(RETRY_FACTOR * seconds, MAX_RETRY_SECONDS))

    def is_computing_quicker(self, tokens: int) -> bool:
        loading = self._rate("loading")
        return loading is not None and self._is_too_slow(tokens, tokens * loading, tokens)

    def _is_too_slow(self, tokens: int, seconds: float, wanted: int) -> bool:
        if seconds <= TOLERATED_SECONDS or (computing := self._rate("computing")) is None:
            return False
        return seconds - tokens * computing > max(TOLERATED_SECONDS, TOLERATED_SHARE * wanted * computing)

    def _rate(self, work: str) -> float | None:
        found, _ = self._cache.peek_many([self._key(work)])
        return next(map(float, found.values()), None)

    def _key(self, work: str) -> str:
        return make_key(platform.node(), self.model, work)
