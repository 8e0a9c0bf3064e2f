import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from featshard.pipelines import extract, repair
from featshard.store import FeatshardError, FeatureStore
from tests.support.photos import QUICK, featshard, write_images

CODE = """
from pathlib import Path
import torch
from featshard.extract.backbones.preprocessing import Preprocessing
Path("imported").touch()

def build():
    return torch.nn.AvgPool2d(8), Preprocessing(size=(24, 16), mean=(0, 0, 0), std=(1, 1, 1), resize=32)

def bare():
    return torch.nn.AvgPool2d(8)

def square():
    return torch.nn.AvgPool2d(8), Preprocessing(size=16, mean=(0, 0, 0), std=(1, 1, 1))

def shrunk():
    return torch.nn.AvgPool2d(8), Preprocessing(size=(16, 16), mean=torch.zeros(3), std=(1, 1, 1), resize=8)

def unseeded():
    return torch.nn.Conv2d(3, 3, 8), build()[1]
"""
MINE = {"backbone": "my_encoder:build", "features": ["grid", "global"]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_encoder.py").write_text(CODE)
    write_images(Path("photos"), 2)
    yield
    forget()


def forget():
    sys.modules.pop("my_encoder", None)
    Path("imported").unlink(missing_ok=True)


def test_it_runs_on_ray_workers_from_the_current_folder():
    featshard("extract", "photos", "-o", "store", "--backbone", MINE["backbone"], "--features", "grid", "--workers", 1)
    expected = (np.asarray(Image.open("photos/1.png"))[8:24, 12:36] / 255).reshape(2, 8, 3, 8, 3).mean((1, 3))
    np.testing.assert_allclose(FeatureStore.open("store").get("1", "grid")["features"], expected, atol=2e-3)


def test_regions_are_pooled_from_the_whole_picture_even_if_the_grid_is_a_crop():
    boxes = {"0": [[0, 0, 16, 16]], "1": []}
    extract(
        "photos",
        "store",
        backbone=MINE["backbone"],
        features=["regions"],
        boxes=boxes,
        objects=["dog"],
        attributes=["red"],
    )
    corner = np.asarray(Image.open("photos/0.png"))[:16, :16].mean((0, 1)) / 255
    np.testing.assert_allclose(FeatureStore.open("store").get("0", "regions")["features"][0], corner, atol=0.02)


def test_a_store_never_causes_the_import():
    extract("photos", "store", **QUICK)
    extract("photos", "store", feature_set="mine", **MINE)
    forget()
    write_images(Path("photos"), 1, first=2)
    assert "--backbone my_encoder:build" in featshard("extract", "photos", "-o", "store").stderr
    for options in ({}, {"features": ["regions"]}, {"preset": "siglip"}):
        with pytest.raises(FeatshardError, match="--backbone my_encoder:build"):
            extract("photos", "store", feature_set="mine", **options)
    shutil.rmtree(next(Path("store/shards").glob("mine.grid-*")))
    assert "your own code" in repair("store", give_up=True).failures[0].reason
    assert not Path("imported").exists()
    assert extract("photos", "store", feature_set="mine", backbone=MINE["backbone"]).extracted == 3


def test_changed_code_is_refused():
    extract("photos", "store", **MINE)
    forget()
    Path("my_encoder.py").write_text(CODE.replace("AvgPool2d(8), P", "MaxPool2d(8),  P"))
    with pytest.raises(FeatshardError, match="other features than when"):
        extract("photos", "store", **MINE)
    extract("photos", "other", **MINE)
    assert FeatureStore.open("other").version("grid").id != FeatureStore.open("store").version("grid").id


def test_a_store_of_nothing_else_says_how_to_add_to_it():
    extract("photos", "store", feature_set="mine", **MINE)
    with pytest.raises(FeatshardError, match="extract --set mine --backbone my_encoder:build"):
        extract("photos", "store")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bare", "must return a torch module and"),
        ("unseeded", "other weights each time"),
        ("typo", "AttributeError"),
        ("square", "not valid.*size"),
        ("shrunk", "smaller than its size"),
    ],
)
def test_mistakes(name, message):
    with pytest.raises(FeatshardError, match=message):
        extract("photos", "store", **MINE | {"backbone": f"my_encoder:{name}"})
    assert not Path("store").exists()
