"""Keeps caches usable in a forked child, such as a data loader's worker or a web server's."""

import os
import threading
from weakref import WeakSet

_instances: WeakSet["ForkAware"] = WeakSet()
_forking: list["ForkAware"] = []
_lock = threading.Lock()


class ForkAware:
    """Told of every fork, once `watch_forks` has been called."""

    def watch_forks(self) -> None:
        with _lock:
            _instances.add(self)

    def before_fork(self) -> None:
        """Runs in the parent."""

    def after_fork(self, in_child: bool) -> None:
        """Runs in both processes. In the child, all other threads are gone."""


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
