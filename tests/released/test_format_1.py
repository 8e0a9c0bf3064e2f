"""A store and a run as the first release wrote them. Every later release must open them whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from featshard.extract.recipe import Existing, make_recipe
from featshard.extract.settings import ModelSettings
from featshard.pipelines import caption, extract, remove, train
from featshard.store import FeatureStore
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from tests.support.scenes import SCHEDULE, quick_config, write_store
from tests.support.stores import traces

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def assert_whole(root):
    store = FeatureStore.open(root)
    assert not verify(root).damage
    assert [failure.reason for failure in store.failures()] == ["the file is empty"]
    for version, sums in EXPECTED["sums"].items():
        batch = store.batch(EXPECTED["captions"], version)
        assert {name: array.sum(dtype=np.float64) for name, array in batch.items()} == pytest.approx(sums, rel=1e-12)


def test_the_store_reads_grows_and_vacuums(home):
    assert_whole(home / "store")
    vacuum(write_store(home / "store", [100]))
    assert_whole(home / "store")


def test_reading_leaves_the_format_and_a_removal_migrates_it(home):
    before = FeatureStore.open(root := home / "store")
    gone, *rest = before
    marks = gone.encode(), before.image(gone).digest
    records = {version: before.get_many(rest, version) for version in EXPECTED["sums"]}
    assert before.snapshot.manifest.format == 1
    assert any("concept-detector" in name for name in traces(root, *marks))
    remove(root, gone)
    after = FeatureStore.open(root)
    assert (after.snapshot.manifest.format, list(after), traces(root, *marks)) == (2, rest, [])
    np.testing.assert_equal({version: after.get_many(rest, version) for version in records}, records)


def test_the_run_captions_and_trains_on(home):
    captions = caption(home / "run", home / "store", precision="float32").captions
    assert {each.image: each.caption for each in captions} == EXPECTED["captions"]
    options = {"model": quick_config("cfg"), "schedule": SCHEDULE, "xe_epochs": 40}
    assert train(home / "store", home / "captions.json", home / "run", **options).history[-1].stage == "scst"


def test_a_store_and_a_run_of_real_models_take_new_images_and_caption_as_before(tmp_path):
    home = shutil.copytree(FIXTURE.with_name("format-1-compact"), tmp_path / "copy")
    expected, versions = json.loads((home / "expected.json").read_text()), set((home / "store/shards").iterdir())
    assert extract(home / "new", home / "store", precision="float32").extracted == 2
    assert extract(home / "new", home / "store", preset="compact").cached == 2
    assert set((home / "store/shards").iterdir()) == versions
    found = [
        each
        for source in ("store", "new")
        for each in caption(home / "run", home / source, precision="float32").captions
    ]
    assert len(found) == 8
    for each in found:
        assert [each.caption, each.score] == [expected[each.image][0], pytest.approx(expected[each.image][1], abs=0.01)]


def test_a_backbone_that_was_given_as_a_folder_is_found_again():
    """The release noted the weights' file and the preset's name, though the folder's config.json decided the model."""
    weights = make_recipe(ModelSettings(backbone="resnet18.a1_in1k", features=("grid",))).producers["grid"].weights.path
    settings = ModelSettings(preset="paper", backbone_weights=weights.parent, features=("grid",))
    models = {"backbone": str(weights), "timm name": "resnet152.tv_in1k"}
    released = replace(make_recipe(settings).versions["grid"], spec=None, models=models)
    assert make_recipe(ModelSettings(), Existing("store", [released])).versions == {"grid": released}
