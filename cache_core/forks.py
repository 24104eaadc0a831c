"""Keeps caches usable in a forked child, such as a data loader's worker or a web server's."""

import multiprocessing
import os
import threading
from typing import Self
from weakref import WeakSet

_instances: WeakSet["ForkAware"] = WeakSet()
_forking: list["ForkAware"] = []
_lock = threading.Lock()
_first_pid = os.getpid()


class ForkAware:
    """An instance is told of every fork, once it has called `watch_forks`."""

    def watch_forks(self) -> None:
        with _lock:
            _instances.add(self)

    def before_fork(self) -> None:
        """Prepare for a fork. This runs in the parent."""

    def after_fork(self, in_child: bool) -> None:
        """Recover from a fork, in both processes. In the child, all other threads are gone."""


class ResetOnFork(ForkAware):
    """A forked child starts with the fresh state that `_reset` makes."""

    def __init__(self) -> None:
        self._reset()
        self.watch_forks()

    def _reset(self) -> None:
        raise NotImplementedError

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._reset()


class ForkSafeLock(ForkAware):
    """A lock that is free in a forked child, in a copy and after unpickling.

    What it guards may be half-changed in the child, if another thread held it during the fork.
    """

    def __init__(self) -> None:
        self._lock = self._new_lock()
        self._is_inherited = False
        self.watch_forks()

    def _new_lock(self) -> "threading.Lock | threading.RLock":
        return threading.Lock()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._lock, self._is_inherited = self._new_lock(), True

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        return self._lock.acquire(blocking, timeout)

    def release(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:
            if not self._is_inherited:  # Otherwise this thread forked while it held the former lock.
                raise

    def __enter__(self) -> bool:
        return self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()


class ForkSafeRLock(ForkSafeLock):
    """The thread that holds this lock may take it again."""

    def _new_lock(self) -> "threading.RLock":
        return threading.RLock()


def may_end_abruptly() -> bool:
    """Tell whether this process may end without waiting for its threads, as a pool's worker or fork does."""
    return (
        os.getpid() != _first_pid
        or multiprocessing.parent_process() is not None
        or not threading.main_thread().is_alive()
    )


def _before() -> None:
    _lock.acquire()
    _forking.extend(_instances)
    for instance in _forking:
        instance.before_fork()


def _after(in_child: bool) -> None:
    while _forking:
        _forking.pop().after_fork(in_child)
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=lambda: _after(False), after_in_child=lambda: _after(True)
    )
