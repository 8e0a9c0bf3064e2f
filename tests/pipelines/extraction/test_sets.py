"""A store supplies its own recipes, and keeps further sets of features beside the first."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

from featshard.captioner.models.registry import MODELS
from featshard.extract.backbones.siglip import SiglipSpec
from featshard.extract.detectors.detr.spec import DetrSpec
from featshard.extract.lineup import Lineup
from featshard.extract.naming.spec import NamingSpec
from featshard.extract.recipe import make_recipe
from featshard.extract.settings import DETR, REVISIONS, SIGLIP, ModelSettings
from featshard.pipelines import Reporter, add_features, caption, extract, repair, train, train_concepts
from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import ConflictError
from tests.support.photos import QUICK, featshard, write_images
from tests.support.seeded import save_seeded_timm
from tests.support.siglip import default_store


@pytest.fixture
def second(tmp_path):
    weights = save_seeded_timm("resnet10t", tmp_path / "second.safetensors")
    return {"feature_set": "second", "backbone": "resnet10t", "backbone_weights": weights, "features": ["grid"]}


def test_a_second_set_rewrites_nothing_and_both_grow_without_options(tmp_path, second):
    folder, store, reporter = write_images(tmp_path / "photos", 2), tmp_path / "store", mock.Mock(wraps=Reporter())
    extract(folder, store, **QUICK)
    before = {path: path.stat().st_ctime_ns for path in store.rglob("*.lmdb")}
    assert extract(folder, store, **second).extracted == 2
    add_features(store, "mine", [("0", {"value": [1.0]})])
    assert extract(write_images(folder, 3), store, reporter=reporter).extracted == 1
    assert "New images get no mine" in reporter.message.call_args_list[0].args[0]
    assert {path: path.stat().st_ctime_ns for path in before} == before
    found = FeatureStore.open(store)
    assert {group: len(list(found.ids(group))) for group in found.groups()} == {
        "global": 3,
        "second.grid": 3,
        "mine": 1,
    }

    grid, moved = found.get("2", "second.grid"), second["backbone_weights"].rename(tmp_path / "moved.safetensors")
    with pytest.raises(FeatshardError, match="extract --set second"):
        extract(folder, store)
    for group in ("global", "second.grid"):
        shutil.rmtree(next(store.glob(f"shards/{group}-*")))
    assert repair(store, backbone_weights=moved).computed == 3
    np.testing.assert_allclose(
        FeatureStore.open(store).get("2", "second.grid")["features"], grid["features"], 0.02, 0.02
    )


def test_a_store_of_only_a_named_set_gains_no_other(tmp_path, second):
    extract(write_images(tmp_path / "photos", 1), tmp_path / "store", **second)
    assert extract(write_images(tmp_path / "photos", 2), tmp_path / "store").extracted == 1
    assert FeatureStore.open(tmp_path / "store").groups() == ["second.grid"]


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "paper"},
        {"preset": "compact"},
        {"detector": "frcnn"},
        {"backbone": "resnet18.a1_in1k"},
        {"backbone": "facebook/dinov2-small"},
        {"objects": ["dog"]},
        {"boxes": {"coffee": [[0, 0, 9, 9]]}},
    ],
)
def test_a_contradiction_is_refused_briefly_before_any_download(photos, options, monkeypatch):
    store = default_store(photos)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConflictError, match="--set NAME") as refusal:
        extract(photos, store, **options)
    assert len(str(refusal.value).splitlines()) <= 3


def test_options_that_agree_change_nothing_and_a_rerun_imports_no_torch(photos):
    store = default_store(photos)
    assert extract(photos, store, preset="siglip", detector="detr", backbone=SIGLIP).cached == 3
    imports = featshard("extract", photos, "-o", store, PYTHONPROFILEIMPORTTIME="1").stderr
    assert {"numpy", "torch", "ray"} & {line.rpartition("|")[2].strip() for line in imports.splitlines()} == {"numpy"}


def test_revisions_are_pinned_and_stored_beside_the_recipe(photos):
    store = FeatureStore.open(default_store(photos))
    revisions = [each["revision"] for each in store.version("regions").spec["inputs"]]
    assert revisions == [REVISIONS[SIGLIP], REVISIONS[SIGLIP], REVISIONS[DETR]]
    assert not any(each in json.dumps(store.version(group).recipe) for each in revisions for group in store.groups())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection": "caffe"}, r"for a Faster R-CNN \(--preset paper\)"),
        ({"preset": "compact", "detector_size": (600, 1000)}, r"for a Faster R-CNN \(--preset paper\)"),
        ({"preset": "compact", "given_boxes": True}, "--boxes needs --preset siglip"),
        ({"preset": "compact", "objects": ("dog",)}, "need --preset siglip"),
        ({"features": ("grid",), "given_boxes": True}, "needs regions or concepts"),
        ({"features": ("grid",), "selection": "caffe"}, "--selection needs regions or concepts"),
        ({"feature_set": "../up"}, "ASCII letters"),
        ({"detector": "yolo"}, "no model 'yolo'"),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(FeatshardError, match=message):
        make_recipe(ModelSettings(**options))


def test_only_the_calibrated_siglip_names_regions():
    lineup = Lineup(ModelSettings())
    with mock.patch.object(lineup, "model", return_value=SiglipSpec(name="another/siglip")):
        backbone, encoder, _ = NamingSpec.around(DetrSpec(name=DETR), lineup).inputs
    assert (backbone.name, encoder.name) == ("another/siglip", SIGLIP)


def test_the_papers_weights_without_their_preset_name_it(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    for options in ({"detector_weights": tmp_path}, {"backbone_weights": tmp_path / "pytorch_model.bin"}):
        with pytest.raises(FeatshardError, match="add --preset paper"):
            make_recipe(ModelSettings(**options))


def test_concepts_and_every_captioner_train_on_the_default_features(photos, tmp_path):
    store = shutil.copytree(default_store(photos), tmp_path / "store")
    extract(write_images(tmp_path / "more", 2), store)
    splits = {"astronaut": "train", "chelsea": "train", "coffee": "train", "0": "val", "1": "val"}
    rows = [
        f"{name}.png,a bright {'cat' if name == 'chelsea' else 'picture'} indoors,{split}\n"
        for name, split in splits.items()
    ]
    (tmp_path / "captions.csv").write_text("image,caption,split\n" + "".join(rows * 5))
    assert train_concepts(store, tmp_path / "captions.csv").written == 5
    for name in MODELS:
        train(store, tmp_path / "captions.csv", tmp_path / name, model=name, size="small", xe_epochs=2, scst_epochs=1)
        assert caption(tmp_path / name, store).captioned == 5
    stored, fresh = (
        caption(tmp_path / "cfg", store, images=["coffee"]),
        caption(tmp_path / "cfg", photos / "coffee.png"),
    )
    assert fresh.captions[0].caption == stored.captions[0].caption
    assert extract(write_images(tmp_path / "more", 3), store).extracted == 1
    assert "indoors" in FeatureStore.open(store).names("concepts", "words")
    assert len(FeatureStore.open(store).get("2", "concepts")["words"]) > 0
