"""Users' paths, and writing files that are never seen half-written."""

import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_DRAFT_AGE_SECONDS = 24 * 3600  # For a draft whose writer can't be looked up.
MAX_SWEEP_SHARE = 0.01  # Of the time, so that writing many files to a large folder stays cheap.
MAX_FOLDERS = 10_000
MAX_SUFFIX_LENGTH = 16  # A longer one names no format, and may not fit after a draft's name.

_DRAFT = re.compile(r"\.draft-(?:(?P<machine>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-)?[0-9a-f]{16}(\.[^.]*)?")
_next_sweeps: dict[Path, float] = {}


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for a name like "~a.jpg")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path that takes the place of `path` only if the block finishes."""
    path = path.resolve()  # Write through a symbolic link rather than replace it.
    sweep_drafts(path.parent)
    # The suffix stays last because image and video writers choose their format by it.
    draft = path.with_name(_draft_name() + (path.suffix if len(path.suffix) <= MAX_SUFFIX_LENGTH else ""))
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        if error.filename and Path(error.filename) == draft:  # The user knows nothing of the draft.
            raise type(error)(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield a private folder that is deleted after the block or, after a kill, by a later sweep."""
    sweep_drafts(parent)
    folder = parent / _draft_name()
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def sweep_drafts(folder: Path) -> None:
    """Delete the drafts that killed writers have left in a folder, unless it was swept a moment ago."""
    if time.monotonic() < _next_sweeps.get(folder, 0):
        return
    start = time.monotonic()
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            if name := _DRAFT.fullmatch(file.name):
                with suppress(OSError):
                    if file.is_file(follow_symlinks=False) and _is_abandoned(file, name):
                        Path(file).unlink()
                    elif file.is_dir(follow_symlinks=False) and _is_abandoned(file, name):
                        shutil.rmtree(file)
    if len(_next_sweeps) >= MAX_FOLDERS:
        _next_sweeps.clear()
    _next_sweeps[folder] = start + (time.monotonic() - start) / MAX_SWEEP_SHARE


def _draft_name() -> str:
    """Name the writer and not the target, whose name may be as long as a name can be."""
    return f".draft-{_machine()}-{os.getpid()}-{secrets.token_hex(8)}"


def _is_abandoned(draft: os.DirEntry[str], name: re.Match[str]) -> bool:
    if name["machine"] != _machine():
        return time.time() - draft.stat().st_mtime > MAX_DRAFT_AGE_SECONDS
    import psutil  # Here, because it is slow to import and rarely needed.

    return not psutil.pid_exists(int(name["pid"]))


def _machine() -> str:
    """Name the scope of process ids. Containers may share a host name, and still not their processes."""
    place = socket.gethostname()
    with suppress(OSError):
        place += str(Path("/proc/self/ns/pid").readlink())
    return f"{zlib.crc32(os.fsencode(place)):08x}"
