import os
import shutil
from unittest import mock

import pytest
from msgspec.structs import replace

from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import ConflictError, StoreBusyError
from featshard.store.layout.logs import MOST_PARTS
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from featshard.store.writer import open_writer
from tests.support.stores import GRID, REGIONS, add, assert_holds, numbered, publish


def test_a_second_writer_is_refused_and_harms_nothing(tmp_path):
    with open_writer(tmp_path, create=True) as writer:
        with pytest.raises(StoreBusyError, match="Another job"), open_writer(tmp_path, patience=0.05):
            pass
        publish(writer, numbered(0, 2))
    assert_holds(FeatureStore.open(add(tmp_path, numbered(2, 3))), numbered(0, 3))


@pytest.mark.parametrize("umask", [0o002, 0o022, 0o077])
def test_files_get_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        root = add(tmp_path / "store", numbered(0, 2))
    finally:
        os.umask(before)
    for path in [root, *root.rglob("*")]:
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask, path


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch" / "thesis.tex").touch()
    with pytest.raises(FeatshardError, match="holds other files"):
        add(tmp_path, numbered(0, 1))
    assert [path.name for path in tmp_path.rglob("*")] == ["scratch", "thesis.tex"]


def test_another_recipe_is_refused_with_the_difference(tmp_path):
    with open_writer(add(tmp_path, numbered(0, 1))) as writer, pytest.raises(ConflictError) as refusal:
        writer.declare(replace(REGIONS, recipe={"detector": {"model": "other"}}))
    assert "detector.model: generated in the store, other now" in str(refusal.value)


def test_adding_a_group_rewrites_nothing(tmp_path):
    add(tmp_path, numbered(0, 3), versions=[REGIONS])
    (shard,) = tmp_path.rglob("*.lmdb")
    before = shard.stat().st_ctime_ns
    assert_holds(FeatureStore.open(add(tmp_path, numbered(0, 3), versions=[GRID])), numbered(0, 3))
    assert shard.stat().st_ctime_ns == before


def test_a_failure_before_the_manifest_publishes_nothing(tmp_path):
    with open_writer(tmp_path, create=True) as writer:
        publish(writer, numbered(0, 2))
        full_disk = mock.patch("featshard.store.backends.folder._FolderChanges.commit", side_effect=OSError("no space"))
        with full_disk, pytest.raises(OSError, match="no space"):
            publish(writer, numbered(2, 4))
        assert len(FeatureStore.open(tmp_path)) == 2
        publish(writer, numbered(4, 5))
    assert_holds(FeatureStore.open(tmp_path), numbered(0, 2) | numbered(4, 5))
    assert not verify(tmp_path).damage


def test_copies_made_with_hard_links_stay_apart(tmp_path):
    first = add(tmp_path / "first", numbered(0, 2))
    second = shutil.copytree(first, tmp_path / "second", copy_function=os.link)
    add(first, numbered(2, 4))
    add(second, numbered(7, 9))
    vacuum(second)
    assert_holds(FeatureStore.open(first), numbered(0, 4))
    assert_holds(FeatureStore.open(second), numbered(0, 2) | numbered(7, 9))


def test_many_small_jobs_leave_few_index_files(tmp_path):
    for seed in range(MOST_PARTS + 3):
        add(tmp_path, numbered(seed, seed + 1), versions=[GRID])
    assert len(list(tmp_path.glob("index/ids.*"))) <= 3
    assert_holds(FeatureStore.open(tmp_path), numbered(0, MOST_PARTS + 3), [GRID])


def test_an_older_manifest_that_is_put_back_loses_nothing(tmp_path):
    older = (add(tmp_path, numbered(0, 2)) / "manifest.json").read_bytes()
    (add(tmp_path, numbered(2, 4)) / "manifest.json").write_bytes(older)
    vacuum(tmp_path)
    assert_holds(FeatureStore.open(tmp_path), numbered(0, 4))
