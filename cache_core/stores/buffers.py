"""Memory and threads for the large values of one read.

Page faults, not copying, are most of the time of a large hit in a young process. Huge pages save many, but
are larger than most values. So the values share one mapping, and each gives its part back when it is gone.
"""

import mmap
import os
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate

import numpy as np

from cache_core.budget import MB

MIN_SHARED_BYTES = 16 * MB
READERS = min((os.cpu_count() or 1) // 2, 8)  # On two cores, threads cost more than they save.
HUGE_PAGE_BYTES = 2 * 2**20  # Linux aligns a mapping whose size is a multiple of this.


def for_each(work: Callable[[str], None], keys: Collection[str], total_bytes: int) -> None:
    """Work on the values of one read, on several threads if they are large. The work may be repeated."""
    if total_bytes >= MIN_SHARED_BYTES and min(len(keys), READERS) > 1:
        # No thread can start while the interpreter exits.
        with suppress(RuntimeError), ThreadPoolExecutor(READERS) as pool:
            list(pool.map(work, keys))
            return
    for key in keys:
        work(key)


def buffers_for(sizes: Sequence[int]) -> list[memoryview]:
    """Allocate writable buffers, so that tensors can use them without a copy."""
    if sum(sizes) < MIN_SHARED_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return [memoryview(bytearray(size)) for size in sizes]
    *starts, total = accumulate((size + -size % mmap.PAGESIZE for size in sizes), initial=0)
    mapping = mmap.mmap(-1, total + -total % HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may have been built without them.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    buffers = []
    for start, size in zip(starts, sizes, strict=True):
        part = np.frombuffer(mapping, np.uint8, size, start)
        if size:
            weakref.finalize(part, mapping.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        buffers.append(part.data)  # It keeps `part` alive, as does every array or tensor made from it.
    return buffers
