import json
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer, SiglipTextModel

from benchmarks.recall import recall
from featshard.extract.naming import text
from featshard.extract.naming.words import DEFAULT_LISTS, read_words
from featshard.extract.recipe import make_recipe
from featshard.extract.settings import REVISIONS, SIGLIP, ModelSettings
from featshard.pipelines import extract
from featshard.pipelines.extraction.shard_job import ShardJob
from featshard.pipelines.viewing.findings import LEAST_SCORE, describe
from featshard.store import FeatshardError, FeatureStore
from tests.support.shared_data import shared
from tests.support.siglip import default_store, named_regions


@pytest.fixture
def store(photos):
    return FeatureStore.open(default_store(photos))


@pytest.mark.parametrize(("image", "word"), [("astronaut", "person"), ("chelsea", "cat"), ("coffee", "cup")])
def test_the_default_gives_all_four_groups_that_make_sense(store, image, word):
    shapes = {group: store.get(image, group)["features"].shape for group in ("regions", "grid", "global")}
    assert shapes == {"regions": (36, 768), "grid": (14, 14, 768), "global": (768,)}
    found = describe(store, image)
    assert word in [region.name.split()[-1] for region in found.regions[:3] if region.name]
    assert word in list(found.concepts)[:3]
    assert all(region.score >= LEAST_SCORE for region in found.regions if region.name)
    assert 0 < sum(region.name is not None for region in found.regions) < 18


def test_boxes_are_detrs_and_features_are_pooled_from_the_grid(store, compact_store):
    regions, detected = store.get("coffee", "regions"), FeatureStore.open(compact_store).get("coffee", "regions")
    np.testing.assert_allclose(regions["boxes"], detected["boxes"], atol=0.5)
    np.testing.assert_allclose(regions["detection_scores"], detected["label_scores"], atol=0.01)
    quarter = regions["features"][regions["boxes"].tolist().index([0, 0, 300, 200])]
    np.testing.assert_allclose(quarter, store.get("coffee", "grid")["features"][:7, :7].mean((0, 1), "f4"), atol=0.02)
    classes = FeatureStore.open(compact_store).names("regions", "labels")
    confident = [classes[each] for each in detected["labels"][detected["label_scores"] >= 0.5]]
    assert [label for label, *_ in named_regions(store, "coffee")][: len(confident)] == confident != []


def test_people_get_no_attribute_and_other_things_do(store):
    people = [each for each in named_regions(store, "astronaut") if each[0] in ("person", "face", "hand")]
    assert {each[2:] for each in people} == {("unlabelled", 0)}
    cups = [each for each in named_regions(store, "coffee") if each[0] == "cup"]
    assert max(cups, key=lambda each: each[1])[2] != "unlabelled"


def test_tiles_are_named_after_the_background(tmp_path):
    from skimage import data

    Image.fromarray(data.grass()).save(tmp_path / "lawn.png")
    extract(tmp_path / "lawn.png", tmp_path / "store", features=["regions"])
    assert "grass" in {label for label, *_ in named_regions(FeatureStore.open(tmp_path / "store"), "lawn")}


def test_a_short_list_does_not_take_a_cat_for_a_dog(photos, tmp_path):
    options = {"objects": ["kitten", "dog"], "boxes": {"chelsea": [[0, 0, 451, 300]]}, "features": ["regions"]}
    extract(photos / "chelsea.png", tmp_path / "both", **options)
    extract(photos / "chelsea.png", tmp_path / "dog", **options | {"objects": ["dog"]})
    (kitten,), (dog,) = (named_regions(FeatureStore.open(tmp_path / each), "chelsea") for each in ("both", "dog"))
    assert (kitten[0], dog[1] < 0.1 < kitten[1]) == ("kitten", True)


