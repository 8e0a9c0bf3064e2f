"""Stores of generated records whose images are real files."""

from featshard.pipelines.extraction.scanning import scan
from featshard.store.layout import records
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.shards import ShardWriter
from featshard.store.writer import open_writer
from tests.support.stores import REGIONS, arrays_of


def add_folder(root, folder, name=None, versions=(REGIONS,)):
    """Like extraction, without a model."""
    files = {file: content_digest((folder / file.path).read_bytes()) for file in scan([folder], name)}
    with open_writer(root, create=True) as writer:
        shards = []
        for version in versions:
            writer.declare(version)
            shard = ShardWriter(writer.scratch, version, device="cpu", precision="float32")
            for key in set(files.values()):
                shard.add(records.encode(key, version.fields, arrays_of(key[0], version)))
            shards.append(shard.seal())
        writer.publish(shards, [ImageEntry(at.id, at.source, key, at.stamp, 120, 120) for at, key in files.items()])
    return root
