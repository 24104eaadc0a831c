"""Several arrays in one value, read back without a copy.

NPZ and safetensors both copy on reading from memory, and that would be most of the time of a large hit.
The format is the length of a JSON header in 4 little-endian bytes, the header, and each array's bytes in C
order. The header and each array are padded to a multiple of 16 bytes.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 16


def pack(arrays: Sequence[NDArray[Any]], notes: Any = None) -> bytes:
    """Join arrays and `notes`, which is any JSON data, into one value."""
    header = json.dumps({"arrays": [(a.dtype.str, a.shape) for a in arrays], "notes": notes}).encode()
    parts = [memoryview(len(header).to_bytes(4, "little") + header)]
    parts += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
    return b"".join(piece for part in parts for piece in (part, bytes(-len(part) % ALIGNMENT)))


def unpack(data: memoryview) -> tuple[list[NDArray[Any]], Any]:
    """Return the arrays and the notes.

    The arrays are writable, as torch requires, and share writable `data`.
    """
    if data.readonly:
        data = memoryview(bytearray(data))
    offset = 4 + int.from_bytes(data[:4], "little")
    header = json.loads(bytes(data[4:offset]))
    arrays = []
    for dtype, shape in header["arrays"]:
        offset += -offset % ALIGNMENT
        arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape))
        offset += arrays[-1].nbytes
    return arrays, header["notes"]
