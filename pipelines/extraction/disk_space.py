"""Says how much a job will write, and stops it when the disk cannot hold that."""

import math
import mmap
import shutil
from collections.abc import Mapping

from featshard.pipelines.reporting import format_bytes
from featshard.store.backends.opening import Location, open_storage
from featshard.store.errors import FeatshardError
from featshard.store.layout.manifest import Manifest
from featshard.store.layout.versions import Version

USUAL_REGIONS = 36
ENOUGH_TO_MEASURE = 8  # records


def expected_bytes(manifest: Manifest, versions: Mapping[str, Version], records: Mapping[str, int]) -> tuple[int, int]:
    """The least and the most. They differ until the store shows how well this backbone's grids pack."""
    ranges = [(_record_bytes(manifest, versions[group]), count) for group, count in records.items()]
    return sum(least * count for (least, _), count in ranges), sum(most * count for (_, most), count in ranges)


def has_room(store: Location, needed: int) -> bool:
    folder = open_storage(store).path("")
    return folder is None or needed <= shutil.disk_usage(folder).free


def no_room(store: Location, needed: int) -> FeatshardError:
    free = format_bytes(shutil.disk_usage(store).free)
    return FeatshardError(
        f"The disk of {store} has {free} free, and the remaining images need "
        f"at least {format_bytes(needed)}. Make room, or leave out a group with --features; then run it again."
    )


def _record_bytes(manifest: Manifest, version: Version) -> tuple[int, int]:
    most = version.largest_record(USUAL_REGIONS)
    if most > mmap.PAGESIZE // 2:  # LMDB gives large values whole pages
        most += mmap.PAGESIZE - most % mmap.PAGESIZE
    series = manifest.series.get(version.id)
    shards = list(series.shards.values()) if series else []
    if (records := sum(shard.records for shard in shards)) >= ENOUGH_TO_MEASURE:
        mean = sum(shard.size for shard in shards) // records
        return min(mean, most), mean  # small shards have a fixed cost that larger ones will spread
    masks = sum(math.prod(field.shape) // 8 for field in version.fields if field.sparse)
    return masks or most, most
