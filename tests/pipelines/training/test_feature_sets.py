"""Training on a second set of features, whose shapes are unlike the first's."""

import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from featshard.captioner.loading import FeatureDataset, collate
from featshard.captioner.run_folder import Run
from featshard.pipelines import caption, extract, load_captioner, train
from featshard.pipelines.run_features import RunFeatures
from featshard.store import FeatshardError, FeatureStore
from featshard.store.layout import records
from featshard.store.layout.catalog import content_digest
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import VARIABLE, Field, Version
from featshard.store.writer import open_writer
from tests.support.photos import QUICK, write_images
from tests.support.scenes import ANIMALS, SCHEDULE, quick_config, scene, subject, write_captions, write_store

IMAGES = range(63)
BRIEFLY = {"schedule": SCHEDULE, "xe_epochs": 1, "scst_epochs": 0}


def add_group(store, group, arrays_of, recipe=None, names=None):
    """A field is variable if its length differs between the first two images."""
    first, second = arrays_of(0), arrays_of(1)
    fields = tuple(
        Field(name, str(each.dtype), each.shape if each.shape == second[name].shape else (VARIABLE, *each.shape[1:]))
        for name, each in first.items()
    )
    version = Version(group, recipe or {"model": "second"}, fields, names or {})
    with open_writer(store) as writer:
        writer.declare(version)
        shard = ShardWriter(writer.scratch, version, device="cpu", precision="float32")
        for number in IMAGES:
            shard.add(records.encode(content_digest(b"scene %d" % number), fields, arrays_of(number)))
        writer.publish([shard.seal()], [])


def signed(number, kind, width):
    return 0.15 - scene(number)[kind]["features"][..., :width]


def add_set(store, name, **recipe):
    def regions(number):
        first = scene(number)["regions"]
        return {"boxes": first["boxes"], "features": signed(number, "regions", 12), "labels": first["labels"] + 400}

    labels = {"labels": [*map(str, range(400)), *ANIMALS]}
    add_group(store, f"{name}.regions", regions, {"model": "second", **recipe}, labels)
    add_group(store, f"{name}.grid", lambda number: {"features": signed(number, "grid", 10)[:3]})
    add_group(store, f"{name}.global", lambda number: {"features": signed(number, "global", 7)})
    add_group(store, f"{name}.concepts", lambda number: scene(number)["concepts"], names={"words": [*ANIMALS, "table"]})


@pytest.fixture
def world(tmp_path):
    store = write_store(tmp_path / "store", IMAGES)
    add_set(store, "second")
    return store, write_captions(tmp_path / "captions.json", range(45), range(45, 54), range(54, 63))


@pytest.mark.parametrize("name", ["cfg", "sda", "sda-gs"])
def test_a_run_learns_from_its_set_alone(world, tmp_path, name):
    options = {"model": quick_config(name), "schedule": SCHEDULE, "xe_epochs": 21, "scst_epochs": 0}
    train(*world, run := tmp_path / "run", feature_set="second", **options)
    only_second = write_store(tmp_path / "only", IMAGES, groups=[])
    add_set(only_second, "second")
    captions = caption(run, only_second, split="test").captions
    assert sum(subject(number) in each.caption for number, each in enumerate(captions, 54)) >= 8
    store = FeatureStore.open(only_second)
    views = load_captioner(run, store=store).explain("scene54").words
    assert all(view.heat.max() > 0 for view in views)
    with pytest.raises(FeatshardError, match="holds another run"):
        train(*world, run, feature_set="third", **options)
    with pytest.raises(FeatshardError, match=r"no 'second\."):
        caption(run, write_store(tmp_path / "first", [1]))


@pytest.mark.parametrize("name", ["updown", "sda"])
def test_small_joins_no_grid_to_regions_that_were_pooled_from_it(world, tmp_path, name):
    add_set(world[0], "pooled", pooled_from="its grid")
    for feature_set, joins in (("second", True), ("pooled", False), ("pooled", False)):  # the last resumes
        train(*world, tmp_path / feature_set, model=name, size="small", feature_set=feature_set, **BRIEFLY)
        assert Run.open(tmp_path / feature_set).description.model.add_grid == joins


