"""Output names that a file system accepts, however long the source's own is."""

import os

from yoloe_cache.labelling.splits import name_digest

MAX_NAME_BYTES = 255
READABLE_LENGTH = 50  # At 4 bytes a character, this leaves room for the digest and a suffix.
DIGEST_LENGTH = 12


def fits(name: str) -> bool:
    return len(os.fsencode(name.rpartition("/")[2])) <= MAX_NAME_BYTES


def fitted(stem: str, suffix: str) -> str:
    """Return the stem, cut short and kept unique if the file's name would be too long with that suffix."""
    if fits(stem + suffix):
        return stem
    folder, slash, last = stem.rpartition("/")
    return f"{folder}{slash}{last[:READABLE_LENGTH]}--{name_digest(last)[:DIGEST_LENGTH]}"
