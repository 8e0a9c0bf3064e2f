import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torchvision.ops import box_convert, box_iou
from torchvision.transforms import functional
from transformers import DetrForObjectDetection

from featshard.compute.runtime import Runtime
from featshard.extract.detectors.detr.selection import covering_tiles, distinct_detections
from featshard.extract.detectors.detr.spec import DetrDetector, DetrSelection, DetrSpec
from featshard.extract.detectors.regions import Regions
from featshard.extract.grid_pooling import pool_boxes
from featshard.extract.weights import WeightsError
from featshard.pipelines import extract
from featshard.store import FeatureStore

DETR = "facebook/detr-resnet-50"


@torch.inference_mode()
def test_float32_equals_transformers(photos, tmp_path):
    extract(photos / "coffee.png", tmp_path, preset="compact", features=["regions"], precision="float32")
    regions = FeatureStore.open(tmp_path).get("coffee", "regions")
    image = Image.open(photos / "coffee.png")
    pixels = functional.to_tensor(image.resize((448, 448), Image.Resampling.BICUBIC))
    pixels = functional.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]
    model = DetrForObjectDetection.from_pretrained(DETR)
    output = model(pixels)
    boxes = box_convert(output.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1) * torch.tensor(image.size * 2)
    scores, labels = output.logits[0].softmax(-1)[:, :-1].max(-1)
    found = int((regions["label_scores"] > 0).sum())
    queries = torch.cdist(torch.tensor(regions["boxes"][:found]), boxes).argmin(1)
    assert found >= 3
    np.testing.assert_allclose(regions["boxes"][:found], boxes[queries], atol=0.05)
    np.testing.assert_allclose(regions["label_scores"][:found], scores[queries], atol=1e-3)
    np.testing.assert_equal(regions["labels"][:found], labels[queries].numpy())
    grid = model.model.backbone.model(pixels)[-1][0].permute(1, 2, 0)
    top_left_quarter = regions["boxes"].tolist().index([0, 0, image.width / 2, image.height / 2])
    np.testing.assert_allclose(regions["features"][top_left_quarter], grid[:7, :7].mean((0, 1)), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(("image", "word"), [("astronaut", "person"), ("chelsea", "cat"), ("coffee", "cup")])
def test_real_photographs_make_sense(compact_store, image, word):
    store = FeatureStore.open(compact_store)
    regions, concepts = store.get(image, "regions"), store.get(image, "concepts")
    labels = [store.names("regions", "labels")[label] for label in regions["labels"]]
    assert set(regions) == {"features", "boxes", "labels", "label_scores"}
    assert regions["features"].shape == (36, 2048)
    assert word in labels[:3]
    assert labels[-1] == "unlabelled"
    whole_picture = torch.tensor([[0, 0, store.image(image).width, store.image(image).height]])
    assert box_iou(whole_picture, torch.tensor(regions["boxes"])).max() > 0.9
    assert word in [store.names("concepts", "words")[each] for each in concepts["words"][:3]]
    assert (np.diff(concepts["scores"]) <= 0).all()


def test_near_duplicates_and_empty_boxes_go():
    boxes = torch.tensor(
        [[0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 8], [0, 0, 10, 9.9], [5, 5, 5, 9], [20, 20, 30, 30]]
    )
    scores, labels = torch.tensor([0.9, 0.8, 0.7, 0.6, 0.9, 0.01]), torch.tensor([1, 1, 2, 3, 4, 5])
    assert distinct_detections(boxes, scores, labels, DetrSelection()).tolist() == [0, 2]


@pytest.mark.parametrize("detections", [0, 1, 7, 31])
def test_tiles_fill_up_without_repeating_a_box(detections):
    on_tiles = covering_tiles(torch.empty(0, 4), DetrSelection())[:detections]
    boxes = torch.cat([on_tiles, covering_tiles(on_tiles, DetrSelection())])
    assert len(boxes) == 36
    assert box_iou(boxes, boxes).fill_diagonal_(0).max() < 0.9


def test_pooling_weights_cells_by_area():
    grid = torch.tensor([[1.0, 2.0], [3.0, 4.0]])[..., None]
    boxes = torch.tensor([[0, 0, 1, 1], [0.6, 0.1, 0.7, 0.2], [0.25, 0.5, 1, 1]])
    assert pool_boxes(grid, boxes).flatten().tolist() == pytest.approx([2.5, 2, 11 / 3])


def test_concepts_are_a_noisy_or():
    scores = torch.tensor([[0.5, 0.1, 0.0], [0.5, 0.8, 0.0]])
    unused = dict.fromkeys(["features", "boxes", "labels", "label_scores"])
    concepts = Regions(class_scores=scores, **unused).concepts(2)
    assert concepts["words"].tolist() == [1, 0]
    assert concepts["scores"].tolist() == pytest.approx([0.82, 0.75])


def test_missing_weights_are_never_made_up(tmp_path):
    recipe = DetrDetector(DetrSpec(name=DETR))
    shutil.copyfile(recipe.config.path, tmp_path / "config.json")
    tensors = safetensors.torch.load_file(recipe.weights.path)
    del tensors["class_labels_classifier.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(WeightsError, match=r"1 missing \(class_labels_classifier"):
        DetrDetector(DetrSpec(name=DETR, weights=str(tmp_path))).load(Runtime.choose("cpu", "auto"))
