import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms, roi_pool

from featshard.compute.runtime import Runtime
from featshard.extract.detectors.frcnn.pooling import pool_distinct_bins
from featshard.extract.detectors.frcnn.screening import screen
from featshard.extract.detectors.frcnn.spec import FrcnnDetector, FrcnnSpec
from featshard.extract.detectors.selection import Candidates, Frame, choose
from featshard.extract.weights import WeightsError

FRAME = Frame((1000, 1000), (1000, 1000))


def random_candidates(count, classes=12, sharpness=3.0, largest=300):
    corners = torch.rand(count, 2) * 700
    boxes = torch.cat([corners, corners + 10 + torch.rand(count, 2) * (largest - 10)], dim=1)
    logits = torch.randn(count, classes + 1) * sharpness
    return Candidates(logits, logits.softmax(1)[:, :-1], boxes, boxes + 1)


@given(st.integers(0, 10**6), st.integers(1, 70), st.integers(1, 70))
def test_pooling_equals_torchvision(seed, rows, columns):
    torch.manual_seed(seed)
    features = torch.rand(1, 3, rows, columns)
    corners = (torch.rand(30, 2, 2) * torch.tensor([columns, rows]) * 16).sort(dim=1).values.flatten(1)
    boxes = torch.cat([corners, (corners / 8).round() * 8])  # the second half lands on rounding ties
    bins, index = pool_distinct_bins(features, boxes)
    assert torch.equal(bins[index].permute(0, 3, 1, 2), roi_pool(features, [boxes], 14, 1 / 16))


def test_too_few_survivors_are_filled_by_rank_with_distinct_proposals():
    torch.manual_seed(0)
    candidates = random_candidates(50)
    same_place = torch.tensor([[100.0, 100, 500, 500]]).expand(50, 4)
    ranking = candidates.class_scores.amax(1).argsort(descending=True)
    assert choose(candidates._replace(refined=same_place), FRAME, "nms").kept.tolist() == ranking[:36].tolist()
    ten_kinds = Candidates(*(each[torch.arange(50) % 10] for each in candidates))
    assert sorted(choose(ten_kinds, FRAME, "nms").kept.tolist()) == list(range(10))


@pytest.mark.parametrize(("selection", "fewest", "most"), [("caffe", 36, 36), ("caffe-adaptive", 10, 100)])
@pytest.mark.parametrize(("count", "sharpness"), [(300, 0.1), (300, 0.35), (300, 3.0), (20, 3.0)])
def test_caffes_selection_equals_one_nms_for_each_class(selection, fewest, most, count, sharpness):
    torch.manual_seed(1)
    candidates = random_candidates(count, classes=8, sharpness=sharpness)
    confidence = torch.zeros(count)
    for scores in candidates.class_scores.T:
        survivors = nms(candidates.proposals + torch.tensor([0, 0, 1, 1]), scores, 0.3)
        confidence[survivors] = torch.maximum(confidence[survivors], scores[survivors])
    expected = torch.nonzero(confidence >= 0.2).flatten()
    if not fewest <= len(expected) <= most:
        expected = confidence.argsort(descending=True, stable=True)[: np.clip(len(expected), fewest, most)]
    choice = choose(candidates, FRAME, selection)
    assert choice.kept.tolist() == expected.tolist()
    assert torch.equal(choice.boxes, candidates.proposals[expected])


class NoisyQuarters:
    def __init__(self, logits, noise):
        self.quarters = logits[:, None] + noise * torch.randn(len(logits), 4, logits.shape[1])
        self.computed = set()

    def __len__(self):
        return len(self.quarters)

    def mean(self, boxes, quarters):
        self.computed |= {(box, quarter) for box in boxes.tolist() for quarter in quarters}
        return self.quarters[boxes][:, list(quarters)].mean(1)


@pytest.mark.parametrize("selection", ["nms", "caffe", "caffe-adaptive"])
@pytest.mark.parametrize(
    ("count", "noise", "most_work"), [(300, 0.05, 0.7), (300, 2.0, 1), (40, 0.05, 1), (0, 0.05, 1)]
)
def test_screening_keeps_the_selection(selection, count, noise, most_work):
    torch.manual_seed(0)
    candidates = random_candidates(count, classes=60, sharpness=1.2)
    quarters = NoisyQuarters(candidates.features, noise)

    def choice(boxes, logits):
        return choose(
            Candidates(logits, logits.softmax(1)[:, :-1], *(each[boxes] for each in candidates[2:])), FRAME, selection
        )

    boxes, features = screen(
        quarters, lambda each: each.log_softmax(1)[:, :-1].amax(1), lambda *pair: choice(*pair).cut
    )
    assert len(quarters.computed) <= most_work * 4 * count
    assert (
        boxes[choice(boxes, features).kept].tolist()
        == choice(torch.arange(count), quarters.quarters.mean(1)).kept.tolist()
    )


def test_loading_is_strict_but_ignores_batch_counters(seeded_frcnn, tmp_path):
    shutil.copytree(seeded_frcnn, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.bin"))
    tensors = torch.load(seeded_frcnn / "pytorch_model.bin")
    tensors = {name: torch.zeros(1).expand(each.shape) for name, each in tensors.items() if "num_batches" not in name}

    def load():
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
        return FrcnnDetector(FrcnnSpec(name="frcnn", weights=str(tmp_path))).load(Runtime.choose("cpu", "auto"))

    load()
    tensors["proposal_generator.rpn_head.objectness_logits.bias"] = torch.zeros(24)
    tensors["roi_heads.box_predictor.cls_embed.weight"] = tensors.pop("roi_heads.box_predictor.cls_embedding.weight")
    with pytest.raises(WeightsError, match=r"1 missing .*1 unexpected .*1 of another shape"):
        load()


@pytest.mark.parametrize("selection", ["nms", "caffe", "caffe-adaptive"])
def test_a_proposal_that_overflowed_is_never_quietly_dropped(selection):
    torch.manual_seed(0)
    candidates = random_candidates(60)
    candidates.class_scores[7] = torch.nan
    assert 7 in choose(candidates, FRAME, selection).kept
