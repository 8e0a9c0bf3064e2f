"""Writes a shard with LMDB, and notes where each record lies in it."""

import hashlib
import mmap
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lmdb
import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from featshard.store.errors import FeatshardError
from featshard.store.files import sync
from featshard.store.layout.hiding import hidden_in_json
from featshard.store.layout.locations import LOCATION
from featshard.store.layout.manifest import FORMAT, Shard
from featshard.store.layout.records import Record
from featshard.store.layout.shard_reading import read_record
from featshard.store.layout.versions import Version

META_KEY = b"meta"
COMMIT_BYTES = 32 << 20  # LMDB holds a transaction's pages in memory
_CLASSIC_LMDB = 0  # the file format that every py-lmdb and lmdb-utils release reads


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
        self._made_with = device, precision
        self._rows: dict[bytes, int] = {}
        described = hidden_in_json(msgspec.to_builtins(version))  # shards are served and copied as they are
        meta = msgspec.json.encode({"format": FORMAT, "version": described, "device": device, "precision": precision})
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
        with self._path.open("rb") as file:
            checksum = hashlib.file_digest(file, xxh3_64).hexdigest()
        entry = Shard(len(self), self._path.stat().st_size, checksum, *self._made_with)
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


def _address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data
