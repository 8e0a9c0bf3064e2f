"""What `train` chooses when it is given no model."""

from functools import partial

import numpy as np
import pytest
import torch

from featshard.captioner.config import Offered
from featshard.captioner.models.image_tokens import Projection
from featshard.captioner.models.transformer import TransformerConfig
from featshard.captioner.run_folder import Run
from featshard.compute import gpu
from featshard.pipelines import caption, load_captioner, train
from featshard.store import FeatshardError, FeatureStore
from tests.support.photos import featshard
from tests.support.scenes import subject, write_captions, write_store


@pytest.fixture
def captions(tmp_path):
    return write_captions(tmp_path / "captions.json", range(45), range(45, 54), range(54, 63))


@pytest.mark.parametrize("groups", [("global", "grid"), ("regions",)])
def test_it_learns_from_whatever_the_store_has_and_says_so(captions, tmp_path, groups):
    store, run = write_store(tmp_path / "store", range(63), groups), tmp_path / "run"
    said = featshard("train", store, "--captions", captions, "-o", run, "--xe-epochs", 6, "--scst-epochs", 1).stderr
    assert f"Training transformer (size small, 2.8 million parameters) on {', '.join(groups)}:" in " ".join(
        said.split()
    )
    found = caption(run, store, split="test").captions
    assert sum(subject(number) in each.caption for number, each in enumerate(found, 54)) >= 8
    views = load_captioner(run, store=FeatureStore.open(store)).explain("scene54").words
    assert all(np.ptp(view.heat) > 0 for view in views)


def test_a_store_without_features_is_refused(captions, tmp_path):
    with pytest.raises(FeatshardError, match="no 'grid'"):
        train(write_store(tmp_path / "store", range(63), ("concepts",)), captions, tmp_path / "run")


def test_regions_are_read_only_where_they_add_to_the_grid():
    reads = [
        TransformerConfig.sized("transformer", "small", Offered(grid_adds_to_regions=adds)).reads for adds in (0, 1)
    ]
    assert reads == [("global", "grid"), ("global", "grid", "regions")]


def test_a_gpu_and_much_data_get_the_large_size_which_the_run_keeps_on_a_cpu(captions, tmp_path, monkeypatch):
    monkeypatch.setattr("featshard.captioner.models.transformer.IMAGES_FOR_THE_LARGE_SIZE", 45)
    monkeypatch.setattr("featshard.pipelines.training.worker.TrainingJob.work", lambda *_: 1 / 0)
    store, layers = write_store(tmp_path / "store", range(63)), []
    for run, has_gpu in (("first", True), ("first", False), ("second", False)):
        monkeypatch.setattr(gpu, "try_gpu", partial(gpu.Trial, torch.device("cuda") if has_gpu else None))
        with pytest.raises(ZeroDivisionError):
            train(store, captions, tmp_path / run)
        layers.append(Run.open(tmp_path / run).description.model.layers)
    assert layers == [6, 6, 3]


def test_constant_channels_are_not_blown_up():
    for vectors, expected in (([[0.0, 1], [0, 3], [0, 5]], [0.1, 2]), ([[7.0, 7], [7, 7]], [1, 1])):
        (projection := Projection(2, 4)).adapt_to(torch.tensor(vectors))
        assert projection.spread.tolist() == pytest.approx(expected)
