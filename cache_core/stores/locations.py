"""What users give as a cache: a folder or a URL."""

import os
import re

import platformdirs

from cache_core.files import user_path

Location = str | os.PathLike[str] | None

LOCATION_VARIABLE = "PROMPT_CACHE_URL"
MEMORY = "memory://"
REDIS_SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel")
CHOICES = f"A cache is a folder, {MEMORY}, redis://... or rediss://..."
# These would become folders, with any password in their names.
_MISTYPED_ADDRESS = re.compile(
    r"rediss?(\+sentinel)?(:(?!//)|//)|([^/]*@[^/]+|localhost|[\d.]{7,}):\d+(/\d*)?$"
)


def resolve_location(location: Location) -> str:
    """Return a URL or an absolute folder, with the defaults applied."""
    if location is None:
        location = os.environ.get(LOCATION_VARIABLE) or platformdirs.user_cache_dir("yoloe-cache")
    if not isinstance(location, str | os.PathLike):
        raise ValueError(f"{CHOICES}, not a {type(location).__name__} object.")
    if not (location := os.fspath(location)).strip():
        raise ValueError(f"{CHOICES}, not an empty string.")
    if _MISTYPED_ADDRESS.match(location):
        raise ValueError("A Redis address is a string that starts with redis:// or rediss://.")
    return location.strip() if "://" in location else str(user_path(location).absolute())


def shown(location: str) -> str:
    """Return a resolved location without its credentials and options."""
    scheme, is_url, rest = location.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if is_url else location
