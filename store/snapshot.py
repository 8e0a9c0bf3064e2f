"""The store as one manifest describes it. The index is read when it is first needed."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from featshard.store.catalog import Catalog
from featshard.store.errors import DamagedStoreError
from featshard.store.locations import Locations
from featshard.store.logs import read_log
from featshard.store.manifest import INDEX, Manifest, Part, read_manifest, shard_file
from featshard.store.records import Arrays, Batch, Record
from featshard.store.shards import read_into, read_record

T = TypeVar("T")


class Failure(msgspec.Struct, frozen=True):
    """An input that gave no features."""

    id: str
    path: str
    reason: str
    killed_worker: bool = False


class Snapshot:
    def __init__(self, root: Path, manifest: Manifest | None = None) -> None:
        self.root = root
        self.manifest = manifest or read_manifest(root)
        self._locations: dict[str, Locations] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.root, self.manifest)

    @cached_property
    def catalog(self) -> Catalog:
        ids, images = read_log(self.root, self.manifest.ids), read_log(self.root, self.manifest.images)
        return Catalog(ids, images, self.manifest.sources)

    def failures(self) -> list[Failure]:
        return msgspec.json.Decoder(Failure).decode_lines(read_log(self.root, self.manifest.failures))

    def attachment(self, part: Part) -> Path:
        read_log(self.root, (part,))  # checks it
        return self.root / INDEX / part.name

    def locations(self, version_id: str) -> Locations:
        if version_id not in self._locations:
            series = self.manifest.series[version_id]
            self._locations[version_id] = Locations(read_log(self.root, series.locations), series.shards)
        return self._locations[version_id]

    def places(self, version_id: str) -> NDArray[np.intp]:
        """For every image, the index of its record in the version's locations, or -1."""
        return self.locations(version_id).find(self.catalog.keys(self.manifest.series[version_id].version))

    def read(self, version_id: str, location: tuple[bytes, int, int, int, int]) -> Record:
        key, shard, offset, size, rows = location
        return Record(key, read_record(f"{self.root}/{shard_file(version_id, shard)}", key, offset, size), rows)

    def read_batch(self, version_id: str, locations: NDArray[Any]) -> Arrays:
        fields, root = self.manifest.series[version_id].version.fields, str(self.root)
        batch = Batch(fields, len(locations), int(locations["rows"].max(initial=0)))
        for key, shard, offset, _, _ in locations.tolist():
            read_into(batch, f"{root}/{shard_file(version_id, shard)}", key, offset)
        return batch.arrays()

    def newer(self) -> "Snapshot | None":
        """The present state, if the store has changed since this snapshot."""
        latest = Snapshot(self.root)
        return None if latest.manifest.generation == self.manifest.generation else latest


def on_latest(root: Path, work: Callable[[Snapshot], T]) -> T:
    """Run `work` on the store, and again if a writer removed a file from under it."""
    snapshot = Snapshot(root)
    while True:
        try:
            return work(snapshot)
        except DamagedStoreError:
            if (newer := snapshot.newer()) is None:
                raise
            snapshot = newer
