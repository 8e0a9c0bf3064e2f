"""Checks every byte of a store against the manifest, and names the images that damage affects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.store.backends.opening import Location
from featshard.store.errors import DamagedStoreError
from featshard.store.layout.copies import Problems, intact_manifests, intact_parts
from featshard.store.layout.manifest import SPARE, shard_file
from featshard.store.snapshot import Snapshot, on_latest
from featshard.store.upkeep.vacuum import live_records

OnProgress = Callable[[int, int], None]  # bytes checked, bytes in all


@dataclass(frozen=True)
class Damage:
    file: str
    problem: str
    group: str | None  # None for the manifest and the index, whose other copy is intact
    images: list[str]  # those whose record cannot be read; the shard's others still can


@dataclass(frozen=True)
class VerifyReport:
    images: int
    shards: int
    bytes: int
    damage: list[Damage]


class DamagedShard(NamedTuple):
    version_id: str
    number: int
    lost: list[int]  # positions in the catalog
    damage: Damage


def verify(store: Location, on_progress: OnProgress = lambda done, total: None) -> VerifyReport:
    """Changes nothing, and is safe beside a writer. It raises if both copies of an index file are damaged."""
    intact: set[int] = set()

    def check(snapshot: Snapshot) -> VerifyReport:
        damage = damaged_index(snapshot) + [each.damage for each in damaged_shards(snapshot, on_progress, intact)]
        removed = snapshot.manifest.files.keys() - Snapshot(snapshot.storage).manifest.files.keys()
        if any(each.file.removeprefix(f"{SPARE}/") in removed for each in damage):
            raise DamagedStoreError(f"{store} changed during the check.")  # vacuum removed it, which is no damage
        sizes = [shard.size for shard in snapshot.manifest.shards()]
        return VerifyReport(len(snapshot.catalog), len(sizes), sum(sizes), damage)

    return on_latest(Snapshot(store), lambda snapshot: check(snapshot.for_whole_files()))


def damaged_index(snapshot: Snapshot) -> list[Damage]:
    problems: Problems = {}
    list(intact_manifests(snapshot.storage, problems))
    for part in snapshot.manifest.parts():
        list(intact_parts(snapshot.storage, part, problems))
    return [Damage(name, problem, None, []) for name, problem in problems.items()]


def damaged_shards(snapshot: Snapshot, on_progress: OnProgress, intact: set[int]) -> Iterator[DamagedShard]:
    """`intact` gathers the numbers of the shards that have passed, which are not read again."""
    manifest = snapshot.manifest
    done, total = 0, sum(shard.size for shard in manifest.shards())
    for version_id, series in manifest.series.items():
        problems = {}
        for number, shard in series.shards.items():
            if number not in intact and (problem := snapshot.problem_of(shard_file(version_id, number))):
                problems[number] = problem
            else:
                intact.add(number)
            on_progress(done := done + shard.size, total)
        if not problems:
            continue
        live, places = live_records(snapshot, version_id), snapshot.places(version_id)
        locations = snapshot.locations(version_id)
        for number, problem in problems.items():
            unreadable = locations.find(live[number]["key"][~readable(snapshot, version_id, live[number])])
            lost = np.flatnonzero(np.isin(places, unreadable)).tolist()
            ids = [snapshot.catalog.id(position) for position in lost]
            yield DamagedShard(
                version_id, number, lost, Damage(shard_file(version_id, number), problem, series.version.group, ids)
            )


def readable(snapshot: Snapshot, version_id: str, locations: NDArray[Any]) -> NDArray[np.bool_]:
    found = np.ones(len(locations), bool)
    for index, location in enumerate(locations.tolist()):
        try:
            snapshot.read(version_id, location)
        except DamagedStoreError:
            found[index] = False
    return found
