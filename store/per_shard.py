"""Indexes in memory, built shard by shard. Shards never change, so a growing store costs only its new ones."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.store.errors import DamagedStoreError
from featshard.store.layout.manifest import Shard, shard_file
from featshard.store.layout.versions import Version
from featshard.store.reader import FeatureStore
from featshard.store.snapshot import Snapshot


class Index[T](NamedTuple):
    pieces: list[tuple[int, T]]  # each shard's, with the place of its first record in the version's locations
    places: NDArray[np.intp]  # of each image's record, or -1
    records: int


class PerShard[T]:
    """`derive` gets a version and the locations of one shard's records."""

    def __init__(self, derive: Callable[[Snapshot, Version, NDArray[Any]], T]) -> None:
        self._derive, self._building = derive, threading.Lock()
        self._pieces: dict[tuple[int, Shard], T] = {}
        self._built: tuple[object, Index[T]] | None = None

    def of(self, store: FeatureStore, group: str) -> Index[T]:
        snapshot, version_id = store.snapshot, store.version(group).id
        with self._building:
            if not self._built or self._built[0] != (snapshot.manifest.state, version_id):
                self._built = (snapshot.manifest.state, version_id), self._build(snapshot, version_id)
            index = self._built[1]
            if len(index.pieces) < len(snapshot.manifest.series[version_id].shards):  # they may be mended soon
                self._built = None
            return index

    def _build(self, snapshot: Snapshot, version_id: str) -> Index[T]:
        entries, series = snapshot.locations(version_id).entries, snapshot.manifest.series[version_id]
        starts = np.flatnonzero(np.diff(entries["shard"].astype(np.int64), prepend=-1)).tolist()
        keys = [(number, series.shards[number]) for number in entries["shard"][starts].tolist()]
        places = snapshot.places(version_id)
        for key, start in zip(keys, starts, strict=True):
            try:
                if key not in self._pieces:
                    self._pieces[key] = self._derive(snapshot, series.version, entries[start : start + key[1].records])
            except DamagedStoreError:  # its images cannot be found until it is repaired; the others can
                if (newer := snapshot.newer()) and shard_file(version_id, key[0]) not in newer.manifest.files:
                    raise  # vacuum has moved them
                places[(places >= start) & (places < start + key[1].records)] = -1
        self._pieces = {key: self._pieces[key] for key in keys if key in self._pieces}
        pieces = [(start, self._pieces[key]) for key, start in zip(keys, starts, strict=True) if key in self._pieces]
        return Index(pieces, places, len(entries))
