"""Which parts of an archive aren't its photos: the well-known ones, and those that a user excludes."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from cache_core.files import user_path

_APPLE_LIBRARIES = ("*.photoslibrary", "*.*photolibrary", "*.*aplibrary", "iPhoto Library")
_APPLE_PREVIEWS = ("**/resources", "private", "Thumbnails", "Previews", "Data", "Data.noindex", "Modified")

# Only names that nobody would give to their own photos: a data set may have a class called "trash".
# Hidden names, such as .thumbnails and .Trashes, are never listed in the first place.
CLUTTER = (
    *("@eaDir", "#recycle", "#snapshot", "@sharesnap", "@tmp"),  # Synology
    *("SYNOPHOTO[_:]THUMB*", "SYNOPHOTO[_:]FILM*", "SYNOFILE_THUMB*", "SYNOVIDEO_VIDEO_SCREENSHOT*"),
    *("@Recycle", "@Recently-Snapshot", "@__thumb", "@Transcode"),  # QNAP
    *("~snapshot", "Network Trash Folder", "lost+found", "__MACOSX"),
    *("$RECYCLE.BIN", "RECYCLER/S-1-*", "System Volume Information"),  # Windows
    *("AlbumArtSmall.jpg", "AlbumArt_{*}_*.jpg"),
    *(f"{library}/{previews}" for library in _APPLE_LIBRARIES for previews in _APPLE_PREVIEWS),
    *("iPod Photo Cache", "Apple TV Photo Cache"),
    *("*.lrdata", "*.lrcat-data", "*.lrlibrary/*/previews", "*.lrlibrary/*/proxies"),  # Lightroom
    *("CaptureOne/Cache", "*.cocatalog/Cache"),
    *("appdata_*/preview", "files_trashbin", "files_versions"),  # Nextcloud
    *("M4ROOT/THMBNL", "Plex Versions"),
)


class Patterns:
    """Globs that match the end of a path, in any case. One that starts with /, ~ or ./ matches all of it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = [_parsed(pattern) for pattern in patterns]
        # Nearly every path is settled by its name, in one step for all patterns.
        names = {parts[-1] for parts in self._patterns}
        self._names = re.compile("|".join([*map(fnmatch.translate, names), *map(re.escape, names), "(?!)"]))

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, path: PurePath) -> bool:
        """Tell whether any of them matches this absolute path."""
        if not self._names.fullmatch(_folded(path.name)):
            return False
        parts = PurePath(_folded(str(path))).parts
        return any(matches(pattern, parts) for pattern in self._patterns)


def _parsed(pattern: str) -> tuple[str, ...]:
    if not pattern.strip():
        raise ValueError("--exclude needs a pattern, such as drafts or '*.png'.")
    path = user_path(pattern)
    is_anchored = path.anchor or pattern.replace(os.sep, "/").partition("/")[0] in (".", "..")
    whole = os.path.abspath(path) if is_anchored else Path("**", path)  # noqa: PTH100 (links aren't resolved)
    return PurePath(_folded(str(whole))).parts


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()  # macOS stores "é" as two characters.


def matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Tell whether a glob matches a whole path. A name with brackets, like "trip [old]", matches itself."""
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(matches(pattern[1:], parts[start:]) for start in range(len(parts) + 1))
    if not parts or not (parts[0] == pattern[0] or fnmatch.fnmatch(parts[0], pattern[0])):
        return False
    return matches(pattern[1:], parts[1:])
