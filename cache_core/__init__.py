"""The cache that detectors and language models share: a hot tier of live objects over a store of bytes."""

from cache_core.budget import Budget
from cache_core.cache import Cache
from cache_core.codecs import ArrayCodec, BytesCodec, Codec
from cache_core.keys import Namespace, make_key
from cache_core.stats import Stats

__all__ = ["ArrayCodec", "Budget", "BytesCodec", "Cache", "Codec", "Namespace", "Stats", "make_key"]
