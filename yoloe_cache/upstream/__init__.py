"""Every use of Ultralytics, transformers and torch's exporter beyond their documented interfaces.

test_upstream.py fails when one of those parts moves. Importing this package imports torch.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cache_core.forks import ForkAware
from cache_core.installs import needing_full_install
from yoloe_cache.runtimes import threads
from yoloe_cache.upstream import importing

with needing_full_install("A checkpoint, tracking and new example boxes"):
    import torch  # First, so that it reads the user's OMP_NUM_THREADS and not Ultralytics'.

    with threads.importing_ultralytics():
        importing.import_without_probing()
        from ultralytics import YOLOE
        from ultralytics.utils import LOGGER, checks, env_bool, torch_utils

if threads.is_ultralytics_default() and torch.get_num_threads() == 1:  # The program imported it before us.
    torch.set_num_threads(threads.thread_count())
elif not threads.requested_threads() and torch.get_num_threads() > (threads.cpu_quota() or math.inf):
    torch.set_num_threads(threads.thread_count())  # torch counts the host's cores.
# Validating, training and exporting give torch this many.
torch_utils.NUM_THREADS = min(torch_utils.NUM_THREADS, threads.thread_count())
# Nothing is installed at run time, unless the user has asked for that.
checks.AUTOINSTALL = env_bool("YOLO_AUTOINSTALL", False)
importing.take_paths_literally()

__all__ = ["LOGGER", "YOLOE"]

Network = Any  # The torch module inside a YOLOE, or transformers' OWL model.


class ThreadPoolGuard(ForkAware):
    """Limits torch to one thread after a fork. Whoever has run torch holds one.

    In a forked child OpenMP's threads are gone, and torch would wait for them.
    """

    def __init__(self) -> None:
        self.watch_forks()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            torch.set_num_threads(1)
            torch_utils.NUM_THREADS = 1


@contextmanager
def keeping_thread_count() -> Iterator[None]:
    """Restore torch's thread count, which choosing a device changes for the whole process."""
    count = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(count)
