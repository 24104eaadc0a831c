"""Stores hold bytes. `open_store` picks one by the location that a user gave."""

from pathlib import Path

from cache_core.installs import needing_extra
from cache_core.stores.base import Store
from cache_core.stores.disk import DiskStore
from cache_core.stores.locations import CHOICES, MEMORY, REDIS_SCHEMES, Location, resolve_location


def open_store(location: Location) -> Store | None:
    """Return the store at a location, or None for one that lives in memory alone."""
    location = resolve_location(location)
    if location == MEMORY:
        return None
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return DiskStore(Path(location))
    if scheme not in REDIS_SCHEMES:  # The rest of a URL may hold a password.
        raise ValueError(f"{CHOICES}, not a {scheme}:// address.")
    with needing_extra("redis", f"A {scheme}:// cache"):
        from cache_core.stores.redis import RedisStore
    return RedisStore(location)
