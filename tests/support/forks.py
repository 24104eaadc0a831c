"""Forking while other threads hold locks."""

import multiprocessing
import threading
from contextlib import ExitStack, contextmanager


def in_a_fork(function):
    """It must succeed, and not hang."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@contextmanager
def holding(*locks, seconds=None):
    """Another thread holds the locks until the block ends, or for some seconds at most."""
    held, done = threading.Event(), threading.Event()

    def hold():
        with ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            held.set()
            done.wait(seconds)

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()
