import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from featshard.store import AmbiguousNameError, FeatshardError, FeatureStore, NotFoundError
from featshard.store.layout.manifest import Manifest, Source, encode_manifest
from featshard.store.snapshot import Failure
from featshard.store.writer import open_writer
from tests.support.stores import GRID, REGIONS, add, arrays_of, assert_holds, numbered


@pytest.fixture
def store(tmp_path):
    return FeatureStore.open(add(tmp_path / "store", numbered(0, 10), numbered(10, 20)))


def test_arrays_come_back_exactly_and_outlive_the_store(store):
    assert list(store.ids()) == list(numbered(0, 20))
    assert_holds(store, numbered(0, 20))
    with store:
        features = store.get("photos/3.jpg", "regions")["features"]
    features += 1
    np.testing.assert_equal(features, arrays_of(3)["features"] + 1)
    assert store.names("regions", "labels") == ["cat", "dog"]


def test_batch_pads_with_zeros_and_counts(store):
    batch = store.batch(["4", "0", "4"], "regions")
    assert batch["count"].tolist() == [5, 1, 5]
    assert batch["features"].shape == (3, 5, 512)
    np.testing.assert_equal(batch["boxes"][1, :1], arrays_of(0)["boxes"])
    assert not batch["features"][1, 1:].any()
    assert store.batch(["1", "2"], "grid")["count"].tolist() == [1, 1]
    assert store.batch([], "regions")["features"].shape == (0, 0, 512)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("000000000139.jpg", 1),
        ("000000000139", 1),
        (139, 1),
        (np.int64(139), 1),
        ("139", 1),
        ("COCO_val2014_000000000139.jpg", 1),
        (42, 2),
        ("a.1", 3),
        ("a.2.jpg", 4),
        ("2019/dog.jpg", 5),
        ("caf\u00e9", 7),
        ("cafe\u0301.png", 7),
    ],
)
def test_short_names(tmp_path, name, seed):
    ids = ["val2017/000000000139.jpg", "val2014/COCO_val2014_000000000042.jpg", "p/a.1.jpg", "p/a.2.jpg"]
    ids += ["p/2019/dog.jpg", "p/2020/dog.jpg", "p/cafe\u0301.png"]
    store = FeatureStore.open(add(tmp_path, {image: seed for seed, image in enumerate(ids, 1)}))
    assert_holds(store, {name: seed})


def test_names_that_fit_several_images_or_none(tmp_path):
    store = FeatureStore.open(add(tmp_path, {"a/dog.jpg": 1, "b/dog.jpg": 2, "a/1.jpg": 3}))
    with pytest.raises(AmbiguousNameError, match=r"a/dog\.jpg, b/dog\.jpg"):
        store.get("dog", "regions")
    for name in ("cat", "1.png", "c/dog.jpg", "", -1, 2**64 - 1, "\udce9"):
        assert name not in store
    with pytest.raises(KeyError, match="Its groups: regions, grid"):
        store.get("1", "global")


def test_an_image_without_a_group_says_so(tmp_path):
    add(tmp_path, numbered(0, 2))
    store = FeatureStore.open(add(tmp_path, numbered(2, 3), versions=[GRID]))
    assert list(store.ids("regions")) == list(numbered(0, 2))
    with pytest.raises(NotFoundError, match=r"photos/2\.jpg has no regions"):
        store.batch(store.ids(), "regions")


def test_a_reader_keeps_its_snapshot_until_refreshed(store):
    add(Path(store.location), {"photos/0.jpg": 99, "photos/new.jpg": 98})
    assert len(store) == 20
    assert_holds(store, {"photos/0.jpg": 0})
    assert store.refresh()
    assert len(store) == 21
    assert_holds(store, {"photos/0.jpg": 99})
    assert not store.refresh()


