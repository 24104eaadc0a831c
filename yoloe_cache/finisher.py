"""The checkpoint's own layer over the encoder's vectors, remembered in memory.

On a CPU that layer is most of the time of a class change.
"""

from typing import Any

import numpy as np
import torch
import xxhash
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor

from cache_core.forks import ForkSafeLock
from yoloe_cache import upstream

MOST_VECTORS = 4096

# By the content of the layer and of the vector, so no edit of a model can outdate an entry.
_finished: LRUCache[tuple[bytes, bytes], NDArray[Any]] = LRUCache(MOST_VECTORS)
_lock = ForkSafeLock()


def finished(network: upstream.Network, raw: Tensor) -> Tensor:
    """`upstream.finish_embeddings`."""
    weights = upstream.finishing_weights(network)
    is_plain = all(w.is_cpu and w.dtype == torch.float32 for w in weights) and not torch.is_autocast_enabled(
        "cpu"
    )
    if not weights or not is_plain or len(raw) > MOST_VECTORS:
        return upstream.finish_embeddings(network, raw)
    layer = b"".join(xxhash.xxh3_128_digest(w.detach().contiguous().numpy().data) for w in weights)
    keys = [(layer, row.tobytes()) for row in raw.numpy()]
    with _lock:
        vectors = {key: vector for key in keys if (vector := _finished.get(key)) is not None}
    if missing := [row for row, key in enumerate(keys) if key not in vectors]:
        computed = upstream.finish_embeddings(network, raw[missing])[0].numpy()
        new = {keys[row]: vector.copy() for row, vector in zip(missing, computed, strict=True)}
        vectors |= new
        with _lock:
            _finished.update(new)
    return torch.from_numpy(np.stack([vectors[key] for key in keys]))[None]
