import gc

import numpy as np
import psutil
import pytest
import torch

from cache_core import BytesCodec, Cache, Namespace, packing
from cache_core.stores import value_files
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


def test_a_mapped_value_is_private_outlives_its_file_and_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(value_files, "MIN_MAPPED_BYTES", 100_000)
    files, name = value_files.ValueFiles(tmp_path), value_files.ValueFiles.new_name("own")
    files.ensure(name, bytes(200_000))
    files.read([name])[name][0] = 1
    value = files.read([name])[name]
    files.unlink([name])
    assert value == bytes(200_000)

    cache = Cache(Namespace("own", default_hot_bytes=0), BytesCodec(), tmp_path / "cache")
    cache.put("key", b"x" * 200_000)
    assert cache.get("key") == b"x" * 200_000
    (file,) = (tmp_path / "cache").rglob("*.bin")
    file.write_bytes(file.read_bytes()[:-1] + b"y")
    assert cache.get("key") is None
