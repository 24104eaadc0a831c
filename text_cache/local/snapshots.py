"""Where every engine saves the state of recurrent layers, which can resume only where it was saved.

Runs hold the tokens and any attention layers' KV, as for other models. A snapshot is one more entry, with no
tokens, under a hash of all the tokens that it sums up.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cache_core import make_key
from text_cache.local.runs import Keys, Payload, Prefixes, PrefixMatch, Run, Tokens, chain_bytes, run_bytes

# A stop costs a pass of the model and a whole state, which saving fewer tokens doesn't repay. It also keeps
# the first pass longer than the models' convolutions.
MIN_STOP_GAP = 8
STATE_BYTES_PER_TOKEN = 2**19  # So the 150 MiB states of a 27B Qwen are 300 tokens apart.
MAX_MESSAGE_STOPS = 8


def stops(prompt: Tokens, start: int, matched: int, end_tokens: Sequence[int], state_bytes: int) -> list[int]:
    """Choose the lengths at which to save the state, while a prompt is computed from `start`.

    Runs cover its first `matched` tokens, and `end_tokens` end its messages.
    """
    ends = [int(end) for end in np.flatnonzero(np.isin(prompt[:-1], end_tokens)) + 1 if end > start]
    ends[1 : 1 - MAX_MESSAGE_STOPS] = []  # The first is often a system message, which others share.
    chosen, gap = [start], max(MIN_STOP_GAP, state_bytes // STATE_BYTES_PER_TOKEN)
    # Where this prompt parts from an earlier one, a third is likely to. Asking again needs the last stop.
    for stop in sorted({*ends, min(matched, len(prompt) - 1), len(prompt) - 1}):
        if stop - chosen[-1] >= gap:
            chosen.append(stop)
    return chosen[1:]


class Snapshot(NamedTuple):
    """The state after `length` tokens. The default stands for a sequence's start."""

    length: int = 0
    state: Payload = ()
    key: str = ""
    from_store: bool = False


START = Snapshot()


class Snapshots:
    """Finds and stores the snapshots that go with one root's runs."""

    def __init__(self, prefixes: Prefixes, root: str) -> None:
        self._prefixes, self._cache, self._root = prefixes, prefixes.cache, root

    def latest(self, tokens: Tokens, limit: int) -> Snapshot:
        """Find the last snapshot within `limit` tokens, the root's own or a shared one."""
        chains = [_keys(root, tokens) for root in (self._root, self._prefixes.shared_root) if root]
        width = MIN_STOP_GAP
        while limit > 0:  # Backwards in growing steps, so that few snapshots are fetched in vain.
            lengths = range(limit, max(limit - width, 0), -1)
            wanted = {keys.at(length - 1): length for length in lengths for keys in chains}
            found, fetched = self._cache.peek_many(wanted)
            if key := next(iter(found), None):
                return Snapshot(wanted[key], found[key].tensors, key, key in fetched)
            limit, width = limit - width, 4 * width
        return START

    def store(
        self,
        tokens: Tokens,
        taken: Mapping[int, Payload],
        token_bytes: Sequence[int],
        path: PrefixMatch,
        resumed: Snapshot = START,
    ) -> int:
        """Store the states `taken` at these lengths, and return the length up to which they need runs.

        Store those runs afterwards, so that a snapshot is evicted before the runs that it needs.
        """
        keys, kept = _keys(self._root, tokens), self._that_fit(taken, token_bytes)
        self._prefixes.touch(path)
        self.touch(resumed)
        self._cache.put_many({keys.at(length - 1): Run(tokens[:0].copy(), taken[length]) for length in kept})
        return max(kept, default=resumed.length)

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot.length:
            self._cache.touch([snapshot.key])

    def _that_fit(self, taken: Mapping[int, Payload], token_bytes: Sequence[int]) -> list[int]:
        """Choose the latest snapshots that fit the budget beside the runs that lead to them."""
        size = max((run_bytes(0, [part.nbytes for part in state]) for state in taken.values()), default=0)
        capacity = self._cache.capacity
        lengths = [length for length in sorted(taken) if chain_bytes(length, token_bytes) + size <= capacity]
        if len(lengths) < len(taken):
            warnings.warn("A prompt's KV and state exceed the cache's budget.", stacklevel=1)
        while lengths and chain_bytes(lengths[-1], token_bytes) + len(lengths) * size > capacity:
            del lengths[0]
        return lengths


def _keys(root: str, tokens: Tokens) -> Keys:
    return Keys(make_key(root, "state"), tokens)
