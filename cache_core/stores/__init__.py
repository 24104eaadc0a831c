"""Stores hold bytes. `open_store` picks one by the location that a user gave."""

import os
from pathlib import Path

import platformdirs

from cache_core.files import user_path
from cache_core.stores.base import Store
from cache_core.stores.disk import DiskStore

Location = str | os.PathLike[str] | None

LOCATION_VARIABLE = "PROMPT_CACHE_URL"
MEMORY = "memory://"


def resolve_location(location: Location) -> str:
    """A URL or an absolute folder, with the defaults applied."""
    if location is None:
        location = os.environ.get(LOCATION_VARIABLE) or platformdirs.user_cache_dir("yoloe-cache")
    if not isinstance(location, str | os.PathLike) or not str(location).strip():
        raise ValueError(f"A cache is a folder or {MEMORY}, not {location!r}.")
    location = os.fspath(location)
    return location if "://" in location else str(user_path(location).absolute())


def open_store(location: Location) -> Store | None:
    """The store at a location, or None for one that lives in memory alone."""
    location = resolve_location(location)
    if location == MEMORY:
        return None
    scheme, is_url, _ = location.partition("://")
    if is_url:  # The rest of a URL may hold a password.
        raise ValueError(f"A cache is a folder or {MEMORY}, not a {scheme}:// address.")
    return DiskStore(Path(location))
