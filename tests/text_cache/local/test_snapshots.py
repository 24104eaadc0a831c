"""Where every engine takes its snapshots."""

import numpy as np
import pytest

from text_cache.local.snapshots import stops

END = 2
MESSAGES = np.array(([5] * 99 + [END]) * 12 + [5] * 20, np.int32)


@pytest.mark.parametrize(
    "start, matched, state_bytes, expected",
    [
        (0, 0, 1000, [100, 600, 700, 800, 900, 1000, 1100, 1200, 1219]),
        (1000, 1050, 1000, [1050, 1100, 1200, 1219]),
        (1100, 1195, 1000, [1195, 1219]),
        (1219, 1220, 1000, []),
        (0, 350, 150 * 2**20, [350, 700, 1000]),
    ],
)
def test_stops_are_at_ends_and_branches_and_further_apart_for_large_states(
    start, matched, state_bytes, expected
):
    assert stops(MESSAGES, start, matched, [END], state_bytes) == expected
