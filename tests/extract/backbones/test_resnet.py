import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms import functional

from featshard.compute import runtime
from featshard.compute.runtime import Runtime
from featshard.extract.backbones.resnet_network import FastResNet
from featshard.extract.recipe import make_recipe
from featshard.extract.settings import ModelSettings
from featshard.extract.weights import WeightsError
from featshard.pipelines import extract
from featshard.store import FeatureStore
from tests.support.seeded import seeded_timm

FLOAT32 = Runtime.choose("cpu", "float32")


def backbone(name, weights=None):
    return make_recipe(ModelSettings(features=("grid",), backbone=name, backbone_weights=weights)).producers["grid"]


@torch.inference_mode()
def timms_grid(model, path):
    image = functional.to_tensor(Image.open(path).convert("RGB").resize((448, 448), Image.Resampling.BICUBIC))
    image = functional.normalize(image, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return model.forward_features(image[None])[0].permute(1, 2, 0).numpy()


def test_resnet152_equals_timm_through_the_store(seeded_resnet152, photos, tmp_path):
    photo = photos / "coffee.png"
    extract(
        photo,
        tmp_path,
        preset="paper",
        features=["grid", "global"],
        backbone_weights=seeded_resnet152,
        precision="float32",
    )
    expected = timms_grid(timm.create_model("resnet152.tv_in1k", checkpoint_path=seeded_resnet152).eval(), photo)
    store = FeatureStore.open(tmp_path)
    assert (expected > 0.1).mean() > 0.1
    np.testing.assert_allclose(store.get("coffee", "grid")["features"], expected, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(store.get("coffee", "global")["features"], expected.mean((0, 1)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("with_onednn", [True, False])
@pytest.mark.parametrize(
    "name", ["resnet18", "resnet26d", "resnext50_32x4d", "seresnet18", "resnetblur18", "resnet50_gn", "resnetv2_18"]
)
@torch.inference_mode()
def test_every_kind_of_resnet_equals_timm(name, with_onednn, monkeypatch):
    if not with_onednn:
        monkeypatch.setattr(runtime, "_cpu_has_onednn", lambda: False)
    model = seeded_timm(name)
    pixels = torch.randn(2, 3, 64, 64)
    expected = model.forward_features(pixels).permute(0, 2, 3, 1)
    found = FastResNet(model, FLOAT32)(pixels)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_the_same_weights_by_name_file_or_folder_are_one_recipe():
    by_name = backbone("timm/resnet18.a1_in1k", None)
    by_file = backbone("resnet18.a1_in1k", by_name.weights.path)
    by_folder = backbone("resnet152.tv_in1k", by_name.weights.path.parent)
    same = by_name, by_file, by_folder, backbone("resnet18"), backbone(str(by_name.weights.path.parent))
    assert len({each.version("grid").id for each in same}) == 1


def test_the_weights_own_normalisation_is_used(tmp_path):
    (tmp_path / "weights.pth").touch()
    assert backbone("resnetv2_50x1_bit.goog_in21k_ft_in1k", tmp_path / "weights.pth").preprocessing.mean == [0.5] * 3


def test_a_fine_tuned_training_checkpoint_loads(tmp_path):
    model = timm.create_model("resnet18", num_classes=3)
    torch.save({"epoch": 3, "state_dict": torch.nn.DataParallel(model).state_dict()}, tmp_path / "best.pth")
    grids, _ = backbone("resnet18", tmp_path / "best.pth").build(FLOAT32)(torch.zeros(1, 3, 448, 448))
    assert grids.shape == (1, 14, 14, 512)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: timm.create_model("resnet10t").state_dict(), "does not fit resnet18"),
        (lambda: torch.nn.Linear(1, 1), "more than plain tensors"),
        (lambda: [1, 2], "not a state dict"),
    ],
)
def test_unfit_weights_are_refused(tmp_path, content, message):
    torch.save(content(), tmp_path / "weights.pth")
    with pytest.raises(WeightsError, match=message):
        backbone("resnet18", tmp_path / "weights.pth").build(FLOAT32)
