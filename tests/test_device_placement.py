"""The GPU's code paths put every tensor where CUDA needs it. These run without a GPU."""

from functools import partial

import msgspec
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from msgspec.structs import replace
from PIL import Image
from transformers import DetrConfig, DetrForObjectDetection

from featshard.captioner.caption_files import Caption
from featshard.captioner.data import load_dataset
from featshard.captioner.models.registry import MODELS, family_of
from featshard.captioner.run_folder import Run
from featshard.captioner.search_settings import SearchSettings
from featshard.captioner.training.team import Team
from featshard.captioner.training.trainer import Setting, Trainer
from featshard.compute.resources import Resources
from featshard.compute.runtime import Runtime
from featshard.extract.concepts import training
from featshard.extract.extractor import Extractor
from featshard.extract.producer import Photo
from featshard.extract.recipe import make_recipe
from featshard.extract.settings import SELECTIONS, ModelSettings
from featshard.pipelines.captioning import ensemble
from featshard.pipelines.run_features import RunFeatures
from featshard.pipelines.training import run_setup
from featshard.store import FeatureStore
from tests.support.pretend_gpu import CUDA, MisplacedError, on_gpu, pretend_gpu
from tests.support.scenes import SCHEDULE, quick_config, write_captions, write_store
from tests.support.shallow_frcnn import shallow_frcnn

# Most processors are very slow at float16 convolutions, and placement does not depend on the precision.
GPU = Runtime(CUDA, torch.float32)
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))


class _Misplacing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.full((3,), 2.0)


