"""A backbone, a detector and a group are each one file and one line. The group is the manual's own example."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from featshard.extract import registry
from featshard.extract.backbones.backbone import Backbone, BackboneSpec
from featshard.extract.backbones.preprocessing import Preprocessing
from featshard.extract.detectors.detector import Detector, DetectorSpec
from featshard.extract.detectors.regions import Regions
from featshard.pipelines import caption, extract, repair, train
from featshard.store import FeatshardError, FeatureStore
from tests.support.photos import write_images
from tests.support.scenes import SCHEDULE, quick_config

GUIDE = Path(__file__).parents[2] / "docs" / "adding-models.md"


class BlurSpec(BackboneSpec, frozen=True, kw_only=True, tag="blur"):
    @classmethod
    def claim(cls, name, weights):
        return cls(name=name) if name == "blur" else None

    def producer(self, resolve):
        return Blur(self)


class Blur(Backbone):
    def __init__(self, spec):
        self.spec, self.origin = spec, spec.name

    def identity(self):
        return {"model": "blur"}

    def own_preprocessing(self):
        return Preprocessing(size=(5, 3), mean=(0, 0, 0), std=(1, 1, 1))

    def build(self, runtime):
        return lambda pixels: (pixels.permute(0, 2, 3, 1), pixels.mean(dim=(2, 3)))


class FrameSpec(DetectorSpec, frozen=True, kw_only=True, tag="frame"):
    @classmethod
    def claim(cls, name, weights):
        return cls(name=name) if name == "frame" else None

    def producer(self, resolve):
        return Frame(self)


class Frame(Detector):
    """Finds the picture's frame."""

    def __init__(self, spec):
        self.spec, self.origin, self.channels, self.labels = spec, spec.name, 3, ["frame"]

    def identity(self):
        return {"model": "frame"}

    def build(self, runtime):
        return self

    def prepare(self, photo):
        return torch.tensor([photo.image.getpixel((0, 0))]) / 255, torch.tensor([[0.0, 0, *photo.image.size]])

    def __call__(self, inputs):
        sure = {"labels": torch.zeros(1), "label_scores": torch.ones(1), "class_scores": torch.ones(1, 1)}
        return [Regions(features=features, boxes=boxes, **sure) for features, boxes in inputs]


def register(monkeypatch, line):
    monkeypatch.setattr(registry, "FAMILIES", [line, *registry.FAMILIES])


def assert_grows_and_is_repaired(tmp_path, groups):
    assert extract(write_images(tmp_path / "photos", 5), tmp_path / "store").extracted == 1
    before = [FeatureStore.open(tmp_path / "store").get("4", group) for group in groups]
    shutil.rmtree(tmp_path / "store" / "shards")
    assert repair(tmp_path / "store").failed == 0
    np.testing.assert_equal([FeatureStore.open(tmp_path / "store").get("4", group) for group in groups], before)


def test_a_backbone_and_a_detector_reach_every_job(tmp_path, monkeypatch):
    for name in ("BlurSpec", "FrameSpec"):
        register(monkeypatch, f"{__name__}:{name}")
    extract(write_images(tmp_path / "photos", 4), tmp_path / "store", backbone="blur", detector="frame")
    assert FeatureStore.open(tmp_path / "store").get("0", "grid")["features"].shape == (3, 5, 3)
    rows = [f"{n}.png,a framed picture,{'train' if n % 2 else 'val'}\n" for n in range(4)]
    (tmp_path / "captions.csv").write_text("image,caption,split\n" + "".join(rows * 5))
    options = {"model": quick_config("cfg"), "schedule": SCHEDULE, "scst_epochs": 0}
    train(tmp_path / "store", tmp_path / "captions.csv", tmp_path / "run", **options)
    assert_grows_and_is_repaired(tmp_path, ["regions", "grid", "global", "concepts"])
    assert caption(tmp_path / "run", tmp_path / "photos" / "4.png").captions[0].caption == "a framed picture"
    monkeypatch.undo()
    with pytest.raises(FeatshardError, match="a model that this featshard does not know"):
        extract(tmp_path / "photos", tmp_path / "store")


def test_the_guides_group(tmp_path, monkeypatch):
    code = next(
        each for each in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL) if "ColoursSpec" in each
    )
    (tmp_path / "guides_colours.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    register(monkeypatch, "guides_colours:ColoursSpec")
    extract(write_images(tmp_path / "photos", 4), tmp_path / "store", features=["colours"])
    histogram = FeatureStore.open(tmp_path / "store").get("0", "colours")["counts"]
    assert histogram.ravel().tolist() == Image.open(tmp_path / "photos" / "0.png").histogram()
    assert_grows_and_is_repaired(tmp_path, ["colours"])