def test_the_users_words_at_given_boxes(photos, tmp_path):
    (tmp_path / "objects.txt").write_bytes("\ufeffGiraffe\r\n\r\nEspresso\r\nastronaut\r\ngiraffe\r\n".encode())
    boxes = {"coffee": [[170, 20, 410, 300], [10, 10, 12, 12]], "chelsea": [[0, 0, 451, 300]]}
    boxes["astronaut"] = [[20, 20, 360, 500]]
    options = {"objects": tmp_path / "objects.txt", "attributes": ["young", "ceramic"], "features": ["regions"]}
    extract(photos, tmp_path / "store", boxes=boxes, **options)
    store = FeatureStore.open(tmp_path / "store")
    assert store.names("regions", "labels") == ["Giraffe", "Espresso", "astronaut"]
    assert store.get("coffee", "regions")["boxes"].tolist() == boxes["coffee"]
    cup, speck = named_regions(store, "coffee")
    assert (cup[0], cup[1] > LEAST_SCORE, cup[2]) == ("Espresso", True, "ceramic")
    assert max(speck[1], speck[3]) < 0.01
    assert named_regions(store, "chelsea")[0][1] < LEAST_SCORE  # no word fits a cat, however short the list
    assert named_regions(store, "astronaut")[0][::2] == ("astronaut", "unlabelled")


def test_workers_get_the_embeddings_and_never_load_the_text_tower(photos, tmp_path, monkeypatch):
    default_store(photos)
    monkeypatch.setattr(text.TextEmbedder, "_embed", mock.Mock(side_effect=AssertionError("embedded again")))
    job = ShardJob(make_recipe(ModelSettings(features=("regions",))), "cpu", "auto", tmp_path, [])
    monkeypatch.setattr(text, "recall", mock.Mock(side_effect=AssertionError("a worker has no such cache")))
    pickle.loads(pickle.dumps(job)).worker(1).prepare()


@torch.inference_mode()
def test_texts_are_embedded_as_transformers_does(monkeypatch):
    monkeypatch.setattr(text, "recall", lambda *_: None)
    monkeypatch.setattr(text, "keep", lambda *_: None)
    found = text.TextEmbedder(make_recipe(ModelSettings(features=("grid",))).producers["grid"])(["A Dog", "ein Bär"])
    tokenizer, model = (
        each.from_pretrained(SIGLIP, revision=REVISIONS[SIGLIP]) for each in (AutoTokenizer, SiglipTextModel)
    )
    tokens = tokenizer(["a dog", "ein bär"], padding="max_length", max_length=64, return_tensors="pt")
    np.testing.assert_allclose(found, torch.nn.functional.normalize(model(**tokens).pooler_output), atol=1e-5)


def test_three_quarters_of_cocos_objects_are_found(tmp_path):
    extract(shared("data/coco/val2017"), tmp_path, features=["regions"])
    found, objects = recall(FeatureStore.open(tmp_path), shared("data/coco/instances_val2017.json"))
    assert objects > 700
    assert found / objects >= 0.75


def test_three_quarters_of_cocos_boxes_are_named_rightly(tmp_path):
    instances = shared("data/coco/instances_val2017.json")
    classes = [each["name"] for each in json.loads(instances.read_bytes())["categories"]]
    assert set(classes) < set(read_words(DEFAULT_LISTS / "objects.txt", "objects"))
    extract(shared("data/coco/val2017"), tmp_path, features=["regions"], boxes=instances, objects=classes)
    named, objects = recall(FeatureStore.open(tmp_path), instances)
    assert objects > 700
    assert named / objects >= 0.75


@pytest.mark.parametrize(
    "content", ["sep=;\n# pets, food\ndog\nice cream", "dog\r\r ice  cream \r", 'dog;;\n"ice cream",\n,,\nDOG']
)
def test_word_lists_as_people_save_them(tmp_path, content):
    (tmp_path / "words.txt").write_text(content, newline="")
    assert read_words(tmp_path / "words.txt", "objects") == ("dog", "ice cream")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "from 1 to"),
        (b"dog, cat", "several entries"),
        (b"caf\xe9", "not UTF-8"),
        (b"a" * 200, "entry 1"),
        (b'"ice\ncream"', "quote"),
    ],
)
def test_bad_word_lists(tmp_path, content, message):
    (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(FeatshardError, match=rf"words\.txt.*{message}"):
        read_words(tmp_path / "words.txt", "objects")
