"""Each family's features, from photograph to store, against its own library's."""

import shutil
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image

from featshard.extract.grid_pooling import grid_window, in_grid
from featshard.extract.settings import REVISIONS, SIGLIP
from featshard.extract.weights import WeightsError
from featshard.pipelines import extract
from featshard.store import FeatureStore
from tests.support.photos import cosines

DINO = "facebook/dinov2-small"
ENCODING = {"features": ["grid", "global"]}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@torch.inference_mode()
def transformers_own(source, photo, **options):
    pixels = transformers.AutoImageProcessor.from_pretrained(source, **options)(Image.open(photo), return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(source, **options)
    return model, getattr(model, "vision_model", model)(**pixels)


@cache
def published(name, photo):
    output = transformers_own(name, photo, revision=REVISIONS.get(name))[1]
    return output.last_hidden_state[0].numpy(), output.pooler_output[0].numpy()


@pytest.fixture(scope="module")
def expected(photos):
    return {name: [published(name, photo) for photo in sorted(photos.iterdir())] for name in (SIGLIP, DINO)}


def test_siglip_and_dinov2_equal_transformers_in_one_store(expected, cpu_precision, photos, tmp_path):
    extract(photos, tmp_path, **ENCODING)
    extract(photos, tmp_path, feature_set="dino", backbone=DINO, **ENCODING)
    store, least = FeatureStore.open(tmp_path), (0.99, 0.995) if cpu_precision == "bfloat16" else (0.999, 0.9995)
    for name, prefix, shape in ((SIGLIP, "", (14, 14, 768)), (DINO, "dino.", (16, 16, 384))):
        for image, (tokens, whole) in zip(sorted(store.ids()), expected[name], strict=True):
            grid = store.get(image, f"{prefix}grid")["features"]
            assert cosines(grid, tokens[-shape[0] * shape[1] :].reshape(shape)).mean() >= least[0]
            assert cosines(store.get(image, f"{prefix}global")["features"], whole) >= least[1]
    assert len(store.version("dino.grid").spec["revision"]) == 40


def saved(folder, model, processor, **options):
    model.save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return folder


def encoded(photo, store, **options):
    extract(photo, store, precision="float32", **ENCODING, **options)
    return [FeatureStore.open(store).get(photo.name, group)["features"] for group in ("grid", "global")]


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert cosines(ours, theirs.detach()).mean() > 0.999


def test_clip_gives_the_embedding_that_it_shares_with_text(photos, tmp_path):
    config = transformers.CLIPConfig(text_config=TINY, vision_config=TINY, projection_dim=24)
    folder = saved(tmp_path / "clip", transformers.CLIPModel(config), transformers.CLIPImageProcessor())
    model, output = transformers_own(folder, photos / "chelsea.png")
    own = output.last_hidden_state[0, 1:].view(7, 7, 32), model.visual_projection(output.pooler_output.clone())[0]
    assert_alike(encoded(photos / "chelsea.png", tmp_path / "store", backbone=str(folder)), own)


def test_a_classifier_in_several_files_gives_its_class_token_and_no_random_pooler(photos, tmp_path):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**TINY))
    folder = saved(tmp_path / "vit", model, transformers.ViTImageProcessor(), max_shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    tokens = transformers_own(folder, photos / "chelsea.png")[1].last_hidden_state[0]
    found = encoded(photos / "chelsea.png", tmp_path / "store", backbone_weights=folder)
    assert_alike(found, (tokens[1:].view(14, 14, 32), tokens[0]))


def test_convnext_crops_and_its_grid_knows_it(photos, tmp_path):
    model = transformers.ConvNextModel(transformers.ConvNextConfig(hidden_sizes=[8, 8, 16, 16], depths=[1] * 4))
    folder = saved(tmp_path / "convnext", model, transformers.ConvNextImageProcessor(size={"shortest_edge": 224}))
    output = transformers_own(folder, photos / "coffee.png")[1]
    found = encoded(photos / "coffee.png", tmp_path / "store", backbone=str(folder))
    assert_alike(found, (output.last_hidden_state[0].permute(1, 2, 0), output.pooler_output[0]))
    grid = FeatureStore.open(tmp_path / "store").version("grid")
    assert grid_window(grid, (600, 400)) == pytest.approx((125 / 600, 25 / 400, 475 / 600, 375 / 400))
    assert in_grid(grid, np.float32([[125, 200, 300, 375]]), (600, 400))[0].tolist() == pytest.approx(
        [0, 0.5, 0.5, 1], abs=1e-5
    )
    shutil.rmtree(folder)
    with pytest.raises(WeightsError, match="does not exist"):
        extract(photos, tmp_path / "store")


def test_a_model_that_masks_at_random_is_refused(photos, tmp_path):
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY))
    with pytest.raises(WeightsError, match="other features each time"):
        encoded(
            photos, tmp_path / "store", backbone=str(saved(tmp_path / "mae", model, transformers.ViTImageProcessor()))
        )


@pytest.mark.parametrize(
    ("name", "as_grid"),
    [
        ("test_vit.r160_in1k", lambda tokens: tokens[1:].view(10, 10, -1)),
        ("test_convnext.r160_in1k", lambda maps: maps.permute(1, 2, 0)),
        ("swin_tiny_patch4_window7_224.ms_in1k", lambda cells: cells),
    ],
)
def test_timm(photos, tmp_path, name, as_grid):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3).eval()
    safetensors.torch.save_model(model, str(tmp_path / "weights.safetensors"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features = model.forward_features(transform(Image.open(photos / "chelsea.png"))[None])
    found = encoded(
        photos / "chelsea.png", tmp_path / "store", backbone=name, backbone_weights=tmp_path / "weights.safetensors"
    )
    assert_alike(found, (as_grid(features[0]), model.forward_head(features, pre_logits=True)[0]))
