"""Checks every byte of a store against the manifest, and names the images that damage affects."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.errors import DamagedStoreError
from featshard.store.logs import read_log
from featshard.store.manifest import Shard, shard_file
from featshard.store.shards import file_checksum
from featshard.store.snapshot import Snapshot, on_latest
from featshard.store.vacuum import live_records, rewrite_shards
from featshard.store.writer import open_writer

OnProgress = Callable[[int, int], None]  # bytes checked, bytes in all


@dataclass(frozen=True)
class Damage:
    file: str
    problem: str
    group: str
    images: list[str]  # those whose record cannot be read; the shard's others still can


@dataclass
class VerifyReport:
    images: int
    shards: int
    bytes: int
    damage: list[Damage] = field(default_factory=list)


def verify(root: Path, on_progress: OnProgress = lambda done, total: None) -> VerifyReport:
    """Changes nothing, and is safe beside a writer. A damaged index or manifest raises."""
    return on_latest(root, lambda snapshot: _check(snapshot, on_progress, _ensure_still_listed))


def repair(root: Path, on_progress: OnProgress = lambda done, total: None) -> VerifyReport:
    """Replace each damaged shard by its intact records. The next extraction computes the others."""
    with open_writer(root) as writer:

        def salvage(snapshot: Snapshot, version_id: str, number: int, intact: NDArray[Any]) -> None:
            rewrite_shards(writer, snapshot, version_id, {number: intact})

        return _check(writer.snapshot(), on_progress, salvage)


def _check(
    snapshot: Snapshot, on_progress: OnProgress, on_damage: Callable[[Snapshot, str, int, NDArray[Any]], None]
) -> VerifyReport:
    for log in snapshot.manifest.logs():
        read_log(snapshot.root, log)  # reading checks it
    sizes = [shard.size for series in snapshot.manifest.series.values() for shard in series.shards.values()]
    report = VerifyReport(len(snapshot.catalog), len(sizes), sum(sizes))
    done = 0
    for version_id, series in snapshot.manifest.series.items():
        live, keys = live_records(snapshot, version_id), snapshot.catalog.keys(series.version)
        for number, shard in series.shards.items():
            file = shard_file(version_id, number)
            if problem := _problem(snapshot.root / file, shard):
                intact = np.array([_can_read(snapshot, version_id, each) for each in live[number].tolist()], bool)
                positions = np.flatnonzero(np.isin(keys, live[number]["key"][~intact]))
                images = [snapshot.catalog.id(position) for position in positions.tolist()]
                report.damage.append(Damage(file, problem, series.version.group, images))
                on_damage(snapshot, version_id, number, live[number][intact])
            done += shard.size
            on_progress(done, report.bytes)
    return report


def _problem(path: Path, shard: Shard) -> str | None:
    try:
        if (size := path.stat().st_size) != shard.size:
            return f"has {size} bytes instead of {shard.size}"
        return None if file_checksum(path) == shard.checksum else "differs from its checksum"
    except FileNotFoundError:
        return "is missing"


def _can_read(snapshot: Snapshot, version_id: str, location: tuple[bytes, int, int, int, int]) -> bool:
    try:
        snapshot.read(version_id, location)
    except DamagedStoreError:
        return False
    return True


def _ensure_still_listed(snapshot: Snapshot, version_id: str, number: int, intact: NDArray[Any]) -> None:
    """A shard that vacuum removed during the check is no damage: start again from the new manifest."""
    newer = snapshot.newer()
    if newer and shard_file(version_id, number) not in newer.manifest.files():
        raise DamagedStoreError(f"{snapshot.root} changed during the check.")
