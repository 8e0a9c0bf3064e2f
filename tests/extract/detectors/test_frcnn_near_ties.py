import pytest
import torch

from featshard.extract.detectors.frcnn.near_ties import near_ties
from featshard.extract.detectors.selection import Candidates, Frame, choose

FRAME = Frame((1000, 1000), (1000, 1000))


def crowded_scene(seed):
    """A function from logits to candidates, and the exact logits."""
    torch.manual_seed(seed)
    corners = torch.rand(120, 2) * 600
    boxes, shifts = torch.cat([corners, corners + 150 + torch.rand(120, 2) * 150], dim=1), torch.randn(30, 4) * 15

    def candidates(logits):
        scores = logits.softmax(1)[:, :-1]
        return Candidates(logits, scores, boxes, boxes + shifts[scores.argmax(1)])

    return candidates, torch.randn(120, 31)


@pytest.mark.parametrize("selection", ["nms", "caffe", "caffe-adaptive"])
def test_settling_a_few_candidates_undoes_rounding(selection):
    def chosen(logits):
        return set(map(tuple, choose(candidates(logits), FRAME, selection).boxes.tolist()))

    changed = settled = 0
    for seed in range(20):
        candidates, exact = crowded_scene(seed)
        logits, is_exact = exact + 0.008 * torch.randn_like(exact), torch.zeros(len(exact), dtype=torch.bool)
        changed += chosen(logits) != chosen(exact)
        while (tied := near_ties(candidates(logits), FRAME, selection) & ~is_exact).any():
            logits[tied], is_exact[tied] = exact[tied], True
        assert chosen(logits) == chosen(exact)
        settled += int(is_exact.sum())
    assert changed >= 2
    assert settled / 20 < 30


@pytest.mark.parametrize("selection", ["nms", "caffe"])
@pytest.mark.parametrize("count", [0, 1])
def test_hardly_any_proposals(selection, count):
    candidates, logits = crowded_scene(0)
    few = Candidates(*(each[:count] for each in candidates(logits)))
    assert near_ties(few, FRAME, selection).shape == (count,)
