"""A generated world that is quick to learn: each image shows one coloured animal, and its captions say so."""

import json
from itertools import product

import numpy as np

from featshard.captioner.config import ModelConfig, Schedule, Stage
from featshard.captioner.models.transformer import TransformerConfig
from featshard.store.layout import records
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.manifest import Source
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import VARIABLE, Field, Version, scored_ids
from featshard.store.writer import open_writer

COLOURS, ANIMALS = ["red", "black", "white"], ["dog", "cat", "horse"]
KINDS = list(product(range(3), range(3)))
REGION_FIELDS = (
    Field("features", "float16", (VARIABLE, 16)),
    Field("boxes", "float32", (VARIABLE, 4)),
    *scored_ids("labels", "label_scores"),
)
SCHEDULE = Schedule(
    xe=Stage(epochs=12, images=9, learning_rate=0.02, patience=20),
    scst=Stage(epochs=1, images=9, learning_rate=1e-4, patience=20),
    baseline="mean",
    max_words=8,
)


def quick_config(name, dropout=0.0):
    if name == "transformer":
        return TransformerConfig(name=name, width=24, layers=1, heads=2, feed_forward=24, grid_side=2, dropout=dropout)
    extras = {"add_grid": name == "cfg", "cosine_sharpness": 5.0 if name == "sda-gs" else None}
    return ModelConfig(name=name, embedding=24, hidden=24, attention=8, dropout=dropout, **extras)


def versions(recipe):
    return [
        Version("regions", recipe, REGION_FIELDS, {"labels": ANIMALS}),
        Version("grid", recipe, (Field("features", "float16", (4, 4, 16), sparse=True),)),
        Version("global", recipe, (Field("features", "float16", (16,)),)),
        Version("concepts", recipe, scored_ids("words", "scores"), {"words": [*ANIMALS, "dining table"]}),
    ]


def subject(number):
    colour, animal = KINDS[number % 9]
    return f"{COLOURS[colour]} {ANIMALS[animal]}"


def scene(number):
    """The animal is in the first region, which is the top left quarter of the grid."""
    random, (colour, animal), count = np.random.default_rng(number), KINDS[number % 9], 2 + number % 2
    regions, grid = random.uniform(0, 0.3, (count, 16)), random.uniform(0, 0.3, (4, 4, 16))
    regions[0, [colour, 3 + animal]] += 3
    grid[:2, :2, [colour, 3 + animal]] += 3
    boxes = np.array([[0, 0, 50, 50], [50, 50, 100, 100], [50, 0, 100, 50]], np.float32)[:count]
    labels = {"labels": np.full(count, animal, np.int32), "label_scores": np.ones(count, np.float32)}
    return {
        "regions": {"features": regions.astype(np.float16), "boxes": boxes, **labels},
        "grid": {"features": grid.astype(np.float16)},
        "global": {"features": grid.mean((0, 1)).astype(np.float16)},
        "concepts": {"words": np.array([animal, 3], np.int32), "scores": np.array([0.9, 0.01], np.float32)},
    }


def write_store(root, numbers, groups=("regions", "grid", "global", "concepts"), model="generated", folder="scenes"):
    keys = {number: content_digest(b"scene %d" % number) for number in numbers}
    with open_writer(root, create=True) as writer:
        shards = []
        for version in (each for each in versions({"model": model}) if each.group in groups):
            writer.declare(version)
            shard = ShardWriter(writer.scratch, version, device="cpu", precision="float32")
            for number, key in keys.items():
                shard.add(records.encode(key, version.fields, scene(number)[version.group]))
            shards.append(shard.seal())
        source = Source(folder, "/data/scenes")
        writer.publish(
            shards,
            [ImageEntry(f"{folder}/scene{number}.jpg", source, key, 0, 100, 100) for number, key in keys.items()],
        )
    return root


def write_captions(path, train, val, test):
    """In Karpathy's format."""
    images = [
        {
            "filename": f"scene{number}.jpg",
            "split": split,
            "sentences": [
                {"raw": text.format(subject(number))} for text in ("a {} runs", "a {} runs", "the {} on a hill")
            ],
        }
        for split, numbers in (("train", train), ("val", val), ("test", test))
        for number in numbers
    ]
    path.write_text(json.dumps({"images": images}))
    return path
