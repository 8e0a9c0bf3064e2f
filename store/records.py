"""One image's arrays as bytes: a checksum, the byte size of each field, then the fields."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from featshard.store.versions import VARIABLE, Field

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


def decode(fields: Sequence[Field], data: bytes) -> Arrays:
    """The arrays of a record. Most are read-only views of `data`."""
    offset = CHECKSUM_SIZE + 4 * len(fields)
    view = memoryview(data)
    arrays = {}
    for field, size in zip(fields, struct.unpack_from(f"<{len(fields)}I", data, CHECKSUM_SIZE), strict=True):
        part = view[offset : offset + size]
        values = _expand(field, part) if field.sparse else np.frombuffer(part, field.dtype)
        arrays[field.name] = values.reshape(field.shape)
        offset += size
    return arrays


def _checksum(key: bytes, body: bytes | memoryview) -> bytes:
    # Seeded with the key, so that another image's intact record does not pass for this one's.
    return xxh3_64_digest(body, seed=int.from_bytes(key[:8], "little"))


def _encode_field(field: Field, array: NDArray[Any]) -> bytes:
    expected = tuple(len(array) if size == VARIABLE else size for size in field.shape)
    if array.shape != expected or array.dtype != field.dtype:
        raise ValueError(f"{field.name} is {array.dtype} {array.shape}, not {field.dtype} {expected}")
    if not field.sparse:
        return array.tobytes()
    bits = np.ravel(array).view(f"u{array.itemsize}")  # by bits, so that a negative zero survives
    present = bits != 0
    return np.packbits(present).tobytes() + bits.compress(present).tobytes()


def _expand(field: Field, part: memoryview) -> NDArray[Any]:
    count = math.prod(field.shape)
    mask_size = -(-count // 8)
    present = np.unpackbits(np.frombuffer(part[:mask_size], np.uint8), count=count).view(bool)
    values = np.zeros(count, field.dtype)
    values[present.nonzero()[0]] = np.frombuffer(part[mask_size:], field.dtype)
    return values
