"""How many threads a runtime gets: as many as the user asked for, or else as many as can run at once."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

VARIABLE = "OMP_NUM_THREADS"  # Importing Ultralytics sets it to 1, unless it is set.
OWN_GROUPS, GROUPS_FOLDER = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _was_set_by_user() -> bool:
    """After Ultralytics' import, only the environment that the process started with can tell."""
    if "ultralytics" in sys.modules:
        with suppress(OSError, psutil.Error):
            return bool(psutil.Process().environ().get(VARIABLE))
    return bool(os.environ.get(VARIABLE))


_is_users = _was_set_by_user()


def thread_count() -> int:
    """Return OMP_NUM_THREADS, or else the number of cores that this process may keep busy."""
    if requested := requested_threads():
        return requested
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return min(cores, cpu_quota() or cores)


def requested_threads() -> int | None:
    given = os.environ.get(VARIABLE, "").partition(",")[0].strip()  # The others are for nested loops.
    return int(given) or None if given.isdecimal() and not is_ultralytics_default() else None


def is_ultralytics_default() -> bool:
    """Tell whether the variable holds the 1 that Ultralytics put there when the program imported it."""
    return os.environ.get(VARIABLE) == "1" and "ultralytics" in sys.modules and not _is_users


@contextmanager
def importing_ultralytics() -> Iterator[None]:
    """Undo Ultralytics' setting of OMP_NUM_THREADS, which child processes would take for the user's."""
    global _is_users
    is_first, was_set = "ultralytics" not in sys.modules, bool(os.environ.get(VARIABLE))
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(VARIABLE, None)
        _is_users |= is_first or not was_set


def cpu_quota() -> int | None:
    """Return the tightest CPU limit of this process's container or service, rounded up to whole cores."""
    try:
        groups = [line.split(":", 2) for line in os.fsdecode(OWN_GROUPS.read_bytes()).splitlines()]
    except OSError:
        return None
    limits = []
    for _, controllers, group in groups:
        if not controllers:  # Version 2.
            root, files = GROUPS_FOLDER, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = GROUPS_FOLDER / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A parent's limit binds too. A container may see only its own group, as the root.
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # No limit is "max" in version 2, and -1 in version 1.
                quota, period = map(int, " ".join((root / folder / n).read_text() for n in files).split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits, default=None)
