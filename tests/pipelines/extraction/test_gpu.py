"""These run wherever PyTorch sees a GPU. They need neither Ray nor a download."""

import pytest
import torch

from featshard.pipelines import extract
from featshard.store import FeatureStore
from featshard.store.upkeep.diff import diff
from featshard.store.upkeep.summary import summarise
from tests.support.photos import write_images
from tests.support.seeded import save_seeded_detr, save_seeded_siglip

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def against_the_cpu(folder, tmp_path, precision, **options):
    extract(folder, tmp_path / "cpu", device="cpu", precision="float32", workers=0, **options)
    extract(folder, tmp_path / "gpu", device="cuda", precision=precision, workers=0, **options)
    for group in summarise(tmp_path / "gpu").groups.values():
        assert list(group.records_by_precision) == ["cuda float16" if precision == "auto" else "cuda float32"]
    return diff(FeatureStore.open(tmp_path / "cpu"), FeatureStore.open(tmp_path / "gpu"))


@pytest.mark.parametrize(("precision", "least"), [("auto", 0.995), ("float32", 0.99999)])
def test_backbone(seeded_resnet152, tmp_path, precision, least):
    folder = write_images(tmp_path / "photos", 40)
    report = against_the_cpu(
        folder, tmp_path, precision, features=["grid", "global"], preset="paper", backbone_weights=seeded_resnet152
    )
    assert report["global"].compared == 40
    assert min(report[group].measures["cosine"].worst for group in report) >= least


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_faster_rcnn(seeded_frcnn, photos, tmp_path, precision):
    measures = against_the_cpu(
        photos, tmp_path, precision, features=["regions"], preset="paper", detector_weights=seeded_frcnn
    )
    assert measures["regions"].measures["box_agreement"].mean >= 0.9
    assert measures["regions"].measures["cosine"].mean >= 0.99


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_detr(photos, tmp_path, precision):
    options = {"preset": "compact", "detector_weights": save_seeded_detr(tmp_path / "detr"), "features": ["regions"]}
    measures = against_the_cpu(photos, tmp_path, precision, **options)["regions"].measures
    assert measures["box_agreement"].mean >= 0.9
    assert measures["cosine"].mean >= 0.99


@pytest.mark.parametrize(("precision", "least"), [("auto", 0.995), ("float32", 0.99999)])
def test_the_default_preset(photos, tmp_path, precision, least):
    siglip, detr = save_seeded_siglip(tmp_path / "siglip"), save_seeded_detr(tmp_path / "detr")
    report = against_the_cpu(photos, tmp_path, precision, backbone_weights=siglip, detector_weights=detr)
    assert min(report[group].measures["cosine"].worst for group in ("grid", "global")) >= least
    assert report["regions"].measures["box_agreement"].mean >= 0.9
    assert report["regions"].measures["cosine"].mean >= 0.99


def test_a_job_survives_a_gpu_with_little_memory(seeded_resnet152, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((500 << 20) / torch.cuda.get_device_properties(0).total_memory)
    try:
        options = {
            "preset": "paper",
            "features": ["global"],
            "backbone_weights": seeded_resnet152,
            "device": "cuda",
            "workers": 0,
        }
        assert extract(write_images(tmp_path / "photos", 40), tmp_path / "store", **options).extracted == 40
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
