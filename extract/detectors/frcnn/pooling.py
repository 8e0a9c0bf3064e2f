"""RoI max pooling that computes each distinct bin once.

It equals torchvision's `roi_pool`. Three hundred boxes have 58,800 bins, but most are the same
rectangle of cells as another, within a small box or between overlapping ones.
"""

import torch
from torch import Tensor

from featshard.extract.detectors.frcnn.trunk import STRIDE

SIDE = 14


def pool_distinct_bins(features: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """From a (1, channels, rows, columns) map: the maxima of the distinct bins (bins, channels), and
    which of them each box has at each position (boxes, 14, 14)."""
    cells = features[0].permute(1, 2, 0).contiguous()
    rows, columns, channels = cells.shape
    corners = boxes / STRIDE
    corners = (corners.abs().double() + 0.5).floor().copysign(corners).long()  # halves round away from zero
    top, height = _bins(corners[:, 1], corners[:, 3], rows)
    left, width = _bins(corners[:, 0], corners[:, 2], columns)
    # One number for each rectangle, such that sorting brings those of a shape together.
    shape = height[:, :, None] * (columns + 1) + width[:, None, :]
    start = top[:, :, None] * (columns + 1) + left[:, None, :]
    starts_per_shape = (rows + 1) * (columns + 1)
    bins, index = (shape * starts_per_shape + start).unique(return_inverse=True)
    shapes, counts = (bins // starts_per_shape).unique_consecutive(return_counts=True)
    maxima = cells.new_zeros(len(bins), channels)  # an empty bin stays 0
    windows = _WindowMaxima(cells)
    parts = zip(
        shapes.tolist(), (bins % starts_per_shape).split(counts.tolist()), maxima.split(counts.tolist()), strict=True
    )
    for code, starts, out in parts:
        bin_height, bin_width = divmod(code, columns + 1)
        if bin_height and bin_width:
            window = windows.of_size(bin_height, bin_width)
            flat = starts // (columns + 1) * window.shape[1] + starts % (columns + 1)
            torch.index_select(window.flatten(0, 1), 0, flat, out=out)
    return maxima, index


def _bins(first: Tensor, last: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """Each bin's first cell and length along one axis, in the same float32 arithmetic as `roi_pool`."""
    lengths = (last - first + 1).clamp(min=1).float()
    steps = lengths / torch.full_like(lengths, SIDE)  # CUDA would multiply by a scalar's rounded reciprocal
    edges = steps[:, None] * torch.arange(SIDE + 1, device=first.device)
    starts = (edges[:, :-1].floor().long() + first[:, None]).clamp(0, cells)
    ends = (edges[:, 1:].ceil().long() + first[:, None]).clamp(0, cells)
    return starts, (ends - starts).clamp(min=0)


class _WindowMaxima:
    """The maximum over a window at every position, for sizes asked for in rising order of height and,
    within a height, of width. Each comes from the one before."""

    def __init__(self, cells: Tensor) -> None:
        self._tall = self._window = cells
        self._height = self._width = 1

    def of_size(self, height: int, width: int) -> Tensor:
        while self._height < height:
            self._tall = self._window = torch.maximum(self._tall[:-1], self._tall[1:])
            self._height, self._width = self._height + 1, 1
        while self._width < width:
            self._window = torch.maximum(self._window[:, :-1], self._window[:, 1:])
            self._width += 1
        return self._window
