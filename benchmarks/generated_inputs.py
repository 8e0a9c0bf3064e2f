"""Seeded photographs, regions and captions of realistic sizes, for benchmarks that may download nothing."""

import json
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
REGIONS = Version("regions", {"model": "generated"}, (Field("features", "float16", (VARIABLE, 2048)),))


def write_jpegs(folder: Path, count: int) -> list[Path]:
    """640×480. The grain makes them as slow to decode as photographs."""
    folder.mkdir()
    random, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(count)]
    grain = random.integers(0, 32, (480, 640, 3), np.uint8)
    for path in paths:
        shapes = Image.fromarray(random.integers(0, 200, (12, 16, 3), np.uint8)).resize((640, 480))
        Image.fromarray(np.minimum(shapes, 224) + grain).save(path, quality=90)
    return paths


def write_regions(root: Path, count: int) -> FeatureStore:
    random, source, entries = np.random.default_rng(0), Source("generated", "/generated"), []
    with open_writer(root, create=True) as writer:
        writer.declare(REGIONS)
        shard = ShardWriter(writer.scratch, REGIONS, device="cpu", precision="float32")
        for number in range(count):
            # An image's regions resemble each other, or all images would have the same mean.
            features = (random.normal(size=2048) + random.normal(size=(36, 2048))).clip(min=0).astype(np.float16)
            key = content_digest(b"%d" % number)
            shard.add(records.encode(key, REGIONS.fields, {"features": features}))
            entries.append(ImageEntry(f"generated/image{number}.jpg", source, key, 0, 640, 480))
        writer.publish([shard.seal()], entries)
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
