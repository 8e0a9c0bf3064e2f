"""Winograd's F(4×4, 3×3): a 3×3 convolution from a quarter of the multiplications.

Each 6×6 tile of the input, and the kernel, are taken as polynomials and evaluated at 36 points. Their products
there are 36 matrix products, from which the tile's 4×4 outputs follow. Rounding errors are about three times a
direct convolution's, which only float32 can afford.
"""

import torch
from torch import Tensor
from torch.nn import functional

KERNEL, OUTPUTS, INPUTS = 3, 4, 6  # along one side
POINTS = INPUTS**2
FEWEST_CHANNELS = 128  # with fewer, the transforms cost all that is saved
KEPT_FROM_CHANNELS = 512  # evaluated kernels take four times the memory, and smaller ones a millisecond to make
FINITE_POINTS = (1.0, -1.0, 2.0, -0.5, 0.0)  # these round better than the usual ±2


def pays(weight: Tensor) -> bool:
    return weight.shape[2:] == (KERNEL, KERNEL) and min(weight.shape[:2]) >= FEWEST_CHANNELS


class WinogradConv:
    """With a stride and a padding of 1, channels last."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._of_inputs, self._to_outputs = (
            each.T.float().contiguous() for each in (_evaluation(INPUTS).inverse(), _evaluation(OUTPUTS))
        )
        self._of_kernels, self._bias = _evaluation(KERNEL).float(), bias
        kernels = weight.permute(2, 3, 1, 0).flatten(0, 1).contiguous()
        self._weights = self._at_points(kernels) if len(weight) >= KEPT_FROM_CHANNELS else kernels

    def __call__(self, x: Tensor) -> Tensor:
        images, channels, height, width = x.shape
        padded = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % OUTPUTS, 1, 1 + -height % OUTPUTS))
        tiles = padded.unfold(1, INPUTS, OUTPUTS).unfold(2, INPUTS, OUTPUTS).movedim(3, -1)
        rows, columns, count = *tiles.shape[1:3], tiles.shape[:3].numel()
        values = self._of_inputs.expand(count, -1, -1).bmm(tiles.reshape(count, POINTS, channels))
        weights = self._weights if len(self._weights) == POINTS else self._at_points(self._weights)
        # Not by oneDNN, which packs the weights anew, very slowly, whenever the number of tiles changes.
        products = values.transpose(0, 1).bmm(weights)
        products[0] += self._bias  # the point (1, 1) adds equally to every output
        outputs = self._to_outputs.expand(count, -1, -1).bmm(products.transpose(0, 1))
        joined = outputs.view(images, rows, columns, OUTPUTS, OUTPUTS, -1).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return joined[:, :height, :width].contiguous().permute(0, 3, 1, 2)

    def _at_points(self, kernels: Tensor) -> Tensor:
        return (self._of_kernels @ kernels.flatten(1)).view(POINTS, *kernels.shape[1:])


def _evaluation(coefficients: int) -> Tensor:
    """Of a polynomial in two variables, at every pair of the finite points and infinity."""
    powers = torch.tensor(FINITE_POINTS, dtype=torch.float64)[:, None] ** torch.arange(coefficients)
    along_a_side = torch.cat([powers, torch.eye(coefficients)[-1:]])
    return torch.kron(along_a_side, along_a_side)