def test_failures_keep_to_the_snapshot(tmp_path):
    first, second = (Failure(name, f"/photos/{name}", "the file is empty") for name in "ab")
    with open_writer(add(tmp_path, numbered(0, 1))) as writer:
        writer.publish(failures=[first])
        store = FeatureStore.open(tmp_path)
        writer.replace_failures([second])
        assert store.failures() == [first]
        store.refresh()
        writer.replace_failures([])
    assert store.failures() == [second]


def test_a_file_name_that_is_not_utf_8_is_found_again(tmp_path):
    raw, literal = Path(os.fsdecode(bytes(tmp_path) + b"/\xfc/caf\xe9.jpg")), tmp_path / "a\\xe9.jpg"
    raw.parent.mkdir()
    raw.touch()
    literal.touch()
    assert Source("p", f"{tmp_path}/\\xfc").path_of("p/caf\\xe9.jpg") == raw
    assert Source("p", str(tmp_path)).path_of("p/a\\xe9.jpg") == literal
    store = FeatureStore.open(add(tmp_path / "store", {"p/caf\\xe9.jpg": 1}))
    assert store.image(f"p/{raw.name}").id == "p/caf\\xe9.jpg"
    assert_holds(store, {f"p/{raw.name}": 1})


def test_reading_regions_never_touches_the_grid(store):
    shutil.rmtree(Path(store.location, "shards") / GRID.id)
    for log in Path(store.location).glob(f"index/{GRID.id}*"):
        log.unlink()
    assert_holds(FeatureStore.open(store.location), numbered(0, 20), [REGIONS])


def test_a_batch_takes_one_open_for_each_shard_and_one_read_for_each_record(store):
    images = ["1", "10", "19"]  # of one size, in two shards
    store.batch(images, "regions")
    with mock.patch("os.open", wraps=os.open) as opened, mock.patch("os.preadv", wraps=os.preadv) as read:
        store.batch(images, "regions")
    assert (opened.call_count, read.call_count) == (2, 1 + 3)  # the first record's header is read apart


def test_opened_twice_and_pickled(store):
    with FeatureStore.open(store.location) as second:
        assert_holds(second, numbered(0, 3))
    assert_holds(store, numbered(0, 3))
    assert len(pickle.dumps(store)) < 5000
    assert_holds(pickle.loads(pickle.dumps(store)), numbered(0, 3))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_dataloader_workers(store, method):
    from functools import partial

    from torch.utils.data import DataLoader

    store.get("0", "regions")
    collate = partial(store.batch, group="regions")
    loader = DataLoader(list(store.ids()), 5, num_workers=2, collate_fn=collate, multiprocessing_context=method)
    assert np.concatenate([batch["count"] for batch in loader]).tolist() == [1 + seed % 9 for seed in range(20)]


def read_as_another_user(root):
    if os.geteuid() == 0:
        os.setuid(65534)
    assert not os.access(root, os.W_OK)
    assert_holds(FeatureStore.open(root), numbered(0, 3))


def test_from_a_read_only_folder():
    with tempfile.TemporaryDirectory() as folder:
        root = add(Path(folder), numbered(0, 3))
        for path in [root, *root.rglob("*")]:
            path.chmod(0o555)
        reader = multiprocessing.get_context("fork").Process(target=read_as_another_user, args=[root])
        reader.start()
        reader.join()
    assert reader.exitcode == 0


def test_more_shards_than_descriptors_and_no_heavy_imports(tmp_path):
    add(tmp_path, *(numbered(seed, seed + 1) for seed in range(60)), versions=[REGIONS])
    program = """
import resource, sys
from featshard.store import FeatureStore
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
store = FeatureStore.open(sys.argv[1])
print(store.batch(store.ids(), "regions")["count"].sum(), "torch" in sys.modules or "ray" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output.split() == [str(sum(1 + seed % 9 for seed in range(60))), "False"]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "not a feature store"),
        (encode_manifest(Manifest(format=3)).decode(), "Upgrade"),
        ('{"form', "damaged"),
        ("{}", "damaged"),
    ],
)
def test_what_is_not_a_store(tmp_path, manifest, message):
    if manifest:
        (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(FeatshardError, match=message):
        FeatureStore.open(tmp_path)
