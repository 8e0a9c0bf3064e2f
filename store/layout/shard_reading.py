"""Reads a shard's records by position.

A sealed shard never changes, so each record's offset is noted once. Readers then use plain reads
instead of LMDB's memory map, which kills the process when a file is cut short or a page is damaged,
and whose handles can be neither opened twice nor carried across a fork.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from featshard.store.errors import DamagedStoreError
from featshard.store.files import read_problem
from featshard.store.layout import records
from featshard.store.layout.manifest import Shard
from featshard.store.layout.versions import Field

_REPAIR = "`featshard repair` computes the lost records again."


def read_record(path: str | Path, key: bytes, offset: int, size: int) -> bytes:
    """One record as it is stored, checked."""
    with _Reading(path) as descriptor:
        data = os.pread(descriptor, size, offset)
    if not records.is_intact(key, data):
        raise _damaged_record(path)
    return data


def read_into(batch: records.Batch, path: str, wanted: Iterable[tuple[int, bytes, int, int]]) -> None:
    """`wanted` has each record's row in the batch, its key, its offset and its size."""
    with _Reading(path) as descriptor:
        for row, key, offset, size in wanted:
            if not batch.read(row, key, size, partial(_read_at, descriptor, offset)):
                raise _damaged_record(path)


def read_spans(path: str, wanted: Iterable[tuple[int, memoryview]]) -> None:
    """Fill each buffer from its offset, unchecked: for a receiver who checks."""
    with _Reading(path) as descriptor:
        if any(os.preadv(descriptor, [buffer], offset) != len(buffer) for offset, buffer in wanted):
            raise _damaged_record(path)


def peek_fields(
    path: str, fields: Sequence[Field], locations: NDArray[Any], ids: str, scores: str
) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.int64]]:
    """A field of ids and its scores from many records, joined, and where each record's end. It skips the
    features, and so the checksum: use it to find images, never to hand out values."""
    offsets, names = locations["offset"].astype(np.int64), [field.name for field in fields]
    sizes = np.empty((len(offsets), len(fields)), "<u4")
    read_spans(
        path, zip((offsets + records.CHECKSUM_SIZE).tolist(), (row.data.cast("B") for row in sizes), strict=True)
    )
    starts = offsets[:, None] + records.CHECKSUM_SIZE + sizes[0].nbytes + sizes.cumsum(axis=1, dtype=np.int64) - sizes
    lengths = np.minimum(sizes[:, names.index(ids)] // 4, locations["rows"]).astype(np.int64)
    ends = lengths.cumsum()
    spans = list(zip((4 * (ends - lengths)).tolist(), (4 * ends).tolist(), strict=True))
    found = np.empty((2, 4 * ends[-1]), np.uint8)
    for name, data in zip((ids, scores), (row.data for row in found), strict=True):
        read_spans(
            path, zip(starts[:, names.index(name)].tolist(), (data[start:end] for start, end in spans), strict=True)
        )
    return found[0].view("<i4"), found[1].view("<f4"), ends


class _Reading:
    """Shards are opened for each read, which costs little, so that their number has no limit."""

    def __init__(self, path: str | Path) -> None:
        self._path = path

    def __enter__(self) -> int:
        try:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise self._damage(error) from None
        return self._descriptor

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        os.close(self._descriptor)
        if isinstance(error, OSError):
            raise self._damage(error) from None

    def _damage(self, error: OSError) -> DamagedStoreError:
        return DamagedStoreError(f"{self._path} {read_problem(error)}. {_REPAIR}")


def _read_at(descriptor: int, offset: int, buffers: list[Any]) -> int:
    return os.preadv(descriptor, buffers, offset)


def _damaged_record(path: str | Path) -> DamagedStoreError:
    return DamagedStoreError(f"{path} holds a damaged record. {_REPAIR}")


def size_problem(path: Path, entry: Shard) -> str | None:
    """The quick check, which finds a lost or cut shard without reading it."""
    try:
        size = path.stat().st_size
    except OSError as error:
        return read_problem(error)
    return None if size == entry.size else f"has {size} bytes instead of {entry.size}"


def check_size(path: Path, entry: Shard) -> None:
    if problem := size_problem(path, entry):
        raise DamagedStoreError(f"{path} {problem}. {_REPAIR}")


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()
