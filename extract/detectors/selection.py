"""Chooses an image's regions from a Faster R-CNN's scored proposals."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou, clip_boxes_to_image, nms

from featshard.extract.settings import Selection

REGIONS = 36
NMS_LADDER = (0.5, 0.6, 0.7)
CAFFE_IOU = 0.3
CAFFE_CONFIDENCE = 0.2
CAFFE_LIMITS = {"caffe": (REGIONS, REGIONS), "caffe-adaptive": (10, 100)}


class Candidates(NamedTuple):
    """One row for each proposal. Boxes are in pixels of the network's input."""

    features: Tensor
    class_scores: Tensor  # without the background
    proposals: Tensor
    refined: Tensor  # moved by the deltas of the likeliest class, and not yet clipped


class Frame(NamedTuple):
    original: tuple[int, int]  # width, height
    resized: tuple[int, int]  # height, width, as tensors have it

    def to_original(self, boxes: Tensor) -> Tensor:
        limits = boxes.new_tensor(self.original * 2)
        return (boxes * self._scale(boxes)).minimum(limits)

    def to_resized(self, boxes: Tensor) -> Tensor:
        return (boxes / self._scale(boxes)).clamp(min=0).minimum(boxes.new_tensor(self.resized[::-1] * 2))

    def _scale(self, like: Tensor) -> Tensor:
        return like.new_tensor([self.original[0] / self.resized[1], self.original[1] / self.resized[0]] * 2)


class Choice(NamedTuple):
    kept: Tensor
    boxes: Tensor  # in pixels of the original
    cut: float  # a further proposal that scored less than this would change nothing


def choose(candidates: Candidates, frame: Frame, selection: Selection) -> Choice:
    if selection == "nms":
        return _across_classes(candidates, frame)
    return _class_by_class(candidates, frame, *CAFFE_LIMITS[selection])


def _across_classes(candidates: Candidates, frame: Frame) -> Choice:
    """One NMS of the refined boxes, loosened until 36 survive."""
    scores = candidates.class_scores.amax(dim=1)
    boxes = clip_boxes_to_image(candidates.refined, frame.resized)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1, keepdim=True)
    boxes = boxes.where(has_area, candidates.proposals)  # refining can push a box off the picture
    for threshold in NMS_LADDER:
        kept = nms(boxes, scores, threshold)[:REGIONS]
        if len(kept) == REGIONS:
            cut = float(scores[kept[-1]]) if threshold == NMS_LADDER[0] else 0.0
            return Choice(kept, frame.to_original(boxes[kept]), cut)
    kept = _filled_by_rank(kept, scores, candidates.features)
    return Choice(kept, frame.to_original(boxes[kept]), 0.0)


def _filled_by_rank(kept: Tensor, scores: Tensor, features: Tensor) -> Tensor:
    """Adds the best suppressed proposals, but none whose features are there already."""
    if not len(kept):
        return kept
    kinds = features.unique(dim=0, return_inverse=True)[1].tolist()
    ranking = scores.argsort(descending=True, stable=True).tolist()
    chosen = set(kept.tolist())
    seen = {kinds[index] for index in chosen}
    for index in ranking:
        if len(chosen) < REGIONS and kinds[index] not in seen:
            chosen.add(index)
            seen.add(kinds[index])
    return kept.new_tensor([index for index in ranking if index in chosen])


def _class_by_class(candidates: Candidates, frame: Frame, fewest: int, most: int) -> Choice:
    """The Caffe original's rule. It reports the proposals, not the refined boxes."""
    boxes = frame.to_original(candidates.proposals)
    survivors = _survivors(boxes.cpu(), candidates.class_scores.cpu())  # a GPU would be waited for at every box
    confidence = (candidates.class_scores * survivors.to(boxes.device)).amax(dim=1)
    # A proposal that has overflowed is kept, so that its image fails instead of quietly lacking a region.
    kept, cut = torch.nonzero((confidence >= CAFFE_CONFIDENCE) | confidence.isnan()).flatten(), CAFFE_CONFIDENCE
    if not fewest <= len(kept) <= most:
        count = fewest if len(kept) < fewest else most
        kept = confidence.argsort(descending=True, stable=True)[:count]
        cut = float(confidence[kept[-1]]) if len(kept) == count else 0.0
    return Choice(kept, boxes[kept], cut)


def _survivors(boxes: Tensor, class_scores: Tensor) -> Tensor:
    """(boxes, classes): greedy NMS in every class at once, since the classes share their boxes."""
    inclusive = boxes + boxes.new_tensor([0, 0, 1, 1])  # Caffe counts both end pixels
    compatible = (box_iou(inclusive, inclusive) <= CAFFE_IOU).fill_diagonal_(True)
    classes = torch.arange(class_scores.shape[1])
    alive = torch.ones(class_scores.T.shape, dtype=torch.bool)
    for best in class_scores.argsort(dim=0, descending=True, stable=True):
        standing = classes[alive[classes, best]]
        alive[standing] &= compatible[best[standing]]
    return alive.T
