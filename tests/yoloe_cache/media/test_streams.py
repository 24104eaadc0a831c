"""Reading ahead, in bounded memory."""

from threading import Barrier, Condition, Event

import numpy as np
import pytest

from yoloe_cache.bundled import PICTURE
from yoloe_cache.media import pictures, streams
from yoloe_cache.media.pictures import Picture


@pytest.mark.parametrize(("side", "ahead"), [(2, 4), (15, 2), (100, 1)])
def test_fewer_large_pictures_are_read_ahead(side, ahead, monkeypatch):
    made, is_first_taken, rests = [], Event(), Event()

    class Watched(Condition):
        def wait(self, timeout=None):
            if is_first_taken.is_set() and len(made) > 1:
                rests.set()
            return super().wait(timeout)

    def squares():
        for number in range(10):
            made.append(number)
            yield Picture(np.zeros((side, side, 3), np.uint8))
            is_first_taken.wait()

    monkeypatch.setattr(streams, "MAX_BYTES_AHEAD", 1000)
    monkeypatch.setattr(streams, "Condition", Watched)
    stream = streams.read_ahead(squares(), 4)
    next(stream)
    is_first_taken.set()
    assert rests.wait(30) and len(made) == 1 + ahead
    assert len(list(stream)) == 9


def test_pictures_are_decoded_at_the_same_time_and_come_in_order(monkeypatch):
    both, decode = Barrier(2, timeout=30), pictures._decode

    def decode_together(data, name):
        both.wait()
        return decode(data, name)

    monkeypatch.setattr(streams, "thread_count", lambda: 8)
    monkeypatch.setattr(pictures, "_decode", decode_together)
    given = [Picture(PICTURE) for _ in range(6)]
    assert list(streams.in_parallel(lambda picture: picture.shape and picture, given)) == given


def test_an_error_comes_after_all_that_was_before_it(monkeypatch):
    monkeypatch.setattr(streams, "thread_count", lambda: 8)
    stream = streams.batches(streams.in_parallel(int, "123x5"), 2)
    assert [next(stream), next(stream)] == [[1, 2], [3]]
    with pytest.raises(ValueError, match="'x'"):
        next(stream)


def test_large_pictures_make_smaller_batches(monkeypatch):
    monkeypatch.setattr(streams, "MAX_BYTES_AHEAD", 1000)
    arrays = [np.zeros(size, np.uint8) for size in (600, 600, 2000, 1, 1, 1, 1, 1)]
    assert [len(batch) for batch in streams.batches(arrays, 4)] == [2, 1, 4, 1]
