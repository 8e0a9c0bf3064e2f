"""Features for boxes, from a grid over the whole picture."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

THINNEST = 1e-3


def in_unit_square(boxes: NDArray[Any], size: tuple[int, int]) -> Tensor:
    """From pixels. A given box may have no area, or lie outside the picture; the result never does."""
    starts, ends = (torch.tensor(boxes) / torch.tensor(size * 2)).chunk(2, dim=1)
    starts = starts.clamp(0, 1 - THINNEST)
    return torch.cat([starts, ends.clamp(max=1).maximum(starts + THINNEST)], dim=1)


def pool_boxes(grid: Tensor, boxes: Tensor) -> Tensor:
    """The mean of a (rows, columns, channels) grid over each box of the unit square, every cell
    weighted by the area it shares with the box."""
    return pooling_weights(boxes, grid.shape[0], grid.shape[1]) @ grid.flatten(0, 1)


def pooling_weights(boxes: Tensor, rows: int, columns: int) -> Tensor:
    down = _shares_of_cells(boxes[:, 1], boxes[:, 3], rows)
    across = _shares_of_cells(boxes[:, 0], boxes[:, 2], columns)
    return (down[:, :, None] * across[:, None, :]).flatten(1)


def _shares_of_cells(starts: Tensor, ends: Tensor, cells: int) -> Tensor:
    edges = torch.linspace(0, 1, cells + 1, device=starts.device)
    lengths = edges.clamp(starts[:, None], ends[:, None]).diff(dim=1)
    return lengths / lengths.sum(dim=1, keepdim=True)
