import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from featshard.compute.runtime import Runtime
from featshard.extract.extractor import Extractor
from featshard.pipelines import Reporter, extract
from featshard.pipelines.execution import scheduler
from featshard.pipelines.extraction import shard_worker
from featshard.store import DamagedStoreError, FeatshardError, FeatureStore
from featshard.store.errors import ConflictError
from featshard.store.upkeep.summary import summarise
from tests.support.photos import QUICK, cosines, write_image, write_images


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "photos", 3)


def run(sources, store, **options):
    report = extract(sources, store, **QUICK | options)
    return report.extracted, report.cached, report.failed


def without_models():
    return mock.patch.object(Extractor, "__init__", side_effect=AssertionError("a model was loaded"))


def ids(store):
    return sorted(FeatureStore.open(store).ids())


def vector(store, image):
    return FeatureStore.open(store).get(image, "global")["features"]


def test_folders_as_people_have_them(tmp_path, store):
    folder = tmp_path / "My Photos"
    wanted = ["UPPER.JPG", "a.1.jpg", "a.2.jpg", "deep/er/東京 [1].Png", "no extension", "wrong.txt"]
    for seed, name in enumerate([*wanted, ".hidden.png", ".git/x.png", "__MACOSX/x.png", os.fsdecode(b"caf\xe9.png")]):
        write_image(folder / name, seed)
    (folder / "notes.txt").write_text("BM is how a bitmap begins")
    (folder / "loop").symlink_to(folder)
    (folder / "linked").symlink_to(write_images(tmp_path / "elsewhere", 1, first=50))
    os.mkfifo(folder / "pipe.jpg")
    (folder / "link to pipe").symlink_to(folder / "pipe.jpg")
    assert run(folder, folder / "inner.store") == (8, 0, 0)
    assert run(folder, folder / "inner.store") == (0, 8, 0)
    assert ids(folder / "inner.store") == sorted(
        f"My Photos/{name}" for name in [*wanted, "caf\\xe9.png", "linked/50.png"]
    )


def test_bad_files_are_recorded_and_tried_again(folder, store):
    whole = (folder / "0.png").read_bytes()
    for name, content in {"cut.png": whole[:200], "empty.jpg": b"", "page.jpg": b"<html>", "raw.NEF": whole}.items():
        (folder / name).write_bytes(content)
    (folder / "dangling.jpg").symlink_to("nowhere")
    assert run(folder, store) == (3, 0, 5)
    reasons = {Path(failure.id).stem: failure.reason for failure in FeatureStore.open(store).failures()}
    causes = {"cut": "truncated", "empty": "empty", "page": "not an image", "raw": "convert", "dangling": "No such"}
    assert all(cause in reasons[name] for name, cause in causes.items()), reasons
    with without_models():
        assert run(folder, store) == (0, 3, 5)
    write_image(folder / "cut.png", 9)
    (folder / "empty.jpg").unlink()
    assert run(folder, store) == (1, 3, 3)
    assert len(FeatureStore.open(store).failures()) == 3


def test_a_rerun_reads_no_image_and_changes_nothing(folder, store):
    run(folder, store)
    manifest = (store / "manifest.json").read_bytes()
    reading = AssertionError("an image was read")
    with without_models(), mock.patch("featshard.pipelines.extraction.planning.read_image_file", side_effect=reading):
        assert run(folder, store) == (0, 3, 0)
    assert (store / "manifest.json").read_bytes() == manifest


def test_copies_and_renames_cost_no_model_time(folder, store):
    shutil.copy(folder / "0.png", folder / "twin.png")
    assert run(folder, store) == (3, 1, 0)
    (folder / "1.png").rename(folder / "renamed.png")
    moved = shutil.copytree(folder, folder.parent / "backup" / "photos")
    with without_models():
        assert run(folder, store) == run(moved, store) == (0, 4, 0)
    np.testing.assert_equal(vector(store, "renamed"), vector(store, "1"))
    assert FeatureStore.open(store).image("renamed")[1:4] == (48, 32, folder / "renamed.png")


def test_a_copied_folder_does_not_take_over_the_ids_but_a_moved_one_does(folder, store):
    run(folder, store)
    copy = shutil.copytree(folder, folder.parent / "backup" / "photos")
    run(copy, store)
    write_image(copy / "0.png", 9)
    unreadable = folder.parent / "broken" / "photos"
    write_image(unreadable / "0.png", 0).write_bytes(b"")
    for sources in (copy, [unreadable, copy]):
        with pytest.raises(ConflictError, match="--replace"):
            run(sources, store)
    moved = folder.rename(write_images(folder.parent / "new", 1) / "photos")
    run(moved, store)
    write_image(moved / "0.png", 9)
    assert run(moved, store) == (1, 2, 0)


@pytest.mark.parametrize("order", [("data", "data/linked"), ("data/linked", "data")])
def test_a_file_keeps_its_id_through_a_linked_folder(folder, store, tmp_path, order):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "linked").symlink_to(folder)
    assert [run(tmp_path / each, store) for each in order] == [(3, 0, 0), (0, 3, 0)]
    assert len(ids(store)) == 3


