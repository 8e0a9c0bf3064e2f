import errno
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from featshard.pipelines import repair
from featshard.store import DamagedStoreError, FeatureStore
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from tests.support.stores import REGIONS, add, arrays_of, assert_holds, flip, numbered


@pytest.fixture
def shard(tmp_path):
    add(tmp_path, numbered(0, 6), numbered(6, 9))
    return min((tmp_path / "shards" / REGIONS.id).iterdir())


def test_a_changed_byte_costs_one_record(tmp_path, shard):
    flip(shard, shard.read_bytes().index(arrays_of(4)["features"].tobytes()) + 100)
    with pytest.raises(DamagedStoreError, match=shard.name):
        FeatureStore.open(tmp_path).get("4", "regions")
    with pytest.raises(DamagedStoreError, match="featshard repair"):
        vacuum(tmp_path)
    assert [damage.images for damage in verify(tmp_path).damage] == [["photos/4.jpg"]]
    repair(tmp_path)
    assert not verify(tmp_path).damage
    store = FeatureStore.open(tmp_path)
    assert list(store.ids("regions")) == list(numbered(0, 4) | numbered(5, 9))
    assert_holds(store, numbered(0, 4) | numbered(5, 9))


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 5000)])
def test_a_lost_or_cut_shard(tmp_path, shard, harm):
    store = FeatureStore.open(tmp_path)
    store.get("1", "regions")
    harm(shard)
    with pytest.raises(DamagedStoreError):
        store.get("1", "regions")
    assert_holds(store, numbered(6, 9))
    assert verify(tmp_path).damage[0].images == list(numbered(0, 6))


def test_no_flipped_bit_gives_wrong_arrays_or_goes_unnoticed(tmp_path, shard):
    store = FeatureStore.open(tmp_path)
    for offset in np.random.default_rng(0).integers(0, shard.stat().st_size, 60):
        flip(shard, offset)
        (damage,) = verify(tmp_path).damage
        assert len(damage.images) <= 1
        for name in damage.images:
            with pytest.raises(DamagedStoreError):
                store.get(name, "regions")
        assert_holds(store, {name: seed for name, seed in numbered(0, 6).items() if name not in damage.images})
        flip(shard, offset)


@pytest.mark.parametrize("kind", ["ids", "images", REGIONS.id])
def test_an_index_that_is_damaged_in_both_copies_is_named(tmp_path, shard, kind):
    for log in tmp_path.rglob(f"index/{kind}.*"):
        flip(log, 9)
    with pytest.raises(DamagedStoreError, match=log.name):
        FeatureStore.open(tmp_path).get("1", "regions")
    with pytest.raises(DamagedStoreError, match=log.name):
        verify(tmp_path)


def test_a_manifest_that_is_still_json_does_not_pass(tmp_path, shard):
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"cat"', '"bat"'))
    assert FeatureStore.open(tmp_path).names("regions", "labels") == ["cat", "dog"]


def test_a_bad_sector_is_damage_like_any_other(tmp_path, shard):
    def failing(opener):
        def open_(path, *arguments, **options):
            if Path(path) in bad:
                raise OSError(errno.EIO, "Input/output error")
            return opener(path, *arguments, **options)

        return open_

    bad = {shard, tmp_path / "manifest.json", *tmp_path.glob("index/ids.*")}
    with mock.patch("os.open", failing(os.open)), mock.patch("pathlib.Path.open", failing(Path.open)):
        assert_holds(FeatureStore.open(tmp_path), numbered(6, 9))
        damage = verify(tmp_path).damage
    assert {tmp_path / each.file for each in damage} == bad
    assert damage[-1].images == list(numbered(0, 6))
