"""The store as one manifest describes it. The index is read when it is first needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from featshard.store.errors import DamagedStoreError
from featshard.store.layout.catalog import Catalog
from featshard.store.layout.locations import Locations
from featshard.store.layout.logs import read_log, read_part
from featshard.store.layout.manifest import Log, Manifest, Part, read_manifest, shard_file
from featshard.store.layout.records import Batch, Record
from featshard.store.layout.shard_reading import check_size, read_into, read_record
from featshard.store.layout.versions import Version

T = TypeVar("T")
S = TypeVar("S", bound="BaseSnapshot")


class Failure(msgspec.Struct, frozen=True):
    """An input that gave no features."""

    id: str
    path: str
    reason: str
    killed_worker: bool = False


class BaseSnapshot(ABC):
    """Whatever does not depend on where the bytes come from: a folder or a service."""

    def __init__(self, location: str, manifest: Manifest) -> None:
        self.location, self.manifest = location, manifest
        self._locations: dict[str, Locations] = {}

    @abstractmethod
    def at(self, manifest: Manifest | None = None) -> Self:
        """The same store under this manifest, or under its present one."""

    @abstractmethod
    def attachment(self, part: Part) -> Path:
        """A checked file on this machine."""

    @abstractmethod
    def _read_log(self, log: Log) -> bytearray: ...

    @abstractmethod
    def _fill(self, batch: Batch, version_id: str, locations: NDArray[Any]) -> None: ...

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self._read_log(self.manifest.ids), self._read_log(self.manifest.images), self.manifest.sources)

    def failures(self) -> list[Failure]:
        return msgspec.json.Decoder(Failure).decode_lines(self._read_log(self.manifest.failures))

    def locations(self, version_id: str) -> Locations:
        if version_id not in self._locations:
            series = self.manifest.series[version_id]
            self._locations[version_id] = Locations(self._read_log(series.locations), series.shards)
        return self._locations[version_id]

    def places(self, version_id: str, positions: Any = slice(None)) -> NDArray[np.intp]:
        """For every image or for some, the index of its record in the version's locations, or -1."""
        return self.locations(version_id).find(self.catalog.keys(self.manifest.series[version_id].version, positions))

    def has_records(self, versions: Iterable[Version]) -> NDArray[np.bool_]:
        """For every image, whether it has a record in each of these versions."""
        found = np.ones(len(self.catalog), bool)
        for version in versions:
            found &= version.id in self.manifest.series and self.places(version.id) >= 0
        return found

    def read_batch(self, version_id: str, locations: NDArray[Any]) -> Batch:
        fields = self.manifest.series[version_id].version.fields
        batch = Batch(fields, len(locations), int(locations["rows"].max(initial=0)))
        self._fill(batch, version_id, locations)
        return batch

    def newer(self) -> Self | None:
        """The present state, if the store has changed since this snapshot."""
        latest = self.at()
        return None if latest.manifest.state == self.manifest.state else latest


class Snapshot(BaseSnapshot):
    def __init__(self, root: Path, manifest: Manifest | None = None) -> None:
        super().__init__(str(root), manifest or read_manifest(root))
        self.root = root

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.root, self.manifest)

    def at(self, manifest: Manifest | None = None) -> Self:
        return type(self)(self.root, manifest)

    def attachment(self, part: Part) -> Path:
        return read_part(self.root, part, memoryview(bytearray(part.size)))

    def shard_path(self, version_id: str, number: int) -> str:
        return f"{self.location}/{shard_file(version_id, number)}"

    def check_sizes(self, version_id: str) -> None:
        for number, shard in self.manifest.series[version_id].shards.items():
            check_size(Path(self.shard_path(version_id, number)), shard)

    def read(self, version_id: str, location: tuple[bytes, int, int, int, int]) -> Record:
        key, shard, offset, size, rows = location
        return Record(key, read_record(self.shard_path(version_id, shard), key, offset, size), rows)

    def _read_log(self, log: Log) -> bytearray:
        return read_log(self.root, log)

    def _fill(self, batch: Batch, version_id: str, locations: NDArray[Any]) -> None:
        by_shard: dict[int, list[tuple[int, bytes, int, int]]] = {}
        for row, (key, shard, offset, size, _) in enumerate(locations.tolist()):
            by_shard.setdefault(shard, []).append((row, key, offset, size))
        for shard, wanted in by_shard.items():
            read_into(batch, self.shard_path(version_id, shard), wanted)


def on_latest(snapshot: S, work: Callable[[S], T]) -> T:
    """Run `work`, and again on the store's present state if a writer removed a file from under it."""
    while True:
        try:
            return work(snapshot)
        except DamagedStoreError:
            if (newer := snapshot.newer()) is None:
                raise
            snapshot = newer
