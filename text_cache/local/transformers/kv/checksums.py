"""Checksums at the speed of memory, which tell whether a tensor is still the one that was hashed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
import xxhash
from torch import Tensor

from cache_core.budget import MB

THREADED_BYTES = 32 * MB  # Less is read before threads have started.
CHUNK_WORDS = 2**22


def checksums(tensors: list[Tensor]) -> list[str]:
    # A pool takes no work once the main thread has ended.
    if sum(tensor.nbytes for tensor in tensors) < THREADED_BYTES or not threading.main_thread().is_alive():
        return list(map(checksum, tensors))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(checksum, tensors))


def checksum(tensor: Tensor) -> str:
    in_memory_order = tensor.detach().mT if is_transposed(tensor) else tensor.detach()
    data = in_memory_order.contiguous().reshape(-1).view(torch.uint8)
    return xxhash.xxh3_64_hexdigest((data if data.is_cpu else folded(data).cpu()).numpy().data)


def folded(data: Tensor) -> Tensor:
    """Reduce bytes to a few sums on their own device, because copying weights off a GPU takes seconds.

    Each word has its own odd factor, so a change to one word always shows, and so does nearly any other.
    """
    is_aligned = not (len(data) % 4 or data.storage_offset() % 4)
    words, factors = data.view(torch.int32) if is_aligned else data, _factors(data.device)
    return torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in words.split(CHUNK_WORDS)])


def is_transposed(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.mT.is_contiguous()


@cache
def _factors(device: torch.device) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (CHUNK_WORDS,), generator=seeded, device="cpu") * 2 + 1).to(device)
