import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from featshard.cli.main import main
from featshard.store import FeatureStore, NotFoundError
from featshard.store.upkeep.summary import summarise
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from featshard.store.writer import open_writer
from tests.support.stores import GRID, REGIONS, add, assert_holds, numbered


def test_merges_shards_and_drops_superseded_records(tmp_path):
    add(tmp_path, numbered(0, 3), numbered(3, 6), {"photos/0.jpg": 50})
    orphan = tmp_path / "shards" / GRID.id / "00000099.lmdb"
    orphan.touch()
    report = vacuum(tmp_path)
    assert (report.before.shards, report.before.records, report.after.shards, report.after.records) == (6, 14, 2, 12)
    assert len(list(tmp_path.rglob("*.lmdb"))) == 2
    assert_holds(FeatureStore.open(tmp_path), numbered(0, 6) | {"photos/0.jpg": 50})
    manifest = (tmp_path / "manifest.json").read_bytes()
    vacuum(tmp_path)
    assert (tmp_path / "manifest.json").read_bytes() == manifest


def test_precisions_are_not_mixed(tmp_path):
    add(tmp_path, numbered(0, 2), numbered(2, 5), precision="bfloat16")
    vacuum(add(tmp_path, numbered(4, 6)))
    assert summarise(tmp_path).groups["grid"].records_by_precision == {"cpu bfloat16": 4, "cpu float32": 2}


def test_an_open_reader_finds_its_records_again(tmp_path):
    store = FeatureStore.open(add(tmp_path, numbered(0, 3), numbered(3, 6)))
    store.get("0", "regions")
    vacuum(add(tmp_path, {"photos/0.jpg": 50, "photos/later.jpg": 51}))
    assert_holds(store, numbered(0, 6) | {"photos/0.jpg": 50})
    assert len(store) == 6


def test_readers_and_verify_run_beside_writers_and_vacuum(tmp_path):
    store, done = FeatureStore.open(add(tmp_path, numbered(0, 4))), Event()

    def keep(checking):
        while not done.is_set():
            checking()

    def verify_finds_nothing():
        assert not verify(tmp_path).damage

    checks = [
        lambda: assert_holds(store, numbered(0, 4)),
        lambda: assert_holds(FeatureStore.open(tmp_path), numbered(0, 4)),
        verify_finds_nothing,
    ]
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(keep, check) for check in checks]
        try:
            for seed in range(4, 10):
                vacuum(add(tmp_path, {"photos/edited.jpg": seed}))
        finally:
            done.set()
    for reader in readers:
        reader.result()


def test_versions_stay_until_they_are_dropped_by_name(tmp_path):
    second = replace(REGIONS, recipe={"detector": "second"})
    add(tmp_path, numbered(0, 2))
    with open_writer(add(tmp_path, numbered(0, 2), versions=[second])) as writer:
        writer.make_current(second.id)
    vacuum(tmp_path)
    store = FeatureStore.open(tmp_path)
    assert store.version("regions").id == second.id
    assert_holds(store, numbered(0, 2), [REGIONS, second])
    with pytest.raises(NotFoundError, match="Its versions"):
        vacuum(tmp_path, drop_versions=["regions"])
    vacuum(tmp_path, drop_versions=[second.id])
    assert FeatureStore.open(tmp_path).version("regions").id == REGIONS.id
    assert not (tmp_path / "shards" / second.id).exists()


def test_dropping_a_version_that_is_needed_asks_first(tmp_path):
    second = replace(REGIONS, recipe={"detector": "second"})
    third = replace(REGIONS, recipe={"inputs": {"regions": second.id}})
    add(tmp_path, numbered(0, 2), versions=[REGIONS, second, third, GRID])

    def drop(version, *options, answer=""):
        arguments = ["vacuum", str(tmp_path), "--drop-version", version.id, *options]
        said = CliRunner().invoke(main, arguments, input=answer).stderr
        return version.id not in FeatureStore.open(tmp_path).snapshot.manifest.series, said

    for version, reason in ((REGIONS, "is the current version"), (second, f"{third.id} is made from")):
        for answer in ("", "n\n"):
            is_dropped, said = drop(version, answer=answer)
            assert (is_dropped, reason in said, "--yes" in said) == (False, True, not answer)
    assert drop(third) == drop(GRID, "--yes") == (True, "")
    assert drop(REGIONS, answer="y\n")[0]


SHARD = st.dictionaries(st.sampled_from(list(numbered(0, 6))), st.integers(0, 8), min_size=1)


@given(SHARD, st.lists(SHARD | st.just("vacuum"), max_size=5))
def test_a_store_behaves_like_a_dictionary(first, steps):
    model = dict(first)
    with tempfile.TemporaryDirectory() as folder:
        root = add(Path(folder), first)
        for step in steps:
            if step == "vacuum":
                assert vacuum(root).after.records == 2 * len(set(model.values()))
            else:
                add(root, step)
                model |= step
            store = FeatureStore.open(root)
            assert list(store.ids()) == list(model)
            assert_holds(store, model)


def test_merging_small_records_takes_no_more_room(tmp_path, monkeypatch):
    add(tmp_path, *(numbered(start, start + 500) for start in range(0, 3000, 500)), versions=[GRID])
    monkeypatch.setattr("featshard.store.layout.shards.COMMIT_BYTES", 40_000)
    report = vacuum(tmp_path)
    assert report.after.bytes < report.before.bytes


def test_merged_shards_stay_small_enough_for_a_quick_removal(tmp_path, monkeypatch):
    monkeypatch.setattr("featshard.store.upkeep.vacuum.TARGET_SHARD_RECORDS", 8)
    vacuum(add(tmp_path, *(numbered(first, first + 2) for first in range(0, 16, 2))))
    assert [shard.records for shard in FeatureStore.open(tmp_path).snapshot.manifest.shards()] == [8] * 4
