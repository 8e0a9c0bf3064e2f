"""Seeded photographs, features and captions of realistic sizes, for benchmarks that may download nothing."""

import json
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from featshard.store import FeatureStore
from featshard.store.layout import records
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.manifest import Source
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import VARIABLE, Field, Version
from featshard.store.writer import open_writer

VOCABULARY = 2536  # Flickr8k's
SHAPES = {"regions": (36, 2048), "grid": (14, 14, 768), "global": (768,)}


def write_jpegs(folder: Path, count: int) -> list[Path]:
    """640×480. The grain makes them as slow to decode as photographs."""
    folder.mkdir()
    random, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(count)]
    grain = random.integers(0, 32, (480, 640, 3), np.uint8)
    for path in paths:
        shapes = Image.fromarray(random.integers(0, 200, (12, 16, 3), np.uint8)).resize((640, 480))
        Image.fromarray(np.minimum(shapes, 224) + grain).save(path, quality=90)
    return paths


def write_features(root: Path, count: int, groups: Sequence[str] = ("regions",)) -> FeatureStore:
    random, source, shards = np.random.default_rng(0), Source("generated", "/generated"), []
    keys = [content_digest(b"%d" % number) for number in range(count)]
    with open_writer(root, create=True) as writer:
        for group in groups:
            shape = SHAPES[group]
            field = Field("features", "float16", (VARIABLE, *shape[1:]) if group == "regions" else shape)
            writer.declare(version := Version(group, {"model": "generated"}, (field,)))
            shard = ShardWriter(writer.scratch, version, device="cpu", precision="float32")
            for key in keys:
                # An image's vectors resemble each other, or all images would have the same mean.
                features = (random.normal(size=shape[-1]) + random.normal(size=shape)).clip(min=0).astype(np.float16)
                shard.add(records.encode(key, version.fields, {"features": features}))
            shards.append(shard.seal())
        entries = [ImageEntry(f"generated/image{n}.jpg", source, key, 0, 640, 480) for n, key in enumerate(keys)]
        writer.publish(shards, entries)
    return FeatureStore.open(root)


def write_captions(path: Path, store: FeatureStore) -> Path:
    """Five of 6 to 16 words for each image. From about 250 images on, every word is frequent enough to be kept."""
    random = np.random.default_rng(0)
    words = cycle(f"w{word}" for _ in range(10) for word in random.permutation(VOCABULARY))
    images = [
        {
            "filename": Path(image).name,
            "split": "train",
            "sentences": [{"raw": " ".join(islice(words, length))} for length in random.integers(6, 17, 5).tolist()],
        }
        for image in store.ids()
    ]
    path.write_text(json.dumps({"images": images}))
    return path
