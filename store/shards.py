"""Writes a shard with LMDB, and reads its records back by position.

A sealed shard never changes, so each record's offset is noted once. Readers then use plain reads
instead of LMDB's memory map, which kills the process when a file is cut short or a page is damaged,
and whose handles can be neither opened twice nor carried across a fork.
"""

import hashlib
import mmap
import os
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lmdb
import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from featshard.store import records
from featshard.store.errors import DamagedStoreError, FeatshardError
from featshard.store.files import read_problem, sync
from featshard.store.locations import LOCATION
from featshard.store.manifest import FORMAT, Shard
from featshard.store.records import Record
from featshard.store.versions import Field, Version

META_KEY = b"meta"
COMMIT_BYTES = 32 << 20  # LMDB holds a transaction's pages in memory
_CLASSIC_LMDB = 0  # the file format that every py-lmdb and lmdb-utils release reads
_REPAIR = "`featshard repair` computes the lost records again."


@dataclass(frozen=True)
class SealedShard:
    """A finished shard that the manifest does not list yet."""

    path: Path
    version_id: str
    entry: Shard
    locations: NDArray[Any]


class ShardWriter:
    """Writes one shard into a writer's scratch folder."""

    def __init__(self, scratch: Path, version: Version, *, device: str, precision: str) -> None:
        self._path = scratch / f"{secrets.token_hex(8)}.lmdb"
        self._version = version
        self._made_with = {"device": device, "precision": precision}
        self._rows: dict[bytes, int] = {}
        meta = msgspec.json.encode({"format": FORMAT, "version": version, **self._made_with})
        # Longer than a page, so that LMDB writes it once and never moves it: see _locate.
        self._meta = meta.ljust(mmap.PAGESIZE + 1)
        self._waiting = [(META_KEY, self._meta)]
        self._waiting_bytes = 0
        self.size = 0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, record: Record) -> None:
        self._rows[record.key] = record.rows
        self._waiting.append((record.key, record.data))
        self._waiting_bytes += len(record.data)
        self.size += len(record.data)
        if self._waiting_bytes >= COMMIT_BYTES:
            self._commit()

    def seal(self) -> SealedShard:
        self._commit()
        # The scratch folder carries the umask of the user who runs the job, which a remote worker lacks.
        self._path.chmod(self._path.parent.stat().st_mode & 0o666)
        sync(self._path)
        locations = self._locate()
        for key, _, offset, size, _ in locations.tolist():
            read_record(self._path, key, offset, size)
        entry = Shard(len(self), self._path.stat().st_size, file_checksum(self._path), **self._made_with)
        return SealedShard(self._path, self._version.id, entry, locations)

    def _open(self, **options: Any) -> lmdb.Environment:
        return lmdb.open(str(self._path), subdir=False, lock=False, lib_version=_CLASSIC_LMDB, **options)

    def _commit(self) -> None:
        # A map reserves addresses, not disk, so it can be generous.
        room = 4 * self.size + len(self._meta) + (64 << 20)
        try:
            with self._open(map_size=room, sync=False) as environment, environment.begin(write=True) as txn:
                txn.cursor().putmulti(self._waiting)
        except lmdb.Error as error:
            raise FeatshardError(f"Cannot write {self._path}. Is the disk full? LMDB says: {error}") from error
        self._waiting, self._waiting_bytes = [], 0

    def _locate(self) -> NDArray[Any]:
        """LMDB hands out addresses in its map of the file. The one value whose offset is found by
        searching the file turns them all into offsets."""
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            meta_offset = content.find(self._meta)
        with self._open(readonly=True) as environment, environment.begin(buffers=True) as txn:
            values = {bytes(key): (_address(value), len(value)) for key, value in txn.cursor()}
        start = values.pop(META_KEY)[0] - meta_offset
        rows = [(key, 0, address - start, size, self._rows[key]) for key, (address, size) in values.items()]
        return np.array(rows, LOCATION)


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


def check_size(path: Path, entry: Shard) -> None:
    """The quick check, which finds a lost or cut shard without reading it."""
    if not path.exists():
        raise DamagedStoreError(f"{path} is missing. {_REPAIR}")
    if (size := path.stat().st_size) != entry.size:
        raise DamagedStoreError(f"{path} has {size} bytes instead of {entry.size}. {_REPAIR}")


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def _address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data
