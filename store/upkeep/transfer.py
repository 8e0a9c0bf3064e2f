"""Copies one store's images into another, as they are stored."""

from featshard.store.layout.shards import ShardWriter
from featshard.store.snapshot import Snapshot
from featshard.store.writer import StoreWriter


def copy_images(source: Snapshot, writer: StoreWriter) -> None:
    """Whatever the writer's store lacks, in the versions that both have."""
    target, shards = writer.at_opening, {}
    for version_id in source.manifest.series.keys() & target.manifest.series.keys():
        series, entries = source.manifest.series[version_id], source.locations(version_id).entries
        lacking = target.locations(version_id).find(entries["key"]) < 0
        for location in entries[lacking].tolist():
            origin = series.shards[location[1]]
            if (kind := (version_id, origin.device, origin.precision)) not in shards:
                shards[kind] = ShardWriter(writer.scratch, series.version, device=kind[1], precision=kind[2])
            shards[kind].add(source.read(version_id, location))
    images = map(source.catalog.entry, range(len(source.catalog)))
    new_images = [image for image in images if target.catalog.position(image.id) is None]
    writer.publish([shard.seal() for shard in shards.values()], new_images)
