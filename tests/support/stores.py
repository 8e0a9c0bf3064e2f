"""Stores of generated records. An image's arrays follow from a seed, which stands for its content."""

import numpy as np

from featshard.store.layout import records
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.manifest import Source
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import VARIABLE, Field, Version
from featshard.store.writer import open_writer

REGIONS = Version(
    "regions",
    {"detector": {"model": "generated"}},
    (Field("features", "float16", (VARIABLE, 512)), Field("boxes", "float32", (VARIABLE, 4))),
    {"labels": ["cat", "dog"]},
)
GRID = Version("grid", {"backbone": "generated"}, (Field("features", "float16", (3, 3, 7), sparse=True),))


def arrays_of(seed, version=REGIONS):
    random = np.random.default_rng(seed)
    if version.group == "grid":
        return {"features": random.normal(size=(3, 3, 7)).clip(min=0).astype(np.float16)}
    count = 1 + seed % 9
    corners = random.uniform(0, 100, (count, 2)).astype(np.float32)
    return {
        "features": random.normal(size=(count, 512)).astype(np.float16),
        "boxes": np.hstack([corners, corners + 20]),
    }


def publish(writer, seeds, versions=(REGIONS, GRID), precision="float32"):
    """One shard for each version, of the images in `seeds`: id -> seed."""
    keys = {seed: content_digest(b"%d" % seed) for seed in seeds.values()}
    shards = []
    for version in versions:
        writer.declare(version, beside_others=True)
        shard = ShardWriter(writer.scratch, version, device="cpu", precision=precision)
        for seed, key in keys.items():
            shard.add(records.encode(key, version.fields, arrays_of(seed, version)))
        shards.append(shard.seal())
    sources = {name: Source(name.partition("/")[0], "/data/" + name.partition("/")[0]) for name in seeds}
    writer.publish(shards, [ImageEntry(name, sources[name], keys[seed], 0, 120, 120) for name, seed in seeds.items()])


def add(root, *shards, **options):
    with open_writer(root, create=True) as writer:
        for seeds in shards:
            publish(writer, seeds, **options)
    return root


def numbered(start, stop):
    return {f"photos/{seed}.jpg": seed for seed in range(start, stop)}


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def traces(root, *wanted):
    """The names of the files under `root` that have any of these bytes."""
    files = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    return [str(path.relative_to(root)) for path, content in files.items() if any(each in content for each in wanted)]


def marks_of(seed):
    """Bytes by which a content can be found: its digest, also as text, and its features."""
    digest, regions, grid = content_digest(b"%d" % seed), arrays_of(seed), arrays_of(seed, GRID)["features"]
    features = regions["features"].tobytes()
    return digest[:8], digest[8:], digest.hex().encode(), features[:32], features[-32:], grid[grid != 0].tobytes()


def assert_holds(store, seeds, versions=(REGIONS, GRID)):
    for version in versions:
        for name, seed in seeds.items():
            np.testing.assert_equal(store.get(name, version.id), arrays_of(seed, version))
