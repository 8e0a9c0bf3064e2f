"""Layers for inference only. Batch norm is folded into the weights; on x86 processors oneDNN then does
convolution, bias, skip connection and ReLU in one pass over weights packed once."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from featshard.compute import onednn
from featshard.compute.runtime import Runtime
from featshard.extract.kernels import winograd

DEFAULT_EPSILON = 1e-5


class NormStatistics(Protocol):
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor


def fold_norm(weight: Tensor, norm: NormStatistics) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that equals a bias-free one followed by `norm`."""
    scale = norm.weight.double() * (norm.running_var.double() + getattr(norm, "eps", DEFAULT_EPSILON)).rsqrt()
    bias = norm.bias.double() - norm.running_mean.double() * scale
    return weight.float() * scale.float()[:, None, None, None], bias.float()


class FusedConv:
    """relu(convolution(x) + skip), channels last."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        runtime: Runtime,
        *,
        stride: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        dilation: Sequence[int] = (1, 1),
        groups: int = 1,
        relu: bool = True,
    ) -> None:
        weight, self._bias = (each.detach().to(runtime.device, runtime.dtype) for each in (weight, bias))
        self._geometry = list(padding), list(stride), list(dilation), groups
        self._relu = relu
        self._onednn = runtime.has_onednn
        self._winograd = None
        is_plain = {*stride, *padding, *dilation, groups} == {1}
        if self._onednn and runtime.dtype == torch.float32 and is_plain and winograd.pays(weight):
            self._winograd = winograd.WinogradConv(weight, self._bias)
        else:
            self._weight = weight.contiguous(memory_format=torch.channels_last)

    def __call__(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """May write its result over `skip`."""
        x = x.to(self._bias.dtype).contiguous(memory_format=torch.channels_last)
        if skip is not None:
            skip = skip.to(x.dtype).contiguous(memory_format=torch.channels_last)
        if self._winograd:
            result = self._winograd(x)
        elif self._onednn:
            if not (weight := self._weight).is_mkldnn:  # the best packing depends on the input's size
                weight = self._weight = onednn.pack_convolution(weight, self._geometry, x)
            return onednn.convolution(x, weight, self._bias, self._geometry, skip, self._relu)
        else:
            padding, stride, dilation, groups = self._geometry
            result = functional.conv2d(x, self._weight, self._bias, stride, padding, dilation, groups)
        if skip is not None:
            result += skip
        return torch.relu_(result) if self._relu else result


class ResidualBlock:
    def __init__(self, convolutions: Sequence[FusedConv], shortcut: FusedConv | None) -> None:
        *self._inner, self._last = convolutions
        self._shortcut = shortcut

    def __call__(self, x: Tensor) -> Tensor:
        """May write its result over `x`."""
        skip = self._shortcut(x) if self._shortcut else x
        for convolution in self._inner:
            x = convolution(x)
        return self._last(x, skip)


class FastLinear(nn.Module):
    """Multiplies in the runtime's precision and answers in float32, so that the sums, norms and
    softmaxes around it stay exact."""

    def __init__(self, weight: Tensor, bias: Tensor, runtime: Runtime) -> None:
        super().__init__()
        weight = weight.detach().to(runtime.device, runtime.dtype)
        is_packed = runtime.has_onednn and runtime.dtype != torch.float32  # in float32, the plain product is faster
        self._weight = onednn.pack_linear(weight, 256) if is_packed else weight
        self._bias = bias.detach().to(runtime.device, runtime.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x).float()

    def product(self, x: Tensor, *, gelu: bool = False) -> Tensor:
        """In the runtime's precision, for a further product. `gelu` applies its approximation by tanh."""
        x = x.to(self._bias.dtype)
        if self._weight.is_mkldnn:
            return onednn.linear(x, self._weight, self._bias, gelu=gelu)
        result = functional.linear(x, self._weight, self._bias)
        return _gelu(result) if gelu else result


def _gelu(x: Tensor) -> Tensor:
    """Its approximation by tanh, which on a processor is several times faster as a sigmoid."""
    if x.is_cuda or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    scale = 2 * math.sqrt(2 / math.pi)
    return x.square().mul_(0.044715 * scale).add_(scale).mul_(x).sigmoid_().mul_(x)
