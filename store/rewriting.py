"""Writes some of the records of shards into a new one. It has nothing of the others, not even in its free pages."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.layout.locations import KEY
from featshard.store.layout.shards import SealedShard, ShardWriter
from featshard.store.layout.versions import Version
from featshard.store.snapshot import Snapshot


def rewritten_shard(
    snapshot: Snapshot, version_id: str, kept: Mapping[int, NDArray[Any]], scratch: Path, named: Version | None = None
) -> list[SealedShard]:
    """`kept` has locations by shard, all of one device and precision. There is no shard if there are none.
    `named` is the version under another group's name."""
    series, locations = snapshot.manifest.series[version_id], np.concatenate(list(kept.values()))
    first = series.shards[next(iter(kept))]
    shard = ShardWriter(scratch, named or series.version, device=first.device, precision=first.precision)
    # Small records lie in LMDB's leaves, which every commit would copy if their keys came in any other order.
    keys = np.where(locations["size"] < mmap.PAGESIZE // 2, locations["key"].view(f"S{KEY.itemsize}"), b"")
    for record in snapshot.read_many(version_id, locations[keys.argsort(stable=True)]):
        shard.add(record)
    return [shard.seal()] if len(shard) else []
