"""Against the recorded outputs of LXMERT's port on a seeded checkpoint, and of the trained one where it is."""

import hashlib
import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torchvision.ops import box_iou, clip_boxes_to_image

from featshard.compute.runtime import Runtime
from featshard.extract.detectors.frcnn.pooling import pool_distinct_bins
from featshard.extract.detectors.frcnn.preprocessing import network_input
from featshard.extract.detectors.frcnn.spec import BGR_MEAN, DOWNLOADS, WEIGHTS_FILE, FrcnnDetector, FrcnnSpec
from featshard.extract.detectors.selection import Candidates, Frame, choose
from featshard.store import FeatureStore
from tests.support.photos import featshard
from tests.support.shared_data import shared

GOLDEN = ["landscape", "portrait", "wide", "landscape-600"]
LAYERS, BOXES, FEATURES, SCORES = ({"atol": each, "rtol": 0} for each in (2e-3, 0.05, 1e-3, 2e-4))


def golden_and_photo(name):
    return np.load(shared(f"bottom-up/golden/{name}.npz")), shared(f"bottom-up/images/{name.split('-')[0]}.jpg")


def load(weights):
    return FrcnnDetector(FrcnnSpec(name="frcnn", weights=weights and str(weights))).build(
        Runtime.choose("cpu", "float32")
    )


@pytest.fixture(scope="module")
def detector(seeded_frcnn):
    return load(seeded_frcnn)


@pytest.mark.parametrize("name", GOLDEN)
@torch.inference_mode()
def test_stage_by_stage(detector, name):
    golden, photo = golden_and_photo(name)
    image = Image.open(photo)
    assert hashlib.sha256(image.tobytes()).hexdigest() == golden["pixels_sha256"]
    pixels = network_input(image, *golden["resize_limits"].tolist())
    frame = Frame(image.size, tuple(pixels.shape[2:]))
    assert_allclose(pixels[0, :, ::13, ::13], golden["input_sample"], atol=0.02)
    x = detector.trunk.stem(pixels)
    assert_allclose(x[0, ::8, ::11, ::11], golden["stem_sample"], **LAYERS)
    for number, blocks, (channels, step) in zip(
        (2, 3, 4), detector.trunk.stages, [(32, 11), (32, 7), (16, 3)], strict=True
    ):
        for block in blocks:
            x = block(x)
        assert_allclose(x[0, ::channels, ::step, ::step], golden[f"res{number}_sample"], **LAYERS)
    logits, deltas = (each.permute(2, 0, 1) for each in detector.proposer.maps(x))
    assert_allclose(logits[:, ::3, ::3], golden["rpn_logits_sample"], **LAYERS)
    assert_allclose(deltas[:, ::5, ::5], golden["rpn_deltas_sample"], **LAYERS)

    proposals, logits = detector.proposer(x, frame.resized)
    order = torch.cdist(torch.tensor(golden["proposals"]), proposals, p=1).argmin(1)  # near-ties may swap rows
    proposals = proposals[order]
    assert_allclose(proposals, golden["proposals"], **BOXES)
    assert_allclose(logits[order], golden["proposal_logits"], **LAYERS)
    bins, index = pool_distinct_bins(x, proposals)
    assert_allclose(bins[:, ::256][index[::10]].permute(0, 3, 1, 2), golden["roi_pool_sample"], **LAYERS)

    candidates = detector.candidates(detector.head([x], [proposals])[0], proposals)
    scores, labels = candidates.class_scores.max(1)
    attribute_scores, attributes = detector.predictor.attributes(candidates.features)
    assert_allclose(candidates.features[:, ::32], golden["proposal_features_sample"], **FEATURES)
    assert_array_equal(labels, golden["proposal_obj_ids"])
    assert_allclose(scores, golden["proposal_obj_probs"], **SCORES)
    assert_array_equal(attributes, golden["proposal_attr_ids"])
    assert_allclose(attribute_scores, golden["proposal_attr_probs"], **SCORES)
    assert_allclose(clip_boxes_to_image(candidates.refined, frame.resized), golden["proposal_refined_boxes"], **BOXES)

    choice = choose(candidates, frame, "nms")
    assert_array_equal(choice.kept, golden["keep"])
    assert_allclose(choice.boxes, golden["boxes"], **BOXES)
    assert_allclose(candidates.features[choice.kept], golden["features"], **FEATURES)
    for count, kept in zip(golden["ladder_counts"], golden["ladder_keep"], strict=True):
        assert_array_equal(choose(Candidates(*(each[:count] for each in candidates)), frame, "nms").kept, kept)


@pytest.mark.parametrize(("names", "size"), [(GOLDEN[:3], ["--detector-size", "800/1333"]), (GOLDEN[3:], [])])
def test_through_the_command_and_the_store(seeded_frcnn, tmp_path, names, size):
    goldens, photos = zip(*map(golden_and_photo, names), strict=True)
    options = [
        "--preset",
        "paper",
        "--features",
        "regions",
        "--detector-weights",
        seeded_frcnn,
        "--precision",
        "float32",
        *size,
    ]
    featshard("extract", *photos, "-o", tmp_path, *options)
    for golden, photo in zip(goldens, photos, strict=True):
        regions = FeatureStore.open(tmp_path).get(photo.name, "regions")
        assert_allclose(regions["boxes"], golden["boxes"], **BOXES)
        assert_allclose(regions["features"], golden["features"], atol=1e-3, rtol=2**-11)
        assert_array_equal(regions["labels"], golden["obj_ids"])
        assert_array_equal(regions["attributes"], golden["attr_ids"])
        assert_allclose(regions["label_scores"], golden["obj_probs"], **SCORES)
        assert_allclose(regions["attribute_scores"], golden["attr_probs"], **SCORES)


@pytest.mark.skipif(
    not DOWNLOADS[WEIGHTS_FILE].path.exists(),
    reason="needs the published weights, which `featshard extract --preset paper` downloads",
)
@torch.inference_mode()
def test_the_published_weights_reproduce_their_authors_notebook():
    expected = json.loads(shared("bottom-up/real-weights/landscape-airsplay.json").read_text())
    detector, image = load(None), Image.open(shared(f"bottom-up/{expected['image']}"))
    frame = Frame(image.size, tuple(expected["input_hw"]))
    resized = np.array(image.resize(frame.resized[::-1], Image.Resampling.BILINEAR))  # on 8 bits, as there
    features = detector.trunk((torch.tensor(resized).flip(2) - torch.tensor(BGR_MEAN)).permute(2, 0, 1)[None])
    proposals, _ = detector.proposer(features, frame.resized)
    given = frame.to_resized(torch.tensor(expected["given_boxes"]))
    found, at_given = (
        detector.candidates(detector.head([features], [boxes])[0], boxes) for boxes in (proposals, given)
    )
    refined = frame.to_original(clip_boxes_to_image(found.refined, frame.resized))
    assert len(proposals) == pytest.approx(expected["proposal_count"], abs=3)
    assert (box_iou(torch.tensor(expected["detected_boxes"]), refined).amax(1) > 0.95).sum() >= 32
    assert (at_given.class_scores.argmax(1) == torch.tensor(expected["given_boxes_obj_ids"])).sum() >= 34
