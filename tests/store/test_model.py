"""The store against a dictionary, through random sequences of everything that changes it."""

import shutil
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from featshard.pipelines import copy, remove, repair
from featshard.store import FeatureStore
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from tests.support.folders import extract_seeds, move, write_files
from tests.support.stores import GRID, REGIONS, add, arrays_of, assert_holds, flip, marks_of, traces

IMAGES = st.dictionaries(st.sampled_from([f"photos/{name}.jpg" for name in "abcdeé"]), st.integers(0, 12), min_size=1)
KINDS = st.sampled_from(["write", "rename", "swap", "delete", "rename the folder"])
CHANGES = st.lists(st.tuples(KINDS, st.sampled_from("abcd"), st.sampled_from("abcd")), min_size=1, max_size=4)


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
    @rule(choice=st.integers(0, 99))
    def remove(self, choice):
        name = list(self.seeds)[choice % len(self.seeds)]
        report, had = remove(self.root, name), self.history.pop(name)
        del self.seeds[name]
        assert report.same_content == [other for other, seed in self.seeds.items() if seed in had]
        erased = had - set(self.seeds.values())
        assert traces(self.root, name.encode(), *(mark for seed in erased for mark in marks_of(seed))) == []
        self.records = {id_: seeds - erased for id_, seeds in self.records.items()}
        self.history = {other: seeds - erased for other, seeds in self.history.items()}
        for reader, names in self.readers:
            if name in names:
                names.remove(name)
            assert name not in reader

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


class FolderAndDictionary(RuleBasedStateMachine):
    """Here the files change, several at a time, and `extract` must work out what happened. Each picture is unique."""

    def __init__(self):
        super().__init__()
        self.home, self.top, self.seeds = Path(tempfile.mkdtemp()), "photos", count()
        self.root, self.stored, self.old_ids, self.erased = self.home / "store", {}, {}, set()
        self.history = {}  # of each stored image, every content that it has had
        write_files(self.home, {f"photos/{name}.jpg": next(self.seeds) for name in ("a", "b", "c", "stays")})
        self.extract([], prune=False)

    def teardown(self):
        shutil.rmtree(self.home)

    def change(self, kind, first, second):
        first, second = (self.home / self.top / f"{name}.jpg" for name in (first, second))
        if kind == "write":
            first.write_text(str(next(self.seeds)))
        elif kind == "rename the folder":
            move(self.home, self.top, top := {"photos": "pictures", "pictures": "photos"}[self.top])
            self.top = top
        elif first.exists() and kind == "delete":
            first.unlink()
        elif first.exists():
            first.rename(held := self.home / "held")
            if kind == "swap" and second.exists():
                second.rename(first)
            held.rename(second)

    @rule(changes=CHANGES, prune=st.booleans())
    def extract(self, changes, prune):
        for change in changes:
            self.change(*change)
        files = {f"{self.top}/{path.name}": int(path.read_text()) for path in (self.home / self.top).iterdir()}
        report, places = extract_seeds(self.home / self.top, self.root, prune=prune), {s: n for n, s in files.items()}
        moves = {name: places[seed] for name, seed in self.stored.items() if places.get(seed, name) != name}
        history = {name: {seed} for name, seed in files.items()}
        for name, seeds in self.history.items():
            history.setdefault(moves.get(name, name), set()).update(seeds)
        self.history, self.erased = history, self.erased - set(places)
        overwritten = set(moves.values()) - set(moves)
        self.old_ids = {old: moves.get(x, x) for old, x in self.old_ids.items() if x not in overwritten} | moves
        self.stored = {name: seed for name, seed in self.stored.items() if name not in moves} | files
        deleted = {name for name in self.stored if name.startswith(self.top) and name not in files}
        assert (set(report.deleted), report.moved) == (deleted, len(moves))
        if prune:
            self.forget(deleted)

    @precondition(lambda self: self.stored)
    @rule(choice=st.integers(0, 99))
    def remove(self, choice):
        names = sorted(ids := self.old_ids | {name: name for name in self.stored})
        name = names[choice % len(names)]
        assert remove(self.root, name).removed == [ids[name]]
        self.forget({ids[name]})

    def forget(self, names):
        for name in names:
            del self.stored[name]
            self.erased |= self.history.pop(name)
        self.old_ids = {old: name for old, name in self.old_ids.items() if names.isdisjoint((old, name))}

    @precondition(lambda self: self.stored)
    @rule(choice=st.none() | st.integers(0, 99))
    def go_on_with_a_copy(self, choice):
        left_out = set() if choice is None or len(self.stored) < 2 else {sorted(self.stored)[choice % len(self.stored)]}
        # A copy takes a folder in which it finds none of its files for another machine's, and never prunes it.
        left_out |= {name for name in self.stored if not name.startswith(self.top)}
        if not any((self.home / name).exists() for name in self.stored.keys() - left_out):
            return
        copy(self.root, self.home / "copy", images=self.stored.keys() - left_out if left_out else None)
        shutil.rmtree(self.root)
        (self.home / "copy").rename(self.root)
        self.forget(left_out)

    @rule()
    def vacuum(self):
        assert vacuum(self.root).after.records == 2 * len(self.stored)

    @invariant()
    def agrees(self):
        store = FeatureStore.open(self.root)
        old_ids = {old: name for old, name in self.old_ids.items() if old not in self.stored}
        assert (sorted(store), store.old_ids()) == (sorted(self.stored), old_ids)
        assert_holds(store, self.stored | {old: self.stored[name] for old, name in old_ids.items()})
        assert traces(self.root, *(mark for seed in self.erased for mark in marks_of(seed))) == []


TestFolderAndDictionary = FolderAndDictionary.TestCase
TestFolderAndDictionary.settings = settings(max_examples=25, stateful_step_count=12)
TestStoreAndDictionary = StoreAndDictionary.TestCase
TestStoreAndDictionary.settings = settings(max_examples=25, stateful_step_count=12)
