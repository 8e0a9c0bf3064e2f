"""The real extract job on real folders, without a network. A file holds a seed, from which its features follow."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from featshard.pipelines.extraction import job
from featshard.pipelines.extraction.shard_job import ShardOutput
from featshard.store.layout import records
from featshard.store.layout.shards import ShardWriter
from tests.support.stores import GRID, REGIONS, arrays_of

RECIPE = SimpleNamespace(versions={"regions": REGIONS, "grid": GRID}, only=lambda groups: RECIPE, steps=lambda _: [])


def write_files(home, seeds):
    for name, seed in seeds.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(str(seed))


def move(home, old, new):
    (home / new).parent.mkdir(parents=True, exist_ok=True)
    (home / old).replace(home / new)


def _execute(shard_job, ledger, scratch, *_, **__):
    items, shards = list(ledger.items()), []
    for version in RECIPE.versions.values():
        shard = ShardWriter(scratch, version, device="cpu", precision="float32")
        for item in items:
            shard.add(
                records.encode(item.content, version.fields, arrays_of(int(Path(item.path).read_text()), version))
            )
        shards.append(shard.seal())
    ledger.record(items, ShardOutput(shards, [(120, 120)] * len(items)))


def without_networks():
    return mock.patch.multiple(job, execute=_execute, make_recipe=lambda *_: RECIPE)


def extract_seeds(sources, store, **options):
    with without_networks():
        return job.extract(sources, store, **options)
