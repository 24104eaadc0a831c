import gc

import numpy as np
import psutil
import pytest
import torch

from cache_core import packing
from cache_core.stores.buffers import buffers_for


def resident():
    return psutil.Process().memory_info().rss


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="huge pages are asked for on Linux only")
def test_a_value_outlives_its_neighbours_whose_memory_is_given_back():
    data = packing.pack([np.full(1_500_001, 7, np.uint8)])
    buffers = buffers_for([len(data)] * 40 + [0])
    for buffer in buffers[:40]:
        buffer[:] = data
    kept = torch.from_numpy(packing.unpack(buffers[20][0:])[0][0])[1:]
    before = resident()
    del buffers, buffer
    gc.collect()
    assert before - resident() > 50_000_000
    assert kept.eq(7).all()
