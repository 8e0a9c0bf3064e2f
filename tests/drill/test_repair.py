"""Whatever is damaged, `verify` names it, and `repair` computes no more than was lost."""

import json
import os
import shutil

import numpy as np
import pytest

from featshard.pipelines import Reporter, export_features, extract, import_features, repair, show, train_concepts
from featshard.pipelines.execution import scheduler
from featshard.pipelines.extraction import shard_worker
from featshard.store import DamagedStoreError, FeatureStore
from featshard.store.upkeep.diff import diff
from featshard.store.upkeep.verify import verify
from tests.drill.jobs import EXTRACTING
from tests.support.photos import featshard, write_image, write_images
from tests.support.scenes import write_captions, write_store
from tests.support.stores import flip

HARMS = {
    "deleted": os.unlink,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": lambda path: flip(path, path.stat().st_size // 2),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    home = tmp_path_factory.mktemp("whole")
    for first in (0, 3):
        extract(write_images(home / "photos", 3, first), home / "store", **EXTRACTING)
    return home / "store"


@pytest.fixture
def store(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "store")


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that workers read."""
    names, read = [], shard_worker.read_image_file
    monkeypatch.setattr(
        shard_worker, "read_image_file", lambda path: names.append(os.path.basename(path)) or read(path)
    )
    return names


def assert_equals(store, whole):
    assert not verify(store).damage
    for group in diff(FeatureStore.open(whole), FeatureStore.open(store)).values():
        assert not group.only_in_first
        assert group.measures["cosine"].worst > 0.99999


@pytest.mark.parametrize("harm", HARMS)
def test_a_shard(store, whole, harm, decoded):
    HARMS[harm](max(store.glob("shards/grid-*/*")))
    (damage,) = verify(store).damage
    assert 0 < len(damage.images) <= {"flipped": 1, "cut": 2, "deleted": 3}[harm]
    report = repair(store)
    assert (report.computed, report.failed) == (len(damage.images), 0)
    assert sorted(f"photos/{name}" for name in decoded) == damage.images
    assert_equals(store, whole)


@pytest.mark.parametrize("harm", HARMS)
def test_any_file_of_the_index_or_the_manifest(store, whole, harm, decoded):
    for path in [*store.rglob("index/*"), *store.rglob("manifest.json")]:
        HARMS[harm](path)
        assert FeatureStore.open(store).batch(range(6), "grid")["count"].sum() == 6
        assert [(store / each.file, each.images) for each in verify(store).damage] == [(path, [])]
        repair(store)
        assert not verify(store).damage
    assert not decoded
    assert_equals(store, whole)


def test_all_at_once_by_the_commands(store, whole):
    shutil.rmtree(store / "index")
    (store / "manifest.json").write_text("")
    min(store.glob("shards/global-*/*")).unlink()
    assert "photos/0.png" in featshard("verify", store, status=1).stdout
    assert json.loads(featshard("repair", store, "--json").stdout)["computed"] in (1, 2, 3)
    assert_equals(store, whole)


def test_both_copies_lost_is_said_plainly(store):
    for path in store.rglob("index/ids.*"):
        path.unlink()
    with pytest.raises(DamagedStoreError, match="backup"):
        repair(store)


def test_an_interrupted_repair_goes_on(store, whole, decoded, monkeypatch):
    class Impatient(Reporter):
        def progress(self, activity, done, total):
            if FeatureStore.open(store).snapshot.manifest.generation > generation:
                raise KeyboardInterrupt

    generation = FeatureStore.open(store).snapshot.manifest.generation
    monkeypatch.setattr(scheduler, "FIRST_TASK_SECONDS", 0)
    for path in store.glob("shards/global-*/*"):
        path.unlink()
    with pytest.raises(KeyboardInterrupt):
        repair(store, reporter=Impatient())
    assert repair(store).computed == 5
    assert_equals(store, whole)


def test_a_photograph_that_changed_or_went_is_named(tmp_path):
    extract(folder := write_images(tmp_path / "photos", 3), store := tmp_path / "store", **EXTRACTING)
    shutil.rmtree(next(store.glob("shards/global-*")))
    write_image(folder / "0.png", 99)
    (folder / "1.png").unlink()
    assert repair(store).failed == 2
    assert verify(store).damage  # the shard may yet come back
    report = repair(store, give_up=True)
    assert [failure.id for failure in report.failures] == ["photos/0.png", "photos/1.png"]
    assert FeatureStore.open(store).failures() == report.failures
    assert list(FeatureStore.open(store).ids("global")) == ["photos/2.png"]
    assert not verify(store).damage


@pytest.mark.parametrize("gone", ["0.png", "copy.png"])
def test_any_intact_copy_of_a_photograph_will_do(tmp_path, gone):
    folder, store = write_images(tmp_path / "photos", 1), tmp_path / "store"
    shutil.copy(folder / "0.png", folder / "copy.png")
    extract(folder, store, **EXTRACTING)
    whole = shutil.copytree(store, tmp_path / "whole")
    shutil.rmtree(next(store.glob("shards/global-*")))
    (folder / gone).unlink()
    assert repair(store).failed == 0
    assert_equals(store, whole)


def test_a_file_name_that_is_not_utf_8(tmp_path):
    folder, store = write_images(tmp_path / "photos", 1), tmp_path / "store"
    photo = (folder / "0.png").rename(folder / os.fsdecode(b"caf\xe9.png"))
    extract(folder, store, **EXTRACTING)
    show(store, f"photos/{photo.name}", tmp_path / "shown.png")
    shutil.rmtree(next(store.glob("shards/global-*")))
    assert (repair(store).computed, verify(store).damage) == (1, [])
    shutil.rmtree(next(store.glob("shards/global-*")))
    write_image(photo, 99)
    assert [failure.path for failure in repair(store, give_up=True).failures] == [f"{folder}/caf\\xe9.png"]


def test_trained_concepts_and_imported_rows(tmp_path):
    export_features(write_store(tmp_path / "scenes", range(27)), tmp_path / "rows.tsv", format="lxmert")
    import_features(tmp_path / "rows.tsv", store := tmp_path / "store", format="lxmert")
    train_concepts(store, write_captions(tmp_path / "captions.json", range(18), range(18, 27), []))
    before = {group: FeatureStore.open(store).get("scene4", group) for group in ("regions", "concepts")}
    next(store.glob("shards/concepts-*/*")).unlink()
    shard = next(store.glob("shards/regions-*/*"))
    flip(shard, shard.read_bytes().index(before["regions"]["features"].tobytes()))
    report = repair(store, give_up=True)
    assert (report.computed, report.failed) == (26, 1)
    assert import_features(tmp_path / "rows.tsv", store, format="lxmert").imported == 1
    train_concepts(store, tmp_path / "captions.json")
    np.testing.assert_equal({group: FeatureStore.open(store).get("scene4", group) for group in before}, before)


def test_files_that_change_or_go_during_a_run(tmp_path):
    class Meddler(Reporter):
        def message(self, text):  # once every file has been hashed, before any is computed
            write_image(folder / "0.png", 99)
            (folder / "1.png").unlink(missing_ok=True)

    folder, store = write_images(tmp_path / "photos", 3), tmp_path / "store"
    report = extract(folder, store, reporter=Meddler(), **EXTRACTING)
    assert [failure.reason[:16] for failure in report.failures] == ["the file changed", "cannot be read: "]
    assert list(FeatureStore.open(store)) == ["photos/2.png"]
    assert extract(folder, store, **EXTRACTING).extracted == 1
