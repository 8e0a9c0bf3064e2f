import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from featshard.extract.winograd import WinogradConv


@given(st.integers(1, 3), st.integers(1, 13), st.integers(1, 13))
def test_it_equals_a_direct_convolution(images, height, width):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(images, 24, height, width), torch.randn(5, 24, 3, 3) / 15, torch.randn(5)
    expected = functional.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    torch.testing.assert_close(WinogradConv(weight, bias)(x).double(), expected, atol=2e-5, rtol=0)
