"""Segments in the release's layout are searched as they are, and `index` converts them."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from cache_core import packing
from tests.yoloe_cache.labelling.test_resuming import drawings
from tests.yoloe_cache.search.test_indexing import QUERY, files, short_vocabulary  # noqa: F401
from yoloe_cache import PhotoIndex
from yoloe_cache.search import ranking, segments, writing
from yoloe_cache.search.folder import DamagedIndexWarning
from yoloe_cache.search.segments import Segment
from yoloe_cache.search.writing import IndexWriter, Update


@pytest.fixture
def index(monkeypatch):
    """It has three segments with a row for each object."""
    drawings("in/a.jpg", "in/b.jpg", "in/c.jpg")
    monkeypatch.setattr(writing, "SEGMENT_OBJECTS", 1)
    with monkeypatch.context() as patch:
        patch.setattr(segments, "_packed", lambda table: packing.pack(table.arrays()))
        (index := PhotoIndex("index", "shapes")).update("in", imgsz=160)
    assert converted(index) == [False] * 3
    return index


def converted(index):
    return [segment.table().is_in_blocks for segment in index.folder.segments(index.folder.manifest())]


def results(index):
    return [
        (one.path, one.detections.boxes.tolist(), one.detections.scores.tolist())
        for one in index.search(QUERY, None, conf=1e-4)
    ]


def flip_a_bit(file):
    """Neither its size nor its time of writing tells."""
    before, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_search_writes_nothing_and_the_next_run_converts_under_it(index, monkeypatch):
    monkeypatch.setattr(ranking, "NOTICEABLY_SLOW", 3)
    shutil.copytree("index", "before")
    with pytest.warns(UserWarning, match="slower to search"):
        expected = results(index)
    assert all(file.read_bytes() == Path("before", *file.parts[1:]).read_bytes() for file in files("*"))
    scan = ranking.Leaders

    def converting_meanwhile(*given):
        found = scan(*given)
        assert index.update("in/a.jpg") == Update(unchanged=1)
        return found

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="slower to search"):
        patch.setattr(ranking, "Leaders", converting_meanwhile)
        assert results(index) == expected
    assert converted(index) == [True] * 3 and results(index) == expected and len(expected) == 3


@pytest.mark.parametrize(
    "fault", [SystemExit(), OSError(errno.ENOSPC, "No space left")], ids=["kill", "full"]
)
def test_a_conversion_that_stops_loses_nothing_and_goes_on_later(index, monkeypatch, fault):
    expected, fsync = results(index), os.fsync

    def failing_in_the_second(descriptor):
        if any(converted(index)):
            os.ftruncate(descriptor, 100)
            raise fault
        fsync(descriptor)

    stopping = pytest.warns(match="No space") if isinstance(fault, OSError) else pytest.raises(SystemExit)
    with monkeypatch.context() as patch, stopping:
        patch.setattr(os, "fsync", failing_in_the_second)
        index.update("in")
    assert converted(index) == [True, False, False] and results(index) == expected
    assert index.update("in") == Update(unchanged=3)
    assert converted(index) == [True] * 3 and results(index) == expected


def test_damage_gets_no_new_checksum(index, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(match="is damaged"):
        patch.setattr(IndexWriter, "merge", lambda _: flip_a_bit(files("objects")[0]))
        index.update("in")
    with pytest.warns(DamagedIndexWarning):
        assert len(results(index)) == 2


def test_a_run_with_nothing_to_convert_reads_each_part_once(index, monkeypatch):
    index.update("in")
    read, table = [], Segment.table
    monkeypatch.setattr(Segment, "table", lambda segment: read.append(segment.name) or table(segment))
    assert index.update("in") == Update(unchanged=3)
    assert sorted(read) == sorted(file.stem for file in files("objects"))


def test_damage_between_two_searches_is_found(index):
    index.update("in")
    expected = [one for one in results(index) if not one[0].endswith("b.jpg")]
    flip_a_bit(files("objects")[1])
    with pytest.warns(DamagedIndexWarning):
        assert results(index) == expected
