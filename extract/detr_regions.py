"""Turns DETR's 100 raw guesses into 36 regions: distinct detections, then tiles that cover the scene."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou, nms

from featshard.extract.detr_recipe import DetrSelection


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


def pool_boxes(grid: Tensor, boxes: Tensor) -> Tensor:
    """The mean of a (rows, columns, channels) grid over each box of the unit square, every cell
    weighted by the area it shares with the box."""
    rows, columns, _ = grid.shape
    down = _shares_of_cells(boxes[:, 1], boxes[:, 3], rows)
    across = _shares_of_cells(boxes[:, 0], boxes[:, 2], columns)
    return (down[:, :, None] * across[:, None, :]).flatten(1) @ grid.flatten(0, 1)


def _shares_of_cells(starts: Tensor, ends: Tensor, cells: int) -> Tensor:
    edges = torch.linspace(0, 1, cells + 1, device=starts.device)
    lengths = edges.clamp(starts[:, None], ends[:, None]).diff(dim=1)
    return lengths / lengths.sum(dim=1, keepdim=True)
