"""One image's arrays as bytes: a checksum, the byte size of each field, then the fields."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from featshard.store.layout.versions import Field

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


def with_key(record: Record, key: bytes) -> Record:
    body = record.data[CHECKSUM_SIZE:]
    return Record(key, _checksum(key, body) + body, record.rows)


def is_intact(key: bytes, data: bytes | memoryview) -> bool:
    return data[:CHECKSUM_SIZE] == _checksum(key, memoryview(data)[CHECKSUM_SIZE:])


def is_finite(array: NDArray[Any]) -> bool:
    if array.dtype == np.float16:  # by the exponent's bits: NumPy's own test is 20 times slower for this type
        return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(array).all())


class Batch:
    """Stacked, zero-padded arrays. The system copies each record from its file straight into its row."""

    def __init__(self, fields: Sequence[Field], size: int, rows: int) -> None:
        self._fields = fields
        self._header = struct.Struct(f"<{CHECKSUM_SIZE}s{len(fields)}I")
        self._arrays = [np.empty((size, *field.shape_with(rows)), field.dtype) for field in fields]
        self._bytes = [array.reshape(-1).view(np.uint8).data for array in self._arrays]
        self._strides = [array.nbytes // (size or 1) for array in self._arrays]
        self._sparse = [number for number, field in enumerate(fields) if field.sparse]
        self._sizes: list[Sequence[int]] = [()] * size
        self._last_size = 0
        self._last_sizes: Sequence[int] = ()

    def read(self, row: int, key: bytes, size: int, read_into: Callable[[list[Any]], int]) -> bool:
        """False if the record is damaged. `read_into` fills buffers from its start, like `os.readv`."""
        # A record as long as the last one nearly always has its layout too, which saves a read.
        if size == self._last_size and self._read_fields(row, key, self._last_sizes, read_into):
            return True
        read_into([header := bytearray(self._header.size)])
        self._last_size, self._last_sizes = size, self._header.unpack(header)[1:]
        if self._header.size + sum(self._last_sizes) != size:  # a damaged size must not decide the memory taken
            self._last_size = 0
            return False
        return self._read_fields(row, key, self._last_sizes, read_into)

    def _read_fields(self, row: int, key: bytes, sizes: Sequence[int], read_into: Callable[[list[Any]], int]) -> bool:
        header = bytearray(self._header.size)
        parts: list[Any] = [
            whole[row * stride : row * stride + (size if size < stride else stride)]
            for whole, stride, size in zip(self._bytes, self._strides, sizes, strict=True)
        ]
        for number in self._sparse:
            parts[number] = bytearray(sizes[number])
        if read_into([header, *parts]) != self._last_size:
            return False
        if header != self._header.pack(_checksum(key, header[CHECKSUM_SIZE:], *parts), *sizes):
            return False
        for number in self._sparse:
            _expand(parts[number], self._arrays[number][row].reshape(-1))
        self._sizes[row] = sizes
        return True

    def arrays(self) -> Arrays:
        """By field, and "count": the length of each record's first variable field, or 1."""
        stacked, counts = {}, np.ones(len(self._sizes), np.int64)
        for field, array, lengths in reversed(self._with_lengths()):
            if field.is_variable:
                counts = lengths
                if lengths.min(initial=array.shape[1]) < array.shape[1]:
                    array[np.arange(array.shape[1]) >= lengths[:, None]] = 0
                    array = np.ascontiguousarray(array[:, : lengths.max()])
            stacked[field.name] = array
        return dict(reversed(stacked.items())) | {"count": counts}

    def records(self) -> list[Arrays]:
        """Each record's arrays, without padding."""
        fields = self._with_lengths()
        return [
            {
                field.name: array[row, : lengths[row]] if field.is_variable else array[row]
                for field, array, lengths in fields
            }
            for row in range(len(self._sizes))
        ]

    def _with_lengths(self) -> list[tuple[Field, NDArray[Any], NDArray[np.int64]]]:
        sizes = np.array(self._sizes, np.int64).reshape(-1, len(self._fields))
        return [
            (field, array, of_field // (math.prod(field.shape[1:]) * array.itemsize))
            for field, array, of_field in zip(self._fields, self._arrays, sizes.T, strict=True)
        ]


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
