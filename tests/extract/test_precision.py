"""The default precision against float32, on a processor with bfloat16 and on one without."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms import functional

from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.training import losses
from featshard.pipelines import extract
from featshard.store import FeatureStore
from featshard.store.upkeep.diff import compare_regions
from featshard.store.upkeep.summary import summarise
from tests.captioner.models.tiny import tiny_features, tiny_model
from tests.support.photos import cosines
from tests.support.shared_data import shared


def extracted(sources, store, features, **options):
    extract(sources, store, features=features, workers=0, device="cpu", **options)
    return FeatureStore.open(store)


def assert_ran_in(precision, store, group):
    (recorded,) = summarise(store).groups[group].records_by_precision
    assert recorded.split()[-1] == precision


def test_the_default_precision_is_within_tolerance(cpu_precision, seeded_frcnn, tmp_path):
    """Each of these photographs has a near-tie that decides four of its boxes."""
    photos = [shared(f"bottom-up/images/{name}.jpg") for name in ("portrait", "wide")]
    options = {"preset": "paper", "detector_weights": seeded_frcnn, "detector_size": (800, 1333)}
    store = extracted(photos, tmp_path, ["regions"], **options)
    assert_ran_in(cpu_precision, tmp_path, "regions")
    for photo in photos:
        golden = np.load(shared(f"bottom-up/golden/{photo.stem}.npz"))
        measures = compare_regions(store.get(photo.name, "regions"), golden)
        assert measures["box_agreement"].mean() >= 0.9
        assert measures["cosine"].mean() >= 0.99


@pytest.fixture(scope="module")
def timms_grids(photos):
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    images = [Image.open(path).resize((448, 448), Image.Resampling.BICUBIC) for path in sorted(photos.iterdir())]
    pixels = torch.stack([functional.to_tensor(image) for image in images])
    with torch.inference_mode():
        pixels = functional.normalize(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        return model.forward_features(pixels).permute(0, 2, 3, 1).numpy()


def test_resnet(cpu_precision, photos, timms_grids, tmp_path):
    store = extracted(photos, tmp_path, ["grid", "global"], preset="compact")
    assert_ran_in(cpu_precision, tmp_path, "grid")
    ids = sorted(store.ids())
    assert cosines(store.batch(ids, "grid")["features"], timms_grids).mean() >= 0.99
    assert cosines(store.batch(ids, "global")["features"], timms_grids.mean((1, 2))).min() >= 0.995


@pytest.fixture(scope="module")
def confident_detections(tmp_path_factory):
    """By photograph, in float32."""
    photos = sorted(shared("data/coco/val2017").glob("*.jpg"))[:10]
    store = extracted(photos, tmp_path_factory.mktemp("detr"), ["regions"], preset="compact", precision="float32")
    regions = {photo: store.get(photo.name, "regions") for photo in photos}
    return {
        photo: {field: each[field][each["label_scores"] >= 0.5] for field in ("boxes", "features")}
        for photo, each in regions.items()
    }


def test_detr(cpu_precision, confident_detections, tmp_path):
    store = extracted(list(confident_detections), tmp_path, ["regions"], preset="compact")
    assert_ran_in(cpu_precision, tmp_path, "regions")
    pairs = [(store.get(photo.name, "regions"), expected) for photo, expected in confident_detections.items()]
    matched = np.concatenate([compare_regions(*pair)["cosine"] for pair in pairs])
    boxes = sum(len(expected["boxes"]) for _, expected in pairs)
    assert boxes > 50
    assert len(matched) / boxes >= 0.9
    assert matched.mean() >= 0.99


@pytest.mark.parametrize("cpu_precision", ["bfloat16"], indirect=True)
@pytest.mark.parametrize("name", ["cfg", "sda"])
def test_a_captioners_packed_gradients_follow_float32s_and_add_up(cpu_precision, name):
    model, features = tiny_model(name).float(), tiny_features()
    targets = torch.randint(3, 9, (3, 2, 12), generator=torch.Generator().manual_seed(0))

    def gradient(dtype):
        losses.cross_entropy(model, Arithmetic(dtype), features, targets, 0).backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    exact = gradient(torch.float32)
    both = gradient(torch.bfloat16)
    assert float((both - 2 * exact).norm() / exact.norm()) < 0.1
