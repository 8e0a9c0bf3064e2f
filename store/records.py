"""One image's arrays as bytes: a checksum, the byte size of each field, then the fields."""

import math
import os
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from featshard.store.versions import Field

Arrays = dict[str, NDArray[Any]]
CHECKSUM_SIZE = 8


class Record(NamedTuple):
    key: bytes
    data: bytes
    rows: int  # the length of its longest variable field, so that a batch can be sized before reading


def encode(key: bytes, fields: Sequence[Field], arrays: Mapping[str, NDArray[Any]]) -> Record:
    parts = [_encode_field(field, arrays[field.name]) for field in fields]
    body = b"".join([struct.pack(f"<{len(parts)}I", *map(len, parts)), *parts])
    rows = max((len(arrays[field.name]) for field in fields if field.is_variable), default=0)
    return Record(key, _checksum(key, body) + body, rows)


def is_intact(key: bytes, data: bytes) -> bool:
    return data[:CHECKSUM_SIZE] == _checksum(key, memoryview(data)[CHECKSUM_SIZE:])


class Batch:
    """Stacked, zero-padded arrays. The system copies each record from its file straight into its row."""

    def __init__(self, fields: Sequence[Field], size: int, rows: int) -> None:
        self._fields = fields
        self._header = struct.Struct(f"<{CHECKSUM_SIZE}s{len(fields)}I")
        self._arrays = [np.empty((size, *field.shape_with(rows)), field.dtype) for field in fields]
        self._bytes = [array.reshape(-1).view(np.uint8).data for array in self._arrays]
        self._strides = [array.nbytes // (size or 1) for array in self._arrays]
        self._sparse = [number for number, field in enumerate(fields) if field.sparse]
        self._sizes: list[Sequence[int]] = []

    def read_next(self, descriptor: int, key: bytes, offset: int) -> bool:
        """False if the record is damaged."""
        row, header = len(self._sizes), os.pread(descriptor, self._header.size, offset).ljust(self._header.size)
        expected, *sizes = self._header.unpack(header)
        parts: list[Any] = [
            whole[row * stride : row * stride + size]
            for whole, stride, size in zip(self._bytes, self._strides, sizes, strict=True)
        ]
        for number in self._sparse:  # a damaged size must not decide how much memory is taken
            parts[number] = bytearray(min(sizes[number], 2 * self._strides[number]))
        if os.preadv(descriptor, parts, offset + len(header)) != sum(sizes):
            return False
        if _checksum(key, header[CHECKSUM_SIZE:], *parts) != expected:
            return False
        for number in self._sparse:
            _expand(parts[number], self._arrays[number][row].reshape(-1))
        self._sizes.append(sizes)
        return True

    def arrays(self) -> Arrays:
        """By field, and "count": the length of each record's first variable field, or 1."""
        stacked, counts = {}, []
        sizes = np.array(self._sizes, np.int64).reshape(-1, len(self._fields))
        for field, array, of_field in zip(self._fields, self._arrays, sizes.T, strict=True):
            if field.is_variable:
                counts.append(lengths := of_field // (math.prod(field.shape[1:]) * array.itemsize))
                if lengths.min(initial=array.shape[1]) < array.shape[1]:
                    array[np.arange(array.shape[1]) >= lengths[:, None]] = 0
                    array = np.ascontiguousarray(array[:, : lengths.max()])
            stacked[field.name] = array
        return stacked | {"count": counts[0] if counts else np.ones(len(sizes), np.int64)}


def _checksum(key: bytes, *parts: Any) -> bytes:
    # Seeded with the key, so that another image's intact record does not pass for this one's.
    checksum = xxh3_64(seed=int.from_bytes(key[:8], "little"))
    for part in parts:
        checksum.update(part)
    return checksum.digest()


def _encode_field(field: Field, array: NDArray[Any]) -> bytes:
    expected = field.shape_with(len(array))
    if array.shape != expected or array.dtype != field.dtype:
        raise ValueError(f"{field.name} is {array.dtype} {array.shape}, not {field.dtype} {expected}")
    if not field.sparse:
        return array.tobytes()
    bits = np.ravel(array).view(f"u{array.itemsize}")  # by bits, so that a negative zero survives
    present = bits != 0
    return np.packbits(present).tobytes() + bits.compress(present).tobytes()


def _expand(packed: Any, values: NDArray[Any]) -> None:
    mask_size = -(-len(values) // 8)
    present = np.unpackbits(np.frombuffer(packed, np.uint8, mask_size), count=len(values)).view(bool)
    values.view(np.uint8)[:] = 0
    values[present.nonzero()[0]] = np.frombuffer(packed, values.dtype, offset=mask_size)
