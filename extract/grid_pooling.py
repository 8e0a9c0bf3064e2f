"""Features for boxes, from a grid over the whole picture."""

from typing import Any

import msgspec
import torch
from numpy.typing import NDArray
from torch import Tensor

from featshard.extract.backbones.preprocessing import Preprocessing
from featshard.extract.producer import Corners
from featshard.store.layout.versions import Version

THINNEST = 1e-3
WHOLE_PICTURE = (0.0, 0.0, 1.0, 1.0)


def grid_window(grid: Version, size: tuple[int, int]) -> Corners:
    """The part of a picture of this size that a stored grid covers, in the unit square."""
    values = grid.recipe.get("backbone")
    if not isinstance(values, dict) or "size" not in values:  # ResNets and imported grids
        return WHOLE_PICTURE
    return msgspec.convert(values, Preprocessing).window(size)


def in_grid(grid: Version, boxes: NDArray[Any], size: tuple[int, int]) -> Tensor:
    """From pixels to the unit square of a stored grid."""
    return in_unit_square(boxes, size, grid_window(grid, size))


def in_unit_square(boxes: NDArray[Any], size: tuple[int, int], window: Corners = WHOLE_PICTURE) -> Tensor:
    """From pixels. A given box may have no area, or lie outside the window; the result never does."""
    corner, far_corner = torch.tensor(window).chunk(2)
    fractions = (torch.tensor(boxes) / torch.tensor(size * 2)).chunk(2, dim=1)
    starts, ends = ((each - corner) / (far_corner - corner) for each in fractions)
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
