"""The store against a dictionary, through random sequences of everything that changes it."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from featshard.pipelines import repair
from featshard.store import FeatureStore
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from tests.support.stores import GRID, REGIONS, add, arrays_of, flip

IMAGES = st.dictionaries(st.sampled_from([f"photos/{name}.jpg" for name in "abcdeé"]), st.integers(0, 12), min_size=1)


class StoreAndDictionary(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = add(Path(tempfile.mkdtemp()))
        self.seeds, self.history = {}, {}  # of each image: its content now, and every one that it has had
        self.records = {REGIONS.id: set(), GRID.id: set()}
        self.readers = []

    def teardown(self):
        shutil.rmtree(self.root)

    @rule(shards=st.lists(IMAGES, min_size=1, max_size=2), with_grid=st.booleans())
    def publish(self, shards, with_grid):
        versions = [REGIONS, GRID][: 1 + with_grid]
        add(self.root, *shards, versions=versions)
        for seeds in shards:
            self.seeds |= seeds
            for name, seed in seeds.items():
                self.history.setdefault(name, set()).add(seed)
            for version in versions:
                self.records[version.id] |= set(seeds.values())

    @rule(drop_grid=st.booleans())
    def vacuum(self, drop_grid):
        dropped = [GRID.id] if drop_grid and "grid" in FeatureStore.open(self.root).groups() else []
        report = vacuum(self.root, drop_versions=dropped)
        self.records = {
            id_: set() if id_ in dropped else seeds & set(self.seeds.values()) for id_, seeds in self.records.items()
        }
        assert report.after.records == sum(map(len, self.records.values()))

    @precondition(lambda self: self.seeds)
    @rule()
    def open_a_reader(self):
        self.readers = [*self.readers[-1:], (FeatureStore.open(self.root), list(self.seeds))]

    @rule(choice=st.integers(0, 99))
    def damage_the_index_and_repair(self, choice):
        files = sorted(
            [*self.root.rglob("index/*"), *self.root.rglob("manifest.json")], key=lambda path: path.stat().st_size
        )
        path = files[choice % len(files)]
        flip(path, choice % path.stat().st_size)
        self.agrees()
        assert len(repair(self.root).damage) == 1
        assert not verify(self.root).damage

    @invariant()
    def agrees(self):
        store = FeatureStore.open(self.root)
        assert list(store) == list(self.seeds)
        for version in (each for each in (REGIONS, GRID) if self.records[each.id]):
            names = [name for name, seed in self.seeds.items() if seed in self.records[version.id]]
            assert list(store.ids(version.group)) == names
            np.testing.assert_equal(
                store.get_many(names, version.group), [arrays_of(self.seeds[n], version) for n in names]
            )

    @invariant()
    def earlier_readers_keep_their_images(self):
        for reader, names in self.readers:
            for name in names:
                found = reader.get(name, "regions")["features"]
                assert any(np.array_equal(found, arrays_of(seed)["features"]) for seed in self.history[name])


TestStoreAndDictionary = StoreAndDictionary.TestCase
TestStoreAndDictionary.settings = settings(max_examples=25, stateful_step_count=12)