def test_groups_of_ones_own(world, tmp_path):
    store = world[0]
    add_group(store, "own.regions", lambda number: {"features": signed(number, "regions", 5)[:2].astype(np.float32)})
    add_group(store, "own.global", lambda number: {"vector": signed(number, "global", 5)})
    with pytest.raises(FeatshardError, match=r"needs the field features \(channels\) in own.global, .* vector \(5\)"):
        train(*world, tmp_path / "run", model="sda-g", feature_set="own")
    train(*world, tmp_path / "run", model=quick_config("updown"), feature_set="own", **BRIEFLY)
    features = RunFeatures(Run.open(tmp_path / "run"), FeatureStore.open(store))
    assert features.tensors(["scene0", "scene1"], torch.device("cpu"))["region_mask"].tolist() == [[True] * 2] * 2


def test_a_data_set_masks_every_group_whose_rows_vary(world):
    add_group(world[0], "words", lambda number: {"size": np.ones(4), "ids": np.arange(1 + number % 2)})
    dataset = FeatureDataset(world[0], ["second.regions", "second.grid", "words"], ["scene0", "scene1"])
    batch = collate([dataset[0], dataset[1]])
    assert batch["second.regions"]["mask"].tolist() == [[True, True, False], [True] * 3]
    assert batch["words"]["mask"].tolist() == [[True, False], [True, True]]
    assert batch["words"]["count"].tolist() == [1, 2]
    assert {name: each.shape for name, each in batch["second.grid"].items()} == {
        "features": (2, 3, 4, 10),
        "count": (2,),
    }


def test_a_grid_of_a_centre_crop_is_pooled_and_drawn_in_its_place(world, tmp_path):
    crop = {"backbone": {"size": [50, 100], "resize": 100, "mean": [0] * 3, "std": [1] * 3}}  # x from 25 to 75
    columns = np.broadcast_to(np.arange(4, dtype=np.float16)[None, :, None], (2, 4, 3)).copy()
    add_group(world[0], "crop.global", lambda number: scene(number)["global"])
    add_group(world[0], "crop.grid", lambda number: {"features": columns}, crop)
    add_group(world[0], "crop.regions", lambda number: scene(number)["regions"], crop)
    store = FeatureStore.open(world[0])
    for name in ("updown", "sda-gs"):
        train(*world, tmp_path / name, model=replace(quick_config(name), add_grid=True), feature_set="crop", **BRIEFLY)
    features = RunFeatures(Run.open(tmp_path / "updown"), store)
    boxes = np.array([[[25, 0, 37.5, 100], [62.5, 0, 100, 50], [0, 0, 100, 100]]], np.float32)
    assert features._grid_at_boxes(["scene1"], boxes)[0, :, 0].tolist() == [0, 3, 1.5]
    (view, *_) = load_captioner(tmp_path / "sda-gs", store=store).explain("scene1").words
    assert view.heat[:, 14:42].all()
    assert not view.heat[:, :14].any()
    assert not view.heat[:, 42:].any()


def test_photographs_are_extracted_by_the_recipe_of_the_runs_set(tmp_path):
    folder, store, captions = write_images(tmp_path / "photos", 4), tmp_path / "store", tmp_path / "captions.json"
    extract(folder, store, feature_set="small", precision="float32", **QUICK)
    sentences = [{"raw": "a red dog"}] * 5
    images = [{"filename": f"{n}.png", "split": ("train", "val")[n // 2], "sentences": sentences} for n in range(4)]
    captions.write_text(json.dumps({"images": images}))
    train(store, captions, tmp_path / "run", model=quick_config("sda-g"), feature_set="small", **BRIEFLY)
    (stored,), (fresh,) = (
        caption(tmp_path / "run", source, images=["2"], precision="float32").captions
        for source in (store, folder / "2.png")
    )
    assert (fresh.caption, fresh.score) == (stored.caption, pytest.approx(stored.score, abs=0.01))
