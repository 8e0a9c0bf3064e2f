"""Merges small shards and drops superseded records. Readers carry on meanwhile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.backends.opening import Location
from featshard.store.errors import NotFoundError
from featshard.store.layout.manifest import Manifest, Series
from featshard.store.layout.versions import recipe_settings
from featshard.store.rewriting import rewritten_shard
from featshard.store.snapshot import Failure, Snapshot
from featshard.store.writer import StoreWriter, open_writer

# A removal writes a whole shard of each group again, and pays for each byte and each record.
TARGET_SHARD_BYTES = 256 << 20
TARGET_SHARD_RECORDS = 25_000


@dataclass(frozen=True)
class StoreSize:
    shards: int
    records: int
    bytes: int


@dataclass(frozen=True)
class VacuumReport:
    before: StoreSize
    after: StoreSize


def vacuum(store: Location, *, drop_versions: Sequence[str] = ()) -> VacuumReport:
    """Each merged shard is published on its own, so an interrupted run keeps its progress and the
    disk needs room for only one."""
    with open_writer(store) as writer:
        before = _size(writer.manifest)
        if writer.manifest.is_mirror and not drop_versions:  # it follows its origin's merges
            writer.remove_unlisted()
            return VacuumReport(before, before)
        if unknown := [each for each in drop_versions if each not in writer.manifest.series]:
            known = ", ".join(writer.manifest.series) or "none"
            raise NotFoundError(f"{store} has no version {unknown[0]!r}. Its versions: {known}.")
        for version_id in drop_versions:
            writer.drop_version(version_id)
        snapshot = writer.snapshot()
        for version_id, series in snapshot.manifest.series.items():
            live = live_records(snapshot, version_id)
            for numbers in _merges(series, live):
                rewrite_shards(writer, snapshot, version_id, {number: live[number] for number in numbers})
        writer.compact_index()
        writer.remove_unlisted()
        return VacuumReport(before, _size(writer.manifest))


def reasons_to_keep(store: Location, version_ids: Sequence[str]) -> list[str]:
    """A sentence for each of these versions that is current, and for each other version that is made from one."""
    manifest = Snapshot(store).manifest
    reasons = [
        f"{id_} is the current version of {group}." for group, id_ in manifest.current.items() if id_ in version_ids
    ]
    return reasons + [
        f"{id_} is made from {value}."
        for id_, series in manifest.series.items()
        for _, value in recipe_settings(series.version.recipe)
        if value in version_ids and id_ not in version_ids
    ]


def live_records(snapshot: Snapshot, version_id: str) -> dict[int, NDArray[Any]]:
    """For each shard, the locations of the records that some image still uses."""
    places = snapshot.places(version_id)
    live = snapshot.locations(version_id).entries[np.unique(places[places >= 0])]
    live = live[np.lexsort((live["offset"], live["shard"]))]
    numbers = list(snapshot.manifest.series[version_id].shards)
    shard_column = np.ascontiguousarray(live["shard"])
    starts, ends = (shard_column.searchsorted(numbers, side) for side in ("left", "right"))
    return {number: live[start:end] for number, start, end in zip(numbers, starts, ends, strict=True)}


def rewrite_shards(
    writer: StoreWriter,
    snapshot: Snapshot,
    version_id: str,
    kept: dict[int, NDArray[Any]],
    failures: Sequence[Failure] = (),
) -> None:
    """Replace shards of one device and precision by a single one with the `kept` records of each."""
    shards = rewritten_shard(snapshot, version_id, kept, writer.scratch)
    writer.publish(shards, failures=failures, retire={version_id: kept.keys()})


def _merges(series: Series, live: dict[int, NDArray[Any]]) -> Iterator[list[int]]:
    """Sets of shards that are worth writing again as one."""
    wasteful = {number for number, shard in series.shards.items() if len(live[number]) < shard.records}
    bins: dict[tuple[str, str], list[list[int]]] = defaultdict(lambda: [[]])
    filled: dict[tuple[str, str], float] = defaultdict(float)
    for number, shard in series.shards.items():
        share = max(shard.size / TARGET_SHARD_BYTES, shard.records / TARGET_SHARD_RECORDS)
        if number in wasteful or share < 0.5:
            made_with = shard.device, shard.precision
            if filled[made_with] + share > 1:
                bins[made_with].append([])
                filled[made_with] = 0
            bins[made_with][-1].append(number)
            filled[made_with] += share
    for merges in bins.values():
        yield from (numbers for numbers in merges if len(numbers) > 1 or wasteful.intersection(numbers))


def _size(manifest: Manifest) -> StoreSize:
    shards = manifest.shards()
    return StoreSize(len(shards), sum(shard.records for shard in shards), sum(shard.size for shard in shards))
