"""Checks every byte of a store against the manifest, and names the images that damage affects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.store.errors import DamagedStoreError
from featshard.store.files import read_problem
from featshard.store.layout.logs import damaged_copies, read_log
from featshard.store.layout.manifest import SPARE, Shard, inspect_manifests, shard_file
from featshard.store.layout.shard_reading import file_checksum, size_problem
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


def verify(root: Path, on_progress: OnProgress = lambda done, total: None) -> VerifyReport:
    """Changes nothing, and is safe beside a writer. It raises if both copies of an index file are damaged."""
    intact: set[int] = set()

    def check(snapshot: Snapshot) -> VerifyReport:
        damage = damaged_index(snapshot) + [each.damage for each in damaged_shards(snapshot, on_progress, intact)]
        removed = snapshot.manifest.files.keys() - Snapshot(root).manifest.files.keys()
        if any(each.file.removeprefix(f"{SPARE}/") in removed for each in damage):
            raise DamagedStoreError(f"{root} changed during the check.")  # vacuum removed it, which is no damage
        sizes = [shard.size for series in snapshot.manifest.series.values() for shard in series.shards.values()]
        return VerifyReport(len(snapshot.catalog), len(sizes), sum(sizes), damage)

    return on_latest(Snapshot(root), check)


def damaged_index(snapshot: Snapshot) -> list[Damage]:
    problems = inspect_manifests(snapshot.root)[1]
    for part in snapshot.manifest.parts():
        if of_part := damaged_copies(snapshot.root, part):
            read_log(snapshot.root, (part,))  # raises unless one copy is intact
            problems |= of_part
    return [Damage(str(path.relative_to(snapshot.root)), problem, None, []) for path, problem in problems.items()]


def damaged_shards(snapshot: Snapshot, on_progress: OnProgress, intact: set[int]) -> Iterator[DamagedShard]:
    """`intact` gathers the numbers of the shards that have passed, which are not read again."""
    manifest = snapshot.manifest
    done, total = 0, sum(shard.size for series in manifest.series.values() for shard in series.shards.values())
    for version_id, series in manifest.series.items():
        problems = {}
        for number, shard in series.shards.items():
            if number not in intact and (problem := _problem(Path(snapshot.shard_path(version_id, number)), shard)):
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


def _problem(path: Path, shard: Shard) -> str | None:
    try:
        return size_problem(path, shard) or (
            None if file_checksum(path) == shard.checksum else "differs from its checksum"
        )
    except OSError as error:
        return read_problem(error)
