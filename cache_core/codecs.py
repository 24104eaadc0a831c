"""How values become bytes. Nothing is ever pickled."""

import io
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

V = TypeVar("V")

_NPY_1 = b"\x93NUMPY\x01\x00"


class Codec(ABC, Generic[V]):
    """Converts one type of value. Every caller of a key gets the same object, so values must not change."""

    @abstractmethod
    def encode(self, value: V) -> bytes:
        """Return the stored form of a value."""

    @abstractmethod
    def decode(self, data: memoryview) -> V:
        """Rebuild a value from `data`, whose checksum has been verified."""

    @abstractmethod
    def size(self, value: V) -> int:
        """Return the bytes of memory that a value keeps alive."""

    def snapshot(self, value: V) -> V:
        """Return a value that its producer can't change any more. The default suits immutable types."""
        return value


class BytesCodec(Codec[bytes]):
    """Stores bytes unchanged."""

    def encode(self, value: bytes) -> bytes:
        return value

    def decode(self, data: memoryview) -> bytes:
        return bytes(data)

    def size(self, value: bytes) -> int:
        return len(value)

    def snapshot(self, value: bytes) -> bytes:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise TypeError(f"This cache holds bytes, not {type(value).__name__}.")
        return bytes(value)


class ArrayCodec(Codec[NDArray[Any]]):
    """Read-only numpy arrays, stored in the NPY format."""

    def encode(self, value: NDArray[Any]) -> bytes:
        buffer = io.BytesIO()
        np.lib.format.write_array(buffer, value, allow_pickle=False)
        return buffer.getvalue()

    def decode(self, data: memoryview) -> NDArray[Any]:
        if data[: len(_NPY_1)] != _NPY_1:
            return self.snapshot(np.lib.format.read_array(io.BytesIO(data), allow_pickle=False))
        start = len(_NPY_1) + 2 + int.from_bytes(data[len(_NPY_1) : len(_NPY_1) + 2], "little")
        shape, is_fortran, dtype = _parsed_header(bytes(data[len(_NPY_1) : start]))
        return self.snapshot(
            np.frombuffer(data[start:], dtype).reshape(shape, order="F" if is_fortran else "C")
        )

    def size(self, value: NDArray[Any]) -> int:
        return value.nbytes

    def snapshot(self, value: NDArray[Any]) -> NDArray[Any]:
        copy = np.array(value)
        copy.flags.writeable = False
        return copy


@lru_cache(64)
def _parsed_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parse a header once, because that takes far longer than reading a class's vector."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))