def test_an_edit_is_noticed_even_with_the_old_size_and_date(folder, store):
    first, second = (write_image(folder / "0.png", seed).read_bytes().ljust(9000, b"\0") for seed in (0, 7))
    (folder / "0.png").write_bytes(first)
    run(folder, store)
    before, status = vector(store, "0"), (folder / "0.png").stat()
    (folder / "0.png").write_bytes(second)
    os.utime(folder / "0.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert run(folder, store) == (1, 2, 0)
    assert not np.array_equal(vector(store, "0"), before)


def test_a_file_keeps_its_id_through_parent_and_child_folders(folder, store, monkeypatch):
    write_image(folder / "sub" / "x.png", 9)
    monkeypatch.chdir(folder)
    assert run([".", "sub"], store) == (4, 0, 0)
    with without_models():
        assert run(folder.parent, store) == (0, 4, 0)
        assert run(folder / "sub", store) == run(folder / "sub" / "x.png", store) == (0, 1, 0)
    assert ids(store) == ["photos/0.png", "photos/1.png", "photos/2.png", "photos/sub/x.png"]


def test_the_same_id_from_another_folder_is_refused_with_ways_out(folder, store, tmp_path):
    other = write_image(tmp_path / "other" / "photos" / "0.png", 9).parent
    with pytest.raises(ConflictError, match="would both get the id"):
        run([folder, other], store)
    run(folder, store)
    original = vector(store, "photos/0.png")
    with pytest.raises(ConflictError, match=r"(?s)photos/0\.png.*--name.*--replace"):
        run(other, store)
    assert run(other, store, name="other") == (1, 0, 0)
    np.testing.assert_equal(vector(store, "photos/0.png"), original)
    third = shutil.copytree(other, tmp_path / "third" / "photos")
    assert run(third, store, replace=True) == (0, 1, 0)
    np.testing.assert_equal(vector(store, "photos/0.png"), vector(store, "other/0.png"))


def test_another_recipe_is_refused(folder, store):
    run(folder, store)
    with pytest.raises(ConflictError, match=r"resnet18\.a1_in1k in the store, timm/resnet50\.a1_in1k now"):
        run(folder, store, backbone="resnet50.a1_in1k")


def test_a_group_is_added_without_touching_the_others(folder, store):
    run(folder, store)
    before = summarise(store).groups["global"]
    assert run(folder, store, features=["grid", "global"]) == (3, 0, 0)
    assert summarise(store).groups["global"] == before
    grid = FeatureStore.open(store).get("1", "grid")["features"]
    np.testing.assert_allclose(grid.mean((0, 1), dtype=np.float32), vector(store, "1"), rtol=2e-3, atol=1e-5)


def test_float32_is_never_answered_with_less(folder, store):
    with mock.patch.object(Runtime, "precision", "bfloat16"):
        run(folder, store)
    assert run(folder, store, precision="float32") == (3, 0, 0)
    assert run(folder, store, precision="float32") == run(folder, store) == (0, 3, 0)


def test_features_do_not_depend_on_batch_or_order(photos, compact_store, store, monkeypatch):
    monkeypatch.setattr(shard_worker, "CPU_BATCH", 3)
    extract(sorted(photos.iterdir(), reverse=True), store, preset="compact")
    batched, single = FeatureStore.open(store), FeatureStore.open(compact_store)
    assert list(batched.ids()) != list(single.ids())
    for image in single.ids():
        assert cosines(*(each.get(image, "global")["features"] for each in (batched, single))) > 0.9995
        np.testing.assert_allclose(*(each.get(image, "regions")["boxes"][0] for each in (batched, single)), atol=2)


def test_batches_shrink_when_memory_runs_out(folder, store, monkeypatch):
    real, sizes = Extractor.__call__, []

    def with_little_memory(self, batch):
        sizes.append(len(batch))
        if len(batch) > 1:
            raise torch.OutOfMemoryError
        return real(self, batch)

    monkeypatch.setattr(shard_worker, "CPU_BATCH", 4)
    monkeypatch.setattr(Extractor, "__call__", with_little_memory)
    assert run(folder, store) == (3, 0, 0)
    assert sizes == [3, 1, 1, 1]


def test_features_that_overflow_are_not_stored(folder, store, monkeypatch):
    overflowed = {"global": {"features": np.full(512, np.inf, np.float16)}}
    monkeypatch.setattr(Extractor, "__call__", lambda self, batch: [overflowed] * len(batch))
    assert run(folder, store) == (0, 0, 3)


def test_a_file_that_changes_or_vanishes_meanwhile(folder, store):
    class Meddler(Reporter):
        def message(self, text):
            write_image(folder / "0.png", 9)
            (folder / "1.png").unlink()

    assert run(folder, store, reporter=Meddler()) == (1, 0, 2)
    assert run(folder, store) == (1, 1, 0)


def test_a_job_that_cannot_fit_is_refused_before_it_starts(folder, store):
    nearly_full = mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=2000))
    with nearly_full, without_models(), pytest.raises(FeatshardError, match="2 kB free"):
        run(folder, store)


def test_an_interrupt_keeps_what_was_published(folder, store, monkeypatch):
    class Impatient(Reporter):
        def progress(self, activity, done, total):
            if ids(store):
                raise KeyboardInterrupt

    monkeypatch.setattr(scheduler, "FIRST_TASK_SECONDS", 0)
    threads = torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt):
        run(folder, store, reporter=Impatient())
    assert not (store / "scratch").exists()
    assert run(folder, store) == (2, 1, 0)
    assert torch.get_num_threads() == threads


def test_a_lost_shard_is_noticed(folder, store):
    run(folder, store)
    run(write_images(folder, 2, first=3), store)
    max(store.rglob("*.lmdb")).unlink()
    with pytest.raises(DamagedStoreError, match="featshard repair"):
        run(folder, store)
