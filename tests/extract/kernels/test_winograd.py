import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from featshard.extract.kernels.winograd import KEPT_FROM_CHANNELS, WinogradConv


@given(st.integers(1, 3), st.integers(1, 13), st.integers(1, 13), st.sampled_from([5, KEPT_FROM_CHANNELS]))
def test_it_equals_a_direct_convolution(images, height, width, outputs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(images, 24, height, width), torch.randn(outputs, 24, 3, 3) / 15, torch.randn(outputs)
    expected = functional.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    torch.testing.assert_close(WinogradConv(weight, bias)(x).double(), expected, atol=2e-5, rtol=0)
