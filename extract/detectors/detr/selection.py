"""Turns DETR's 100 raw guesses into 36 regions: distinct detections, then tiles that cover the scene."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou, nms

from featshard.extract.detectors.detr.spec import DetrSelection


def distinct_detections(boxes: Tensor, scores: Tensor, labels: Tensor, rules: DetrSelection) -> Tensor:
    """Indices of the detections worth keeping, best first."""
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    kept = torch.nonzero((scores >= rules.min_score) & has_area).flatten()
    kept = kept[batched_nms(boxes[kept], scores[kept], labels[kept], rules.same_label_iou)]
    kept = kept[nms(boxes[kept], scores[kept], rules.any_label_iou)]
    return kept[: rules.max_detections]


def covering_tiles(detections: Tensor, rules: DetrSelection) -> Tensor:
    """Tiles of the unit square that bring `detections` up to the full count: the whole picture, then
    finer and finer divisions, each starting with the tiles that the detections cover least."""
    chosen = []
    for side in range(1, rules.finest_tiling + 1):
        steps = torch.arange(side)
        corners = torch.cartesian_prod(steps, steps).flip(1)
        tiles = torch.cat([corners, corners + 1], dim=1) / side
        overlap = box_iou(tiles, detections).amax(dim=1) if len(detections) else torch.zeros(len(tiles))
        order = overlap.argsort(stable=True)
        chosen.append(tiles[order[overlap[order] <= rules.any_label_iou]])
    return torch.cat(chosen)[: rules.count - len(detections)]
