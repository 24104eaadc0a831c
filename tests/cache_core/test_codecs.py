import io

import numpy as np
import pytest

from cache_core import ArrayCodec

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize(
    "array",
    [GRID, GRID.T, GRID[:, ::2], GRID[:0], GRID.astype(">i8"), np.array(True), np.ones(2, [("人", "f4")])],
)
def test_an_array_comes_back_as_it_was(array):
    codec = ArrayCodec()
    np.testing.assert_array_equal(codec.decode(memoryview(codec.encode(array))), array, strict=True)


def test_pickled_objects_are_never_read():
    np.save(file := io.BytesIO(), np.array([{}]))
    with pytest.raises(ValueError, match="OBJECT"):
        ArrayCodec().decode(file.getbuffer())
