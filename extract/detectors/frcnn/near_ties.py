"""Finds the proposals whose fate rounding could have decided.

bfloat16 moves a score by about a hundredth, which no user of the features would notice. But when it swaps two
overlapping boxes, the other one suppresses other neighbours, and several regions change. Some scores are a
ten-thousandth apart, so no cheap gain in accuracy prevents that: these few proposals need float32.
"""

import torch
from torch import Tensor
from torchvision.ops import box_iou, clip_boxes_to_image

from featshard.extract.detectors.selection import CAFFE_IOU, NMS_LADDER, Candidates, Frame, choose
from featshard.extract.settings import Selection

SCORE_MARGIN = 0.04  # in log odds: three times the usual error of the gap between two overlapping boxes
IOU_MARGIN = 0.002
EPSILON = 1e-7  # keeps the odds of a certain class finite


def near_ties(candidates: Candidates, frame: Frame, selection: Selection) -> Tensor:
    """Which candidates are in one. Every decision that matters is between a kept box and another."""
    kept, _, cut = choose(candidates, frame, selection)
    if not len(kept):
        return torch.zeros(len(candidates.proposals), dtype=torch.bool)
    if selection == "nms":
        return _across_classes(candidates, frame, kept)
    return _class_by_class(candidates, frame, kept, cut)


def _across_classes(candidates: Candidates, frame: Frame, kept: Tensor) -> Tensor:
    best, second = candidates.class_scores.topk(2).values.logit(EPSILON).T
    boxes = clip_boxes_to_image(candidates.refined, frame.resized)
    overlaps = _overlaps(boxes)[kept]
    threshold = next((each for each in NMS_LADDER if overlaps[:, kept].max() <= each), NMS_LADDER[-1])
    could_be_kept = best > best[kept].min() - SCORE_MARGIN
    are_close = (best[kept, None] - best).abs() < SCORE_MARGIN
    just_missed = (overlaps <= threshold).all(dim=0).index_fill(0, kept, False)
    pairs = are_close & ((overlaps > threshold) | just_missed)
    pairs |= could_be_kept & ((overlaps - threshold).abs() < IOU_MARGIN)
    # The likeliest class decides how a box is refined.
    has_two_classes: Tensor = could_be_kept & (best - second < SCORE_MARGIN)
    return _members(pairs, kept) | has_two_classes


def _class_by_class(candidates: Candidates, frame: Frame, kept: Tensor, cut: float) -> Tensor:
    """Only scores are in doubt here, since the boxes are the proposals."""
    above_cut = candidates.class_scores.logit(EPSILON) - torch.tensor(cut).logit(EPSILON)
    rows, classes = torch.nonzero(above_cut[kept] > -SCORE_MARGIN).T
    rows = kept[rows]
    leads = above_cut[rows, classes, None] - above_cut.T[classes]
    are_rivals = _overlaps(frame.to_original(candidates.proposals) + torch.tensor([0, 0, 1, 1]))[rows] > CAFFE_IOU
    is_beaten = torch.zeros(above_cut.T.shape).index_add_(0, classes, (are_rivals & (leads > SCORE_MARGIN)).float()) > 0
    pairs = are_rivals & (leads.abs() < SCORE_MARGIN) & ~is_beaten[classes]
    return _members(pairs, rows) | ((above_cut.abs() < SCORE_MARGIN) & ~is_beaten.T).any(dim=1)


def _overlaps(boxes: Tensor) -> Tensor:
    overlaps: Tensor = box_iou(boxes, boxes)
    return overlaps.nan_to_num().fill_diagonal_(0)


def _members(pairs: Tensor, rows: Tensor) -> Tensor:
    """Both sides of the pairs, which are marked in a matrix of these rows by all candidates."""
    return pairs.any(dim=0).index_fill(0, rows[pairs.any(dim=1)], True)