MISTAKES = {
    "sum": lambda x: x + torch.ones(3),
    "view": lambda x: torch.cat([(x * 2)[1:], torch.ones(3)]),
    "after a data-dependent step": lambda x: x.nonzero().unique() * torch.arange(3),
    "layer left behind": lambda x: torch.nn.Linear(3, 3)(x),
    "index": lambda x: torch.ones(3)[x > 0],
    "assignment": lambda x: x.__setitem__(x > 0, torch.ones(3)),
    "numpy": lambda x: x.numpy(),
    "array": lambda x: np.asarray(x),
    "generator": lambda x: x.random_(5, generator=torch.Generator()),
    "backward": lambda x: _Misplacing.apply(x.requires_grad_()).sum().backward(),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_misplaced_tensor_is_caught(mistake):
    MISTAKES[mistake](torch.ones(3))
    with pretend_gpu(), pytest.raises(MisplacedError):
        MISTAKES[mistake](torch.ones(3, device="cuda"))


def test_what_cuda_allows_passes():
    with pretend_gpu():
        original = torch.ones(3)
        x = torch.nn.Linear(3, 3).to(CUDA)(original.to(CUDA))[torch.arange(2)] * torch.tensor(2.0)
        assert (x.device, original.is_cuda, x.detach().cpu().numpy().shape) == (CUDA, False, (2,))


@pytest.fixture
def small_squares(monkeypatch):
    for module in ("backbones.resnet", "detectors.detr.spec"):
        monkeypatch.setattr(f"featshard.extract.{module}.SQUARE_SIDE", 64)
    monkeypatch.setattr("featshard.extract.backbones.resnet.GRID_SIDE", 2)


def extracted(settings):
    recipe = make_recipe(settings)
    with pretend_gpu():
        extractor = Extractor(recipe, GPU)
        return extractor([extractor.prepare(Photo(PICTURE), recipe.versions)] * 2)[1]


@pytest.mark.parametrize("name", ["resnet18", "seresnet18", "resnetv2_18"])  # fused, partly, not at all
def test_backbones(tmp_path, small_squares, name):
    safetensors.torch.save_model(timm.create_model(name), str(tmp_path / "weights.safetensors"))
    settings = ModelSettings(
        features=("grid", "global"), backbone=name, backbone_weights=tmp_path / "weights.safetensors"
    )
    assert extracted(settings)["grid"]["features"].shape[:2] == (2, 2)


def test_detr(tmp_path, small_squares):
    torch.manual_seed(0)
    config = DetrConfig(num_labels=5, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32)
    DetrForObjectDetection(config).save_pretrained(tmp_path)
    arrays = extracted(ModelSettings(features=("regions", "concepts"), preset="compact", detector_weights=tmp_path))
    assert arrays["regions"]["features"].shape == (36, 2048)
    assert arrays["regions"]["label_scores"][0] > 0


def test_the_default_preset(small_squares):
    arrays = extracted(ModelSettings(objects=("cat", "dog"), attributes=("red", "blue")))
    assert (arrays["regions"]["features"].shape, arrays["grid"]["features"].shape) == ((36, 768), (14, 14, 768))


@pytest.fixture(scope="module")
def load_frcnn():
    with shallow_frcnn() as load:
        yield load


@pytest.mark.parametrize("selection", [*SELECTIONS, "given boxes", "no boxes"])
def test_faster_rcnn(load_frcnn, selection):
    boxes = {"given boxes": np.array([[1, 2, 30, 40]], np.float32), "no boxes": np.zeros((0, 4), np.float32)}
    with pretend_gpu(), torch.inference_mode():
        model = load_frcnn(GPU, selection, takes_boxes=selection in boxes)
        regions, _ = model([model.prepare(Photo(PICTURE, boxes.get(selection)))] * 2)
        assert regions.features.is_cuda
        assert bool(len(regions.arrays()["attributes"])) == (selection != "no boxes")
        assert regions.concepts(5)["words"].shape == (5,)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    store = FeatureStore.open(write_store(folder / "store", range(12)))
    return store, load_dataset(write_captions(folder / "captions.json", range(9), range(9, 12), []), None, store.ids())


@pytest.mark.parametrize("group", ["regions", "grid"])
def test_concept_training(world, monkeypatch, group):
    monkeypatch.setattr(training, "MOST_STEPS", 2)
    store, ids = world[0], list(world[0].ids())
    examples = training.Examples(
        lambda batches: (store.batch([ids[index] for index in batch.tolist()], group) for batch in batches),
        torch.arange(12)[:, None] % 3 == torch.arange(3),
    )
    with pretend_gpu():
        tensors = training.fit(examples, torch.arange(12) % training.FOLDS, examples, GPU, lambda *_: None)
    assert tensors["weight"].any()
    assert not any(map(on_gpu, tensors.values()))


@pytest.mark.parametrize("name", MODELS)
def test_captioners_train_search_sample_and_explain(world, tmp_path, monkeypatch, name):
    store, dataset = world
    is_odd, runtime = list(MODELS).index(name) % 2, Runtime(CUDA, torch.bfloat16)
    xe = replace(SCHEDULE.xe, epochs=1, label_smoothing=0.1, clip_value=0.1, optimizer="rmsprop" if is_odd else "adam")
    schedule = replace(SCHEDULE, xe=xe, baseline="mean" if is_odd else "greedy", max_words=5)
    options = {"sources": ("grid", "regions")} if name == "transformer" else {"normalise_features": bool(is_odd)}
    config = replace(quick_config(name, dropout=0.1), **options)
    config = msgspec.convert(config, family_of(name), from_attributes=True)
    run, epochs = Run(tmp_path, run_setup.describe_run(store, dataset, config, schedule, 0)), []
    features, ids = RunFeatures(run, store), list(store.ids())[:2]
    read = partial(map, partial(features.tensors, device=CUDA))  # in this thread, where the pretence holds
    setting = Setting(read=read, runtime=runtime, team=Team(), on_step=lambda *_: None, say=epochs.append)
    monkeypatch.setattr("featshard.captioner.training.trainer.draw_curves", lambda history: b"")
    monkeypatch.setattr(ensemble, "captioner_runtime", lambda *_: runtime)
    with pretend_gpu():
        trainer = Trainer(run, dataset.split("train"), dataset.split("val"), setting)
        trainer.run()
        assert [line.split()[0] for line in epochs] == ["xe", "scst"]
        assert all(map(on_gpu, trainer.model.parameters()))
        models = ensemble.Ensemble([run, run], Resources("cuda"))
        for options in ({"no_repeat": 2, "length_penalty": 1.0}, {"nucleus": 0.9}):
            search = SearchSettings(n_best=2, max_words=4, **options)
            assert [caption.image for caption in models.caption(store, ids, search)] == ids
        views = models.explain(store, Caption(ids[0], "a dog runs", 0)).words
    assert [view.heat is None for view in views] == [name == "sda-g"] * 3
