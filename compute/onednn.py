"""oneDNN's fused operators, which `torch.compile` emits. They are private to torch and may change with any
release, so they are called only here, and only after `works` has seen them give the right answers."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

Geometry = tuple[list[int], list[int], list[int], int]  # padding, stride, dilation, groups


def pack_convolution(weight: Tensor, geometry: Geometry, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(x.shape))


def convolution(x: Tensor, packed: Tensor, bias: Tensor, geometry: Geometry, skip: Tensor | None, relu: bool) -> Tensor:
    """Channels last. Writes its result over `skip`."""
    operators, operands = torch.ops.mkldnn, (x, packed, bias, *geometry)
    if skip is None:
        return operators._convolution_pointwise(*operands, "relu" if relu else "none", [], "")
    return operators._convolution_pointwise_.binary(skip, *operands, "add", 1.0, "relu" if relu else None, [], "")


def pack_linear(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def linear(x: Tensor, packed: Tensor, addend: Tensor | None, *, gelu: bool = False) -> Tensor:
    """`addend` is a bias or, without `gelu`, has a row for each of x's."""
    operator = torch.ops.mkldnn._linear_pointwise
    if addend is not None and addend.dim() == 2:
        return operator.binary(x, addend, packed, None, "add")
    return operator(x, packed, addend, *(("gelu", [], "tanh") if gelu else ("none", [], "")))


@cache
def works(dtype: torch.dtype) -> bool:
    try:
        return _answers_rightly(dtype)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _answers_rightly(dtype: torch.dtype) -> bool:
    def values(*shape: int) -> Tensor:  # not random, which would move the caller's generator
        tensor = (torch.arange(math.prod(shape)).square().sin() / 2).view(shape).to(dtype)
        return tensor.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else tensor

    x, kernel, bias, skip = values(2, 16, 8, 8), values(32, 16, 3, 3), values(32), values(2, 32, 4, 4)
    geometry, rows, weight, addend = ([1, 1], [2, 2], [1, 1], 1), values(8, 64), values(32, 64), values(8, 32)
    convolved = functional.conv2d(x.double(), kernel.double(), bias.double(), stride=2, padding=1)
    product = rows.double() @ weight.double().T
    kernel, weight = pack_convolution(kernel, geometry, x), pack_linear(weight, 256)
    pairs = [
        (convolution(x, kernel, bias, geometry, None, relu=False), convolved),
        (convolution(x, kernel, bias, geometry, None, relu=True), convolved.relu()),
        (convolution(x, kernel, bias, geometry, skip.clone(), relu=True), (convolved + skip).relu()),
        (linear(rows, weight, addend), product + addend),
        (linear(rows, weight, bias), product + bias),
        (linear(rows, weight, bias, gelu=True), functional.gelu(product + bias, approximate="tanh")),
    ]
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    return all(torch.allclose(found.double(), expected, tolerance, tolerance) for found, expected in pairs)
