"""Large stores of generated records, which an extraction takes for its own."""

from pathlib import Path

import numpy as np

from featshard.extract.recipe import make_recipe
from featshard.extract.settings import ModelSettings
from featshard.store.layout import records
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.manifest import Source
from featshard.store.layout.records import Arrays
from featshard.store.layout.shards import SealedShard, ShardWriter
from featshard.store.layout.versions import VARIABLE, Field, Version, scored_ids
from featshard.store.stamps import file_stamp
from featshard.store.writer import StoreWriter, open_writer

BACKBONE = "resnet18.a1_in1k"
EXTRACT_OPTIONS = ("--features", "global", "--backbone", BACKBONE)
SHARD_IMAGES = 500
REGIONS, LABELS = 36, 1600


def image_id(number: int) -> str:
    return f"photos/{number // 10_000}/COCO_train2014_{number:012d}.jpg"


def versions(width: int) -> list[Version]:
    fields = (Field("features", "float16", (VARIABLE, width)), Field("boxes", "float32", (VARIABLE, 4)))
    names = {"labels": [f"label{number}" for number in range(LABELS)]}
    regions = Version("regions", {"generated": width}, (*fields, *scored_ids("labels", "label_scores")), names)
    return [regions, make_recipe(ModelSettings(features=("global",), backbone=BACKBONE)).versions["global"]]


def generate(home: Path, images: int, width: int) -> Path:
    """home/store, and empty files in home/photos that stand for its images. One that is whole is reused."""
    with open_writer(home / "store", create=True) as writer:
        of_store = versions(width)
        for start in range(len(writer.at_opening.catalog), images, SHARD_IMAGES):
            writer.publish(*seal(writer, of_store, range(start, min(images, start + SHARD_IMAGES))))
    return home / "store"


def seal(writer: StoreWriter, of_store: list[Version], numbers: range) -> tuple[list[SealedShard], list[ImageEntry]]:
    home, random = Path(writer.location).parent.resolve(), np.random.default_rng(numbers.start)
    keys, source = [content_digest(b"%d" % number) for number in numbers], Source("photos", str(home / "photos"))
    shards, entries = [], []
    for version in of_store:
        writer.declare(version)
        shard = ShardWriter(writer.scratch, version, device="cpu", precision="float32")
        arrays = _arrays(version, len(keys), random)
        for row, key in enumerate(keys):
            shard.add(records.encode(key, version.fields, {name: array[row] for name, array in arrays.items()}))
        shards.append(shard.seal())
    for folder in {(home / image_id(number)).parent for number in (numbers[0], numbers[-1])}:
        folder.mkdir(parents=True, exist_ok=True)
    for number, key in zip(numbers, keys, strict=True):
        open(path := f"{home}/{image_id(number)}", "w").close()
        entries.append(ImageEntry(image_id(number), source, key, file_stamp(path), 640, 480))
    return shards, entries


def _arrays(version: Version, count: int, random: np.random.Generator) -> Arrays:
    arrays = {field.name: random.random((count, *field.shape_with(REGIONS)), np.float32) for field in version.fields}
    if "labels" in arrays:
        arrays["labels"] = arrays["labels"] ** 4 * (LABELS - 1)  # a few are common, as in photographs
        arrays["boxes"] = arrays["boxes"] * 200 + np.array([0, 0, 220, 220])
    return {field.name: arrays[field.name].astype(field.dtype) for field in version.fields}
