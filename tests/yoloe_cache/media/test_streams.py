"""Reading ahead, in bounded memory."""

from threading import Condition, Event

import numpy as np
import pytest

from yoloe_cache.media import streams
from yoloe_cache.media.pictures import Picture


@pytest.mark.parametrize(("side", "ahead"), [(2, 4), (15, 2), (100, 1)])
def test_fewer_large_pictures_are_read_ahead(side, ahead, monkeypatch):
    made, is_first_taken, rests = [], Event(), Event()

    class Watched(Condition):
        def wait(self, timeout=None):
            if is_first_taken.is_set() and len(made) > 1:
                rests.set()
            return super().wait(timeout)

    def pictures():
        for number in range(10):
            made.append(number)
            yield Picture(np.zeros((side, side, 3), np.uint8))
            is_first_taken.wait()

    monkeypatch.setattr(streams, "MAX_BYTES_AHEAD", 1000)
    monkeypatch.setattr(streams, "Condition", Watched)
    stream = streams.read_ahead(pictures(), 4)
    next(stream)
    is_first_taken.set()
    assert rests.wait(30) and len(made) == 1 + ahead
    assert len(list(stream)) == 9
